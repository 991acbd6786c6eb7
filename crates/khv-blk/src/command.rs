//! What a request asks of the storage, once it has been checked.

use std::fmt;

/// An operation on bytes that lie within the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Command {
    pub action: Action,
    pub offset: u64,
    pub len: u64,
    /// Flush before reporting success.
    pub durable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Read,
    Write,
    Flush,
    Discard,
    Zero { may_free: bool },
}

impl Command {
    pub const FLUSH: Self = Self {
        action: Action::Flush,
        offset: 0,
        len: 0,
        durable: true,
    };

    pub fn end(&self) -> u64 {
        self.offset + self.len
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.action {
            Action::Read => "read",
            Action::Write => "write",
            Action::Flush => return f.write_str("flush"),
            Action::Discard => "discard",
            Action::Zero { .. } => "zero",
        };
        write!(f, "{verb} {} bytes at offset {}", self.len, self.offset)
    }
}
