//! How serving ends.

use std::io;

/// Why serving ended without an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ended {
    /// The stop signal was raised. All I/O was drained, and a successor can take over.
    Stopped,
    /// The frontend closed its connection, or the KHV guest was destroyed.
    Disconnected,
}

/// Why a device cannot be served. Each message is complete, with its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// What the system said.
        cause: io::Error,
    },
    /// A queue cannot start as it was set up.
    #[error("cannot start queue {queue}: {reason}")]
    Queue {
        /// The queue's number.
        queue: u16,
        /// What is wrong with it.
        reason: String,
    },
    /// The driver accepted these features, which were not offered.
    #[error("the driver accepted features {0:#x}, which the device does not offer")]
    Features(u64),
    /// The other end of a vhost-user connection broke the protocol, or lacks something needed.
    #[error("vhost-user: {0}")]
    Protocol(String),
    /// The device refuses to serve this guest, for a reason of its own.
    #[error("{0}")]
    Refused(io::Error),
    /// A KHV guest's slot cannot be taken or served.
    #[error("cannot attach to guest {guest}: {reason}\n  {remedy}")]
    Attach {
        /// The guest's number.
        guest: u32,
        /// What stands in the way.
        reason: String,
        /// What to do about it.
        remedy: String,
    },
}

/// The result of this crate's control-plane calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Names the action that a system call was part of.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::System {
            action,
            cause: cause.into(),
        })
    }
}
