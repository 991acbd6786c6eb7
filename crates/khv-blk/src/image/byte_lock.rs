//! Locks on ranges of a file's bytes.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::libc;

/// Sets or tests a lock on `len` bytes. Returns the type that the kernel left in the request.
pub(crate) fn lock_call(
    file: BorrowedFd,
    command: i32,
    kind: i32,
    start: i64,
    len: i64,
) -> io::Result<i32> {
    debug_assert!([libc::F_SETLK, libc::F_OFD_SETLK, libc::F_OFD_GETLK].contains(&command));
    let mut request = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start,
        l_len: len,
        l_pid: 0,
    };
    // SAFETY: those commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut request) } {
        0 => Ok(request.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
