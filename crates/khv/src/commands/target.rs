//! The guest, or the daemon, that a subcommand is about.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use khv::{Board, Error, ErrorKind, Guest, GuestRef, Result, Slot, SlotKind};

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

/// The slot that has this number, or the only one that has a device of this type.
pub fn find_slot(guest: &Guest, device: &str) -> Result<Slot> {
    let (number, kind) = (guest.number(), device.parse().map(SlotKind::Virtio).ok());
    let fits = |slot: &Slot| match device.parse::<u32>() {
        Ok(number) => slot.slot == number,
        Err(_) => Some(slot.kind) == kind || slot.kind.to_string() == device,
    };
    let error = match &Vec::from_iter(guest.slots()?.into_iter().filter(fits))[..] {
        [slot] => return Ok(slot.clone()),
        [] if device.is_empty() => Error::invalid("no device is named"),
        [] => Error::new(
            ErrorKind::NotFound,
            format!("guest {number} has no device {device:?}"),
        ),
        _ => Error::invalid(format!(
            "guest {number} has more than one device {device:?}"
        )),
    };
    Err(error.remedy(format!("name a slot from `khv show {number}`")))
}
