//! A console's window, and how many ports it can have.

use std::fmt;
use std::str::FromStr;

use khv_client::{Error, Result};

/// With the console itself and the control queues, so many ports fill a KHV slot's 32 queues.
pub const MAX_NAMED_PORTS: usize = 14;

/// A terminal's size in characters, written like `80x24`. Zeros mean that it is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowSize {
    /// The width.
    pub columns: u16,
    /// The height.
    pub rows: u16,
}

impl WindowSize {
    /// As the configuration space and the RESIZE message both have it.
    pub fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.rows) << 16 | u32::from(self.columns)).to_le_bytes()
    }
}

impl FromStr for WindowSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (columns, rows) = text.split_once(['x', 'X', '×'])?;
            Some(Self {
                columns: columns.trim().parse().ok()?,
                rows: rows.trim().parse().ok()?,
            })
        };
        parse().ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a window size; write it like 80x24"
            ))
        })
    }
}

impl fmt::Display for WindowSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.columns, self.rows)
    }
}
