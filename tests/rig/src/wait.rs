//! Waiting for a condition, up to a deadline.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

/// How long a test waits for anything. Only a failing test takes this long.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Polls `probe` until it gives a value or `timeout` has passed.
pub fn poll_for<T>(timeout: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let elapsed = start.elapsed();
        match probe() {
            None if elapsed < timeout => {}
            result => return result,
        }
        // Quick things are seen quickly, and slow things cost little.
        let pause = (elapsed / 8).clamp(Duration::from_micros(200), Duration::from_millis(50));
        std::thread::sleep(pause);
    }
}

/// Polls `probe` until it gives a value. Panics, naming `what`, after [`DEADLINE`].
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll_for(DEADLINE, probe) {
        Some(value) => value,
        None => panic!("waited {DEADLINE:?} in vain for: {what}"),
    }
}

/// Polls `condition` until it holds. Panics, naming `what`, after [`DEADLINE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Sleeps until `fd` is readable; false if `timeout` passes first.
pub(crate) fn readable(fd: &impl AsRawFd, timeout: Duration) -> bool {
    // SAFETY: `fd` is borrowed, and so stays open, for the whole call.
    let fd = unsafe { BorrowedFd::borrow_raw(fd.as_raw_fd()) };
    wait_for_events(&mut [PollFd::new(fd, PollFlags::POLLIN)], Some(timeout))
}

/// Sleeps until one of `fds` has an event; false if `timeout` passes first.
pub(crate) fn wait_for_events(fds: &mut [PollFd], timeout: Option<Duration>) -> bool {
    loop {
        match ppoll(fds, timeout.map(Into::into), None) {
            Err(Errno::EINTR) => {}
            ready => return ready.expect("ppoll") > 0,
        }
    }
}
