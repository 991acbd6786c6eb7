//! System calls that several of KHV's crates make, and those that nix does not have.
//!
//! This is the only module that uses rustix.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::unistd::{SysconfVar, sysconf};
pub use rustix::fs::{AtFlags, Statx, StatxAttributes, StatxFlags, statx};
pub use rustix::fs::{
    XattrFlags, fgetxattr, fremovexattr, fsetxattr, ioctl_blkpbszget, ioctl_blksszget,
};
pub use rustix::io::ioctl_fionread;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
pub use rustix::termios::tcgetwinsize;
pub use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

/// Makes a call again for as long as a signal interrupts it.
#[inline]
pub fn retry<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            outcome => return outcome,
        }
    }
}

/// Waits for an event on one of `fds`, or until `timeout` is over. Tells whether one came.
pub fn poll(fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> nix::Result<bool> {
    let timeout = timeout.map(|it| it.min(Duration::from_secs(i32::MAX as u64)).into());
    retry(|| ppoll(fds, timeout, None)).map(|ready| ready != 0)
}

/// Like [`poll`], for one descriptor. Gives its events, which may be errors or a hang-up.
pub fn poll_one(fd: impl AsFd, events: PollFlags, timeout: Option<Duration>) -> PollFlags {
    let mut fds = [PollFd::new(fd.as_fd(), events)];
    let _ = poll(&mut fds, timeout);
    happened(&fds[0])
}

/// The events that the last [`poll`] found.
pub fn happened(fd: &PollFd<'_>) -> PollFlags {
    fd.revents().unwrap_or(PollFlags::POLLERR)
}

/// A descriptor that becomes readable when the process has ended.
pub fn pidfd(pid: u32) -> Option<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid.try_into().ok()?)?;
    rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok()
}

/// Fills the start of `bytes` from the kernel's generator, and tells how far.
pub fn random(bytes: &mut [u8]) -> io::Result<usize> {
    let flags = rustix::rand::GetRandomFlags::empty();
    Ok(rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut *bytes, flags)
    })?)
}

/// Switches `O_NONBLOCK` with one call, which leaves the descriptor's other flags alone.
pub fn set_nonblocking(fd: impl AsFd, on: bool) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, on)?)
}

/// Reads what has arrived on a socket, without waiting, and adds its descriptors to `files`.
///
/// nix's `recvmsg` would leak those of a message that brings more than there is room for.
pub fn receive(
    socket: impl AsFd,
    buffer: &mut [u8],
    files: &mut Vec<OwnedFd>,
) -> nix::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(32))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, flags);
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    received
        .map(|it| it.bytes)
        .map_err(|error| Errno::from_raw(error.raw_os_error()))
}

/// Sends the start of `bytes` with up to 32 descriptors, and tells how many bytes went.
pub fn send(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd]) -> io::Result<usize> {
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(32))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::ErrorKind::ArgumentListTooLong.into());
    }
    let bytes = [IoSlice::new(bytes)];
    let send = || sendmsg(&socket, &bytes, &mut control, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(send)?)
}

/// The size of a page. The C library knows it without a system call.
pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .map_or(4096, |size| size as usize)
}

/// The text before the first NUL of an ioctl's array.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}
