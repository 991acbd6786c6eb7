//! Image locks that QEMU's tools respect, and that respect theirs.
//!
//! QEMU takes a shared open-file-description lock on byte 100 + N for each permission N that it
//! uses, and on byte 200 + N for each that it denies to others. It locks first and looks for
//! conflicts second, so two openers that race can both fail but never both win.
//!
//! The lock belongs to the open file, not the process: it lasts until a killed daemon's last
//! write has left the kernel, which is what its successor must wait for.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{io, thread};

use super::ImageFile;
use crate::Error;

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
            match conflict.map_err(Error::io("lock", self.path()))? {
                None => return Ok(()),
                Some(holder) if start.elapsed() >= patience => {
                    return Err(Error::Locked {
                        path: self.path().into(),
                        holder,
                    });
                }
                // A waiting lock cannot express "nobody else holds this byte".
                Some(_) => thread::sleep(Duration::from_millis(5)),
            }
        }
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

    /// Returns the type of lock that the kernel left in the request.
    fn lock_call(&self, command: i32, kind: i32, start: i64, len: i64) -> io::Result<i32> {
        let mut request = libc::flock {
            l_type: kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: start,
            l_len: len,
            l_pid: 0,
        };
        // SAFETY: both commands take a pointer to one `flock`.
        match unsafe { libc::fcntl(self.file().as_raw_fd(), command, &raw mut request) } {
            0 => Ok(request.l_type.into()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
