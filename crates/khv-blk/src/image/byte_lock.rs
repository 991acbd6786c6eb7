//! Locks on ranges of a file's bytes.

use std::io;
use std::os::fd::BorrowedFd;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

/// Sets or tests a lock on `len` bytes. Returns the type that the kernel left in the request.
pub(crate) fn lock_call(
    file: BorrowedFd,
    command: i32,
    kind: i32,
    start: i64,
    len: i64,
) -> io::Result<i32> {
    let mut request = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start,
        l_len: len,
        l_pid: 0,
    };
    let call = match command {
        libc::F_SETLK => FcntlArg::F_SETLK(&request),
        libc::F_OFD_SETLK => FcntlArg::F_OFD_SETLK(&request),
        libc::F_OFD_GETLK => FcntlArg::F_OFD_GETLK(&mut request),
        _ => unreachable!("{command} is no lock command"),
    };
    fcntl(file, call)?;
    Ok(request.l_type.into())
}
