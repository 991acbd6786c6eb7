//! What can go wrong with a sender.

use core::fmt;

/// Why a [`Sender`](crate::virtio::Sender) could not be set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OpenError {
    /// The slot holds another type of device.
    WrongDevice,
    /// The console has no port of that name.
    NoPort,
    /// The daemon did not answer, or not as its device should.
    Refused,
    /// [`Machine::shared`](crate::Machine::shared) has no room for the rings.
    NoMemory,
}

/// Why a message was not taken. None of it has been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError {
    /// Earlier messages still wait, because their reader is slow or the daemon is gone.
    Full,
    /// No client is connected to the vsock port.
    NotConnected,
    /// It is longer than [`Sender::LONGEST`](crate::virtio::Sender::LONGEST) or, if it is formatted,
    /// than [`Sender::LONGEST_TEXT`](crate::virtio::Sender::LONGEST_TEXT).
    TooLong,
    /// The daemon has returned a buffer that it did not have. Only a new sender can mend that.
    Broken,
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WrongDevice => "the slot holds another type of device; take it from Slot::find",
            Self::NoPort => "the console has no such port; give khv-console --port NAME",
            Self::Refused => "the device could not be set up; see its daemon's log",
            Self::NoMemory => "the shared memory has no room for the rings; raise --shared-memory",
        })
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "the root has not taken the earlier messages yet",
            Self::NotConnected => "no client is connected",
            Self::TooLong => "the message is too long; send it in parts",
            Self::Broken => "the daemon has damaged the ring; make a new sender",
        })
    }
}

impl core::error::Error for OpenError {}
impl core::error::Error for SendError {}
