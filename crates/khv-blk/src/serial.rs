//! The disk's serial, which no other disk of its guest may have: udev names links after it.
//!
//! A guest's disks are served by separate processes, and all that those have in common is the file
//! that holds the guest's memory. So each locks one byte of that file, chosen by its serial, and a
//! disk that finds its byte taken adds a number to its name. A driver starts its disks in the same
//! order at each boot, so the same disk keeps the plain name.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use khv_options::library::disk::SERIAL_LEN;
use khv_transport::{Memory, Notes};
use khv_units::hash;
use nix::libc;

use crate::image::lock_call;

const NOTE: &str = "serial-number";

/// A serial, padded with zeros.
type Padded = [u8; SERIAL_LEN];

#[derive(Debug)]
pub(crate) struct Serial {
    name: Vec<u8>,
    /// The user gave it, so it never gets a number.
    given: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// What is added to the name, unless it is 0.
    number: u8,
    notes: Option<Notes>,
}

impl Serial {
    pub fn new(given: Option<&str>, image: &Path) -> Self {
        let file_name = image.file_name().unwrap_or_default().as_bytes();
        Self {
            name: given.map_or(file_name, str::as_bytes).into(),
            given: given.is_some(),
            state: Mutex::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn numbered(&self, number: u8) -> Padded {
        let suffix = match number {
            0 => String::new(),
            _ => format!("-{number}"),
        };
        let kept = self.name.len().min(SERIAL_LEN - suffix.len());
        let mut serial = [0; SERIAL_LEN];
        serial[..kept].copy_from_slice(&self.name[..kept]);
        serial[kept..][..suffix.len()].copy_from_slice(suffix.as_bytes());
        serial
    }

    /// Takes a serial that the user gave. False if another disk of `guest` has it.
    pub fn reserve(&self, guest: BorrowedFd) -> bool {
        !self.given || take(guest, &self.numbered(0))
    }

    /// Takes the serial among the disks that share `memory`, and returns it. The kernel drops the
    /// lock when a frontend replaces its memory table, so this is called whenever a queue starts.
    pub fn claim(&self, memory: Option<&Memory>) -> Padded {
        let mut state = self.state();
        let Some(guest) = memory.and_then(Memory::first_file).map(AsFd::as_fd) else {
            return self.numbered(state.number);
        };
        if !self.reserve(guest) {
            tracing::warn!(
                "another disk of this guest has the serial {:?}; give one of them another --serial",
                String::from_utf8_lossy(&self.name)
            );
        } else if !self.given {
            let free = (state.number..=u8::MAX).find(|&number| take(guest, &self.numbered(number)));
            if let Some(number) = free.filter(|&number| number != state.number) {
                state.number = number;
                state.save();
                tracing::info!(
                    "another disk of this guest has the same name, so the serial is {:?}",
                    String::from_utf8_lossy(&self.numbered(number)).trim_end_matches('\0')
                );
            }
        }
        self.numbered(state.number)
    }

    /// Takes up the number in `notes`, and keeps it there.
    pub fn recall(&self, notes: &Notes) {
        let mut state = self.state();
        let noted = notes.get(NOTE).and_then(|number| number.parse().ok());
        if let Some(number) = noted.filter(|_| !self.given) {
            state.number = number;
        }
        state.notes = Some(notes.clone());
        state.save();
    }

    pub fn frontend_changed(&self) {
        *self.state() = State::default();
    }
}

impl State {
    fn save(&self) {
        if let Some(notes) = self.notes.as_ref().filter(|_| self.number != 0) {
            notes.set(NOTE, &self.number.to_string());
        }
    }
}

/// False only if another process has `serial`. The lock is the process's, not the open file's,
/// because a frontend passes the same open file to all of its backends.
fn take(guest: BorrowedFd, serial: &Padded) -> bool {
    let byte = (hash(serial) >> 2) as i64;
    let taken = lock_call(guest, libc::F_SETLK, libc::F_WRLCK, byte, 1);
    !taken.is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)))
}
