//! Signals as a descriptor that a loop can poll.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use crate::{Context, Result};

/// The signals that ask a command to finish.
pub const ENDING: &[i32] = &[libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// Readable while one of its signals has come and has not been [taken](Self::take).
#[derive(Debug)]
pub struct Signals(UnixStream);

impl Signals {
    /// Catches these signals for the rest of the process's life, but for a hang-up under `nohup`.
    pub fn catch(signals: &[i32]) -> Result<Self> {
        let catch = || {
            let (reader, writer) = UnixStream::pair()?;
            reader.set_nonblocking(true)?;
            for &signal in signals {
                if signal != libc::SIGHUP || !crate::sys::is_ignored(signal) {
                    signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
                }
            }
            std::io::Result::Ok(Self(reader))
        };
        catch().context(|| "cannot catch signals")
    }

    /// Whether a signal has come since the last call.
    pub fn take(&self) -> bool {
        (&self.0).read(&mut [0; 256]).is_ok_and(|count| count > 0)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
