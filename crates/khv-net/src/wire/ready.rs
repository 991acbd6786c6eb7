//! Waiting for one descriptor.

use std::os::fd::AsFd;
use std::time::Duration;

use khv_client::sys;
use nix::poll::PollFlags;

/// Whether `fd` has one of these events, or has failed, within `timeout`.
pub(super) fn is_ready(fd: &impl AsFd, events: PollFlags, timeout: Duration) -> bool {
    !sys::poll_one(fd, events, Some(timeout)).is_empty()
}
