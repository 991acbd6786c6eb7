//! Changing several places of a file so that `kill -9` lets all of the changes through, or none.
//!
//! A refcount and the table entry that uses it lie apart, and with two writes a kill leaves
//! either a leak or a corruption. Linux has no write to several offsets, but it has a read into
//! several addresses: one `readv` from a pipe into mappings of the file does not look for signals
//! between its pieces. Where the storage is full or failing it returns EFAULT, not SIGBUS.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::os::fd::AsRawFd;

use memmap2::{Advice, MmapOptions};
use nix::fcntl::{F_SETFL, OFlag, fcntl};
use nix::libc;
use nix::sys::uio::{preadv, pwritev};
use nix::unistd::{Whence, lseek};

/// Changes of up to this many words are indivisible. It is the most that `readv` takes, and their
/// bytes fit the smallest pipe.
pub(super) const MAX_WORDS: usize = 1024;

/// The size of each mapping: a multiple of every page size.
const WINDOW: u64 = 64 << 10;

#[derive(Debug)]
pub(super) struct Publisher {
    file: File,
    reader: io::PipeReader,
    writer: io::PipeWriter,
    page_size: usize,
}

impl Publisher {
    /// `file` must not use direct I/O.
    pub fn new(file: File) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        fcntl(&reader, F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self {
            file,
            reader,
            writer,
            page_size: khv_client::sys::page_size(),
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Stores each word at its offset, which is a multiple of 8.
    pub fn publish(&self, words: &BTreeMap<u64, [u8; 8]>) -> io::Result<()> {
        // A table that ends in zeros may end past the end of the file.
        let end = words.last_key_value().map_or(0, |(offset, _)| offset + 8);
        if (lseek(&self.file, 0, Whence::SeekEnd)? as u64) < end {
            self.file.set_len(end)?;
        }
        let page_size = self.page_size;
        let mut windows = BTreeMap::new();
        let mut targets: Vec<libc::iovec> = Vec::with_capacity(words.len());
        let mut last_page = std::ptr::null_mut();
        for &offset in words.keys() {
            let window = match windows.entry(offset / WINDOW * WINDOW) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let map = MmapOptions::new()
                        .offset(*entry.key())
                        .len(WINDOW as usize)
                        .map_raw(&self.file)?;
                    entry.insert(map)
                }
            };
            let target = window.as_mut_ptr().wrapping_add((offset % WINDOW) as usize);
            let page = target.map_addr(|address| address & !(page_size - 1));
            if page != std::mem::replace(&mut last_page, page) {
                // A page fault does look for signals, so take them all now. Linux before 5.14
                // lacks this advice, and is left with a gap of a few microseconds.
                match window.advise_range(Advice::PopulateWrite, (offset % WINDOW) as usize, 8) {
                    Err(error) if error.raw_os_error() != Some(libc::EINVAL) => {
                        return Err(self.why_unwritable([offset]));
                    }
                    _ => {}
                }
            }
            targets.push(libc::iovec {
                iov_base: target.cast(),
                iov_len: 8,
            });
        }
        let bytes: Vec<u8> = words.values().flatten().copied().collect();
        for (targets, bytes) in targets.chunks(MAX_WORDS).zip(bytes.chunks(MAX_WORDS * 8)) {
            (&self.writer).write_all(bytes)?;
            let pipe = self.reader.as_raw_fd();
            // SAFETY: every target lies in one of `windows`.
            let read = unsafe { libc::readv(pipe, targets.as_ptr(), targets.len() as i32) };
            if read != bytes.len() as isize {
                let _ = nix::unistd::read(&self.reader, &mut [0; MAX_WORDS * 8]);
                return Err(self.why_unwritable(words.keys().copied()));
            }
        }
        Ok(())
    }

    /// A fault in a mapping has no error number, and a request waits for room only if it fails
    /// with the number for that. Writing the same pages back as they are gets the storage's own.
    fn why_unwritable(&self, offsets: impl IntoIterator<Item = u64>) -> io::Error {
        let mut page = vec![0; self.page_size];
        let rewritten = offsets.into_iter().try_for_each(|offset| {
            let start = offset & !(self.page_size as u64 - 1);
            let start = start as i64;
            let len = preadv(&self.file, &mut [IoSliceMut::new(&mut page)], start)?;
            pwritev(&self.file, &[IoSlice::new(&page[..len])], start).map(drop)
        });
        // The storage works, then. A fault needs room for a whole folio, which can be many pages.
        rewritten.err().unwrap_or(nix::Error::ENOSPC).into()
    }
}

#[cfg(test)]
mod tests {
    use nix::fcntl::{F_ADD_SEALS, SealFlag};
    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    #[test]
    fn a_fault_in_the_mapping_is_given_the_storages_own_error_and_changes_nothing() {
        let mut file = File::from(memfd_create("image", MFdFlags::MFD_ALLOW_SEALING).unwrap());
        file.write_all(&[7; 5000]).unwrap();
        let publisher = Publisher::new(file).unwrap();
        let errno = || publisher.why_unwritable([4096]).raw_os_error();
        assert_eq!(errno(), Some(libc::ENOSPC));
        let path = format!("/proc/self/fd/{}", publisher.file.as_raw_fd());
        assert_eq!(std::fs::read(path).unwrap(), [7; 5000]);
        fcntl(&publisher.file, F_ADD_SEALS(SealFlag::F_SEAL_WRITE)).unwrap();
        assert_eq!(errno(), Some(libc::EPERM));
    }
}
