//! How serving ends.

use khv_client::{Error, ErrorKind};

/// Why serving ended without an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ended {
    /// The stop signal was raised. All I/O was drained, and a successor can take over.
    Stopped,
    /// The frontend closed its connection, or the KHV guest was destroyed.
    Disconnected,
}

/// A queue cannot start as it was set up.
pub(crate) fn queue(queue: u16, reason: String) -> Error {
    Error::new(
        ErrorKind::Protocol,
        format!("cannot start queue {queue}: {reason}"),
    )
}

/// The driver accepted these features, which were not offered.
pub(crate) fn features(unknown: u64) -> Error {
    Error::new(
        ErrorKind::Protocol,
        format!("the driver accepted features {unknown:#x}, which the device does not offer"),
    )
}

/// The other end of a vhost-user connection broke the protocol, or lacks something needed.
pub(crate) fn protocol(reason: String) -> Error {
    Error::new(ErrorKind::Protocol, format!("vhost-user: {reason}"))
}
