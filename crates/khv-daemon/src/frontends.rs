//! Where vhost-user frontends come from.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use khv_client::{Error, sys};
use khv_transport::{Device, Ended, Options, Signal, vhost_user};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{SockType, UnixAddr, getpeername, getsockname, getsockopt, sockopt};

use crate::control::courier::Courier;
use crate::sandbox::Dialer;
use crate::socket;

pub(crate) const FIRST_RETRY: Duration = Duration::from_millis(20);
pub(crate) const SLOWEST_RETRY: Duration = Duration::from_secs(1);

/// Takes over a descriptor that this process was started with. Each can be taken once.
pub fn inherited(number: RawFd) -> Result<OwnedFd> {
    // SAFETY: these commands touch no memory. What this process owns is close-on-exec and what it
    // inherits cannot be, so a descriptor without the flag has no owner.
    unsafe {
        if libc::fcntl(number, libc::F_GETFD) != 0 {
            bail!(
                Error::invalid(format!(
                    "descriptor {number} was not passed to this process"
                ))
                .remedy("pass it without close-on-exec")
            );
        }
        libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
        match number {
            // The standard streams stay, since the library counts on them.
            0..=2 => Ok(BorrowedFd::borrow_raw(number).try_clone_to_owned()?),
            _ => Ok(OwnedFd::from_raw_fd(number)),
        }
    }
}

pub(crate) enum Frontends {
    /// Any number, one after another.
    Listener(UnixListener),
    /// This one only.
    Connected(UnixStream),
    /// Whichever listens at this path, again and again.
    Client(Dialer, PathBuf),
}

impl Frontends {
    /// Takes over a socket that this process was started with.
    pub(crate) fn inherit(number: RawFd) -> Result<Self> {
        let fd = inherited(number)?;
        if getsockname::<UnixAddr>(fd.as_raw_fd()).is_err()
            || getsockopt(&fd, sockopt::SockType) != Ok(SockType::Stream)
        {
            bail!(
                Error::invalid(format!("descriptor {number} is not a Unix stream socket"))
                    .remedy("pass one, or give --socket-path")
            );
        }
        let listens = getsockopt(&fd, sockopt::AcceptConn)?;
        if !listens && getpeername::<UnixAddr>(fd.as_raw_fd()).is_err() {
            bail!(
                Error::invalid(format!(
                    "descriptor {number} neither listens nor is connected"
                ))
                .remedy("pass a socket that does")
            );
        }
        sys::set_nonblocking(&fd, listens)?;
        Ok(if listens {
            Self::Listener(fd.into())
        } else {
            Self::Connected(fd.into())
        })
    }

    /// Where a listener is, if that is in the file system.
    pub(crate) fn listening_path(&self) -> Option<PathBuf> {
        let Self::Listener(listener) = self else {
            return None;
        };
        Some(listener.local_addr().ok()?.as_pathname()?.into())
    }

    pub(crate) fn serve(
        self,
        device: Arc<dyn Device>,
        options: &Options,
        stop: &Signal,
        courier: &Courier,
    ) -> Result<()> {
        let serve_one = |stream| {
            let courier = courier.clone();
            let recall = move |notes: &_| courier.deliver(notes);
            vhost_user::serve_with_notes(device.clone(), stream, options, stop, recall)
        };
        if let Self::Connected(stream) = self {
            return Ok(serve_one(stream).map(drop)?);
        }
        while let Some(stream) = self.next(stop)? {
            tracing::debug!("a frontend has connected");
            let _listener = self.close_before(&stream);
            match serve_one(stream) {
                Ok(Ended::Stopped) => break,
                Ok(Ended::Disconnected) => tracing::debug!("the frontend has left"),
                Err(error) => tracing::warn!("dropped a frontend: {error}"),
            }
            // A peer that hangs up at once must not make the daemon spin.
            if matches!(self, Self::Client(..)) {
                stop.wait(Some(5 * FIRST_RETRY));
            }
        }
        Ok(())
    }

    /// While the result lives, a kill closes the listener before `stream`.
    ///
    /// cloud-hypervisor redials as soon as its connection closes, and gives up for good if a dying
    /// listener takes that call. Linux releases a dead process's files from the highest descriptor
    /// down, so the listener gets one above the stream's.
    fn close_before(&self, stream: &UnixStream) -> Option<OwnedFd> {
        match self {
            Self::Listener(listener) => {
                let duplicate =
                    fcntl(listener, FcntlArg::F_DUPFD_CLOEXEC(stream.as_raw_fd())).ok()?;
                // SAFETY: the descriptor is new.
                Some(unsafe { OwnedFd::from_raw_fd(duplicate) })
            }
            _ => None,
        }
    }

    /// Waits for a frontend, unless `stop` is raised first.
    pub(crate) fn next(&self, stop: &Signal) -> Result<Option<UnixStream>> {
        let mut pause = FIRST_RETRY;
        while !stop.is_raised() {
            match self {
                Self::Connected(_) => break,
                Self::Listener(listener) => {
                    let mut fds = [
                        PollFd::new(listener.as_fd(), PollFlags::POLLIN),
                        PollFd::new(stop.as_fd(), PollFlags::POLLIN),
                    ];
                    sys::poll(&mut fds, None)?;
                    if sys::happened(&fds[0]).contains(PollFlags::POLLHUP) {
                        bail!(
                            Error::invalid("the listening socket was shut down")
                                .remedy("start the daemon again")
                        );
                    }
                    if let Some(stream) = socket::accept(listener) {
                        return Ok(Some(stream));
                    }
                }
                Self::Client(dialer, path) => match dialer.try_stream(path) {
                    Ok(stream) => return Ok(Some(stream)),
                    Err(error) => {
                        if pause == FIRST_RETRY {
                            tracing::info!("waiting for a frontend to listen at {path:?}: {error}");
                        }
                        stop.wait(Some(pause));
                        pause = SLOWEST_RETRY.min(2 * pause);
                    }
                },
            }
        }
        Ok(None)
    }
}
