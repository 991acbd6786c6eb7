//! A flag that a thread can sleep on.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use khv_client::sys;
use nix::poll::{PollFd, PollFlags};
use nix::sys::eventfd::{self, EfdFlags};

use crate::EventFd;

/// An eventfd that its clones share. It is readable from [`raise`](Self::raise) until
/// [`take`](Self::take). Serving never takes a stop signal, so one can stop many devices.
#[derive(Clone, Debug)]
pub struct Signal(Arc<OwnedFd>);

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> io::Result<Self> {
        let fd =
            eventfd::EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into();
        Ok(Self(Arc::new(fd)))
    }

    /// Raises the signal. Safe to call in a signal handler.
    pub fn raise(&self) {
        // Fails only when the counter is full, and so raised already.
        let _ = nix::unistd::write(self, &1u64.to_ne_bytes());
    }

    /// Lowers the signal, and says whether it was raised.
    pub fn take(&self) -> bool {
        nix::unistd::read(self, &mut [0; 8]).is_ok()
    }

    /// Waits until the signal is raised, for at most `timeout`, and says whether it is.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        wait_for([Some(self.as_fd())], timeout).is_ok_and(|[raised]| raised)
    }

    /// Whether the signal is raised.
    pub fn is_raised(&self) -> bool {
        self.wait(Some(Duration::ZERO))
    }

    pub(crate) fn to_event_fd(&self) -> io::Result<EventFd> {
        Ok(event_fd(self.0.try_clone()?))
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) fn event_fd(fd: OwnedFd) -> EventFd {
    // SAFETY: the descriptor is ours to give away.
    unsafe { EventFd::from_raw_fd(fd.into_raw_fd()) }
}

/// The descriptor of a rust-vmm type, which predates `AsFd`.
pub(crate) fn borrow(owner: &impl AsRawFd) -> BorrowedFd<'_> {
    // SAFETY: each type that this is used for keeps its descriptor open for as long as it lives.
    unsafe { BorrowedFd::borrow_raw(owner.as_raw_fd()) }
}

/// Sleeps until one of `fds` is readable or closed, and says which are.
pub(crate) fn wait_for<const N: usize>(
    fds: [Option<BorrowedFd>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    wait_until_ready(fds.map(|fd| Some((fd?, PollFlags::POLLIN))), timeout)
}

/// Sleeps until one of `fds` has one of its events or is closed, and says which do.
pub(crate) fn wait_until_ready<const N: usize>(
    fds: [Option<(BorrowedFd, PollFlags)>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let present = fds.iter().flatten();
    let mut polled: Vec<_> = present
        .map(|(fd, events)| PollFd::new(*fd, *events))
        .collect();
    sys::poll(&mut polled, timeout)?;
    let mut ready = polled.iter().map(|fd| !sys::happened(fd).is_empty());
    Ok(fds.map(|fd| fd.is_some() && ready.next() == Some(true)))
}
