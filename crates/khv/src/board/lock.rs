//! A lock on a device node. The kernel drops it when its holder dies.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

use khv_client::{Error, ErrorKind, Result};

/// Nobody holds one while waiting for a daemon, a guest or a reader.
pub struct Lock<'a>(&'a File);

impl<'a> Lock<'a> {
    /// Longer than any command holds a lock, short of being suspended.
    const PATIENCE: Duration = Duration::from_secs(120);

    pub fn exclusive(file: &'a File) -> Result<Self> {
        Self::take(file, File::try_lock)
    }

    pub fn shared(file: &'a File) -> Result<Self> {
        Self::take(file, File::try_lock_shared)
    }

    fn take(file: &'a File, attempt: fn(&File) -> Result<(), TryLockError>) -> Result<Self> {
        let began = Instant::now();
        loop {
            match attempt(file) {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Err(TryLockError::WouldBlock) if began.elapsed() > Self::PATIENCE => {
                    return Err(Error::new(
                        ErrorKind::TimedOut,
                        "another khv command has been at work for two minutes",
                    )
                    .remedy("/proc/locks names its process; resume it, or end it"));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
