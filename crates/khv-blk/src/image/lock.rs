//! Image locks that QEMU's tools respect, and that respect theirs.
//!
//! QEMU takes a shared open-file-description lock on byte 100 + N for each permission N that it
//! uses, and on byte 200 + N for each that it denies to others. It locks first and looks for
//! conflicts second, so two openers that race can both fail but never both win.
//!
//! The lock belongs to the open file, not the process: it lasts until a killed daemon's last
//! write has left the kernel, which is what its successor must wait for.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{io, thread};

use super::ImageFile;
use super::byte_lock::lock_call;
use crate::{Error, error};
use nix::libc;

const USES: i64 = 100;
const DENIES: i64 = 200;

const READ: i64 = 0;
const WRITE: i64 = 1;
const RESIZE: i64 = 3;

impl ImageFile {
    /// Takes the lock, waiting up to `patience` for another process to let go of it.
    pub fn lock(&self, patience: Duration) -> Result<(), Error> {
        let start = Instant::now();
        loop {
            let conflict = self.try_lock();
            if !matches!(conflict, Ok(None)) {
                self.unlock();
            }
            let conflict = conflict.or_else(|error| self.go_without_lock(error).map(|()| None));
            match conflict? {
                None => return Ok(()),
                Some(holder) if start.elapsed() >= patience => {
                    return Err(error::locked(self.path(), holder));
                }
                // A waiting lock cannot express "nobody else holds this byte".
                Some(_) => thread::sleep(Duration::from_millis(5)),
            }
        }
    }

    /// Refuses storage on which [`Self::lock`] could never succeed, without taking the lock.
    pub fn check_lockable(&self) -> Result<(), Error> {
        let asked = self.is_held_elsewhere(USES).map(drop);
        asked.or_else(|error| self.go_without_lock(error))
    }

    /// Passes over `error` if it says that the storage has no locks, and we may do without. A reader
    /// always may, as it damages nothing.
    fn go_without_lock(&self, error: io::Error) -> Result<(), Error> {
        let unsupported = [libc::ENOLCK, libc::EOPNOTSUPP, libc::ENOSYS, libc::EINVAL];
        if !unsupported.map(Some).contains(&error.raw_os_error()) {
            return Err(error::io("lock", self.path())(error));
        }
        if self.is_writable() && !self.allow_unlocked {
            return Err(error::image(
                self.path(),
                format!("its storage has no locks to keep a second writer out: {error}"),
                "if nothing else uses the image, add --allow-unlocked; \
                 on NFS, start the lock service (rpc.statd) or use version 4",
            ));
        }
        let path = self.path().display();
        tracing::warn!("{path} is on storage with no locks, so nothing keeps a writer out");
        Ok(())
    }

    pub fn unlock(&self) {
        // Unlocking a whole range allocates nothing, so it cannot fail on a file that took locks.
        let _ = self.lock_call(libc::F_OFD_SETLK, libc::F_UNLCK, USES, 2 * (DENIES - USES));
    }

    /// Returns what the other process does, if there is a conflict.
    fn try_lock(&self) -> io::Result<Option<&'static str>> {
        let uses: &[i64] = if self.is_writable() {
            &[READ, WRITE, RESIZE]
        } else {
            &[READ]
        };
        let denies = [WRITE, RESIZE];
        let bytes = uses
            .iter()
            .map(|used| USES + used)
            .chain(denies.map(|denied| DENIES + denied));
        for byte in bytes {
            match self.lock_call(libc::F_OFD_SETLK, libc::F_RDLCK, byte, 1) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(Some("has locked all of it"));
                }
                result => result?,
            };
        }
        for denied in denies {
            if self.is_held_elsewhere(USES + denied)? {
                return Ok(Some("has it open for writing"));
            }
        }
        for used in uses {
            if self.is_held_elsewhere(DENIES + used)? {
                return Ok(Some("is reading it, and allows no writer"));
            }
        }
        Ok(None)
    }

    fn is_held_elsewhere(&self, byte: i64) -> io::Result<bool> {
        Ok(self.lock_call(libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1)? != libc::F_UNLCK)
    }

    fn lock_call(&self, command: i32, kind: i32, start: i64, len: i64) -> io::Result<i32> {
        lock_call(self.file().as_fd(), command, kind, start, len)
    }
}
