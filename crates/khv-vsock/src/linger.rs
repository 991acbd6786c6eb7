//! Delivering what the guest sent before it reset the device, rebooted or powered off.

use std::os::fd::AsFd;
use std::thread;

use khv_client::sys;
use nix::poll::{PollFd, PollFlags};

use crate::link::Link;

/// Closes the links. Those whose host has yet to take some bytes get a thread to wait on.
pub fn close(mut links: Vec<Link>) {
    links.iter_mut().for_each(Link::orphan);
    links.retain(|link| !link.is_finished());
    if links.is_empty() {
        return;
    }
    let spawned = thread::Builder::new().name("linger".into());
    if let Err(error) = spawned.spawn(|| deliver(links)) {
        tracing::warn!("cannot deliver the last bytes that the guest sent: {error}");
    }
}

fn deliver(mut links: Vec<Link>) {
    while !links.is_empty() {
        let writable = |link| PollFd::new(Link::socket(link).as_fd(), PollFlags::POLLOUT);
        let mut fds: Vec<_> = links.iter().map(writable).collect();
        if let Err(error) = sys::poll(&mut fds, None) {
            return tracing::warn!("cannot deliver the last bytes that the guest sent: {error}");
        }
        links.iter_mut().for_each(Link::flush_orphan);
        links.retain(|link| !link.is_finished());
    }
}
