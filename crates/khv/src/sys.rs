//! The home of this crate's `unsafe`, and of its thin wrappers over system calls.

use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use khv_abi::ioctl::{self, Commit, MAP_GUEST_PAGE, NOTE_SIZE, ReadNote};
use khv_abi::pages::GuestPage;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::mm::{MapFlags, ProtFlags};

use crate::{Error, Result};

/// A shared mapping of part of a file.
pub struct Mapping {
    start: NonNull<u8>,
    /// Bytes mapped before the wanted ones, to reach a page boundary.
    skip: usize,
    len: usize,
}

impl Mapping {
    fn new(file: &File, offset: u64, len: u64, access: ProtFlags) -> io::Result<Self> {
        let skip = (offset % rustix::param::page_size() as u64) as usize;
        let (len, offset) = (len as usize, offset - skip as u64);
        // SAFETY: a new mapping at an address of the kernel's choosing overlaps nothing.
        let start = unsafe {
            rustix::mm::mmap(
                ptr::null_mut(),
                skip + len,
                access,
                MapFlags::SHARED,
                file,
                offset,
            )?
        };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { start, skip, len })
    }

    /// Maps a range that a running guest or the firmware may be changing.
    pub fn read_only(file: &File, offset: u64, len: u64) -> io::Result<Self> {
        Self::new(file, offset, len, ProtFlags::READ)
    }

    /// Copies bytes out, from `offset` on.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        assert!(offset + into.len() <= self.len);
        // SAFETY: the range is inside the mapping. Relaxed loads of a byte are allowed on read-only
        // memory, and tolerate concurrent writers.
        let bytes: &[AtomicU8] = unsafe {
            let first = self.start.add(self.skip + offset);
            std::slice::from_raw_parts(first.as_ptr().cast(), into.len())
        };
        for (to, from) in into.iter_mut().zip(bytes) {
            *to = from.load(Ordering::Relaxed);
        }
    }

    /// Writes all of the mapping to `out`, with no copy of ours.
    pub fn write_to(&self, out: impl AsFd) -> io::Result<()> {
        let mut done = 0;
        while done < self.len {
            // SAFETY: the range is inside the mapping, and only the kernel reads it.
            let written = unsafe {
                let first = self.start.add(self.skip + done).as_ptr();
                libc::write(out.as_fd().as_raw_fd(), first.cast(), self.len - done)
            };
            match (usize::try_from(written), io::Error::last_os_error()) {
                (Ok(0), _) => return Err(io::ErrorKind::WriteZero.into()),
                (Ok(written), _) => done += written,
                (Err(_), error) if error.kind() == io::ErrorKind::Interrupted => {}
                (Err(_), error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no borrow of it outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.skip + self.len) };
    }
}

/// Lets `fill` write a range of the memory of a guest that does not run.
pub fn fill_memory(
    memory: &File,
    offset: u64,
    len: u64,
    fill: impl FnOnce(&mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    if len == 0 {
        return Ok(());
    }
    let map = Mapping::new(memory, offset, len, ProtFlags::READ | ProtFlags::WRITE)?;
    // SAFETY: the range is the mapping's. The guest is stopped and its daemons have settled, so
    // nothing else writes there.
    fill(unsafe { std::slice::from_raw_parts_mut(map.start.add(map.skip).as_ptr(), map.len) })
}

/// A guest's page of counters.
pub struct GuestPageMap(Mapping);

impl GuestPageMap {
    pub fn new(guest: &File) -> io::Result<Self> {
        Mapping::read_only(guest, MAP_GUEST_PAGE, size_of::<GuestPage>() as u64).map(Self)
    }

    /// The page is read-only: use relaxed loads, and a fence where order matters.
    pub fn page(&self) -> &GuestPage {
        // SAFETY: the mapping is page-aligned and large enough, and the page holds only atomics.
        unsafe { self.0.start.cast().as_ref() }
    }
}

/// Stores a note. The request comes back for its refusal.
pub fn commit(board: &File, guest: u32, note: &[u8]) -> (io::Result<()>, Commit) {
    let mut request = Commit {
        guest,
        length: note.len() as u32,
        note: note.as_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: the address and length are those of `note`, which the module only reads.
    (
        unsafe { ioctl::call_unchecked(board, &mut request) },
        request,
    )
}

/// Reads a guest's note.
pub fn read_note(board: &File, guest: u32) -> io::Result<Vec<u8>> {
    let mut note = vec![0; NOTE_SIZE as usize];
    let mut request = ReadNote {
        guest,
        length: NOTE_SIZE,
        note: note.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: the address and length are those of `note`.
    unsafe { ioctl::call_unchecked(board, &mut request)? };
    note.truncate(request.length as usize);
    Ok(note)
}

/// Waits for one of `fds`, or until `timeout` is over. A signal ends the wait early.
pub fn poll(fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> io::Result<()> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(fds, timeout.as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Waits until `fd` is readable or hung up on, and tells which.
pub fn poll_one(fd: impl AsFd, timeout: Option<Duration>) -> io::Result<PollFlags> {
    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
    poll(&mut fds, timeout)?;
    Ok(fds[0].revents())
}

/// A lock on a device node. The kernel drops it when its holder dies.
pub struct Lock<'a>(&'a File);

impl<'a> Lock<'a> {
    /// Longer than any command holds a lock, short of being suspended.
    const PATIENCE: Duration = Duration::from_secs(120);

    pub fn exclusive(file: &'a File) -> Result<Self> {
        Self::take(file, File::try_lock)
    }

    pub fn shared(file: &'a File) -> Result<Self> {
        Self::take(file, File::try_lock_shared)
    }

    fn take(
        file: &'a File,
        attempt: fn(&File) -> std::result::Result<(), TryLockError>,
    ) -> Result<Self> {
        let began = Instant::now();
        loop {
            match attempt(file) {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Err(TryLockError::WouldBlock) if began.elapsed() > Self::PATIENCE => {
                    return Err(
                        Error::new("another khv command has been at work for two minutes")
                            .remedy("/proc/locks names its process; resume it, or end it"),
                    );
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Whether this process was started with `signal` ignored.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only writes it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The text before the first NUL of an ioctl's array.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}
