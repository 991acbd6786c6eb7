//! Waiting for a guest and for the module, without blocking the runtime.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use khv_client::{Result, State};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::guest::Guest;

/// Runs `work` on a thread that may wait. It goes on if the future is dropped.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let joined = tokio::task::spawn_blocking(work).await;
    joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

struct Handle(Guest);

impl AsRawFd for Handle {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// A handle on a guest that is used for nothing but news of its changes.
pub struct Watch(AsyncFd<Handle>);

impl Watch {
    /// Starts to watch `guest`.
    pub fn new(guest: &Guest) -> Result<Self> {
        let handle = Handle(guest.reopen()?);
        // SAFETY: a guest keeps its one descriptor open for as long as it lives.
        let registered = unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) };
        Ok(Self(registered.map_err(std::io::Error::from)?))
    }

    /// Waits until the guest is in a state that is `wanted`, or is destroyed.
    pub async fn until(&self, wanted: impl Fn(State) -> bool) -> Result<State> {
        loop {
            let state = self.0.get_ref().0.state()?;
            if wanted(state) || state == State::Destroyed {
                return Ok(state);
            }
            self.0.readable().await?.clear_ready();
        }
    }
}
