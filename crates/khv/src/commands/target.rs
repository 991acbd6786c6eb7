//! The guest, or the daemon, that a subcommand is about.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use khv::{Board, Guest, GuestRef, Result};

#[derive(clap::Args)]
pub struct Target {
    /// The guest's number or name
    pub guest: GuestRef,
}

impl Target {
    pub fn open(&self) -> Result<(Board, Guest)> {
        let board = Board::open()?;
        let guest = board.guest(&self.guest)?;
        Ok((board, guest))
    }
}

pub enum GuestOrSocket {
    Guest(Board, Guest),
    Socket(PathBuf),
}

impl GuestOrSocket {
    /// A name such as `blk.sock` could be either, and is the guest's if there is such a guest.
    pub fn open(word: &Path) -> Result<Self> {
        let text = word.to_string_lossy();
        if text.contains('/') {
            return Ok(Self::Socket(word.into()));
        }
        match text.parse().and_then(|guest| Target { guest }.open()) {
            Err(_) if word.metadata().is_ok_and(|it| it.file_type().is_socket()) => {
                Ok(Self::Socket(word.into()))
            }
            opened => opened.map(|(board, guest)| Self::Guest(board, guest)),
        }
    }
}
