//! Cursors over a chain's readable and writable bytes.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr};

use nix::libc;
use nix::libc::iovec;

use super::prefetch;
use super::span::{MAX_SEGMENTS, Span};
use crate::Memory;

impl Span<'_> {
    /// Makes one vectored system call on all the bytes, and takes off those that it handled.
    fn transfer(&mut self, call: impl FnOnce(*const iovec, c_int) -> isize) -> io::Result<usize> {
        let mut array = [const { MaybeUninit::<iovec>::uninit() }; MAX_SEGMENTS];
        let (mut rest, mut count) = (*self, 0);
        while let Some(piece) = rest.next(usize::MAX) {
            array[count].write(piece);
            count += 1;
        }
        let done = usize::try_from(call(array.as_ptr().cast(), count as c_int));
        let done = done.map_err(|_| io::Error::last_os_error())?;
        Ok(self.consume(done, |_, _| ()))
    }
}

macro_rules! cursor {
    ($name:ident, $hint:path) => {
        impl<'a> $name<'a> {
            /// How many bytes are left.
            #[inline]
            pub fn len(&self) -> usize {
                self.span.len()
            }

            /// Whether no byte is left.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.span.is_empty()
            }

            /// The bytes after the next `count`, if there are any.
            #[inline]
            #[must_use]
            pub fn skip(mut self, count: usize) -> Self {
                self.span = self.span.skip(count);
                self
            }

            /// At most the next `count` bytes.
            #[inline]
            #[must_use]
            pub fn limit(mut self, count: usize) -> Self {
                self.span = self.span.limit(count);
                self
            }

            /// Starts to fetch the next two cache lines, which another CPU has most likely used last.
            #[inline]
            pub fn prefetch(&self) {
                self.span.prefetch($hint);
            }

            /// The bytes that are left, as pieces of guest memory. They stay mapped for as long
            /// as the chain lives, and the guest can change them at any time.
            #[inline]
            pub fn iovecs(&self) -> impl Iterator<Item = iovec> + use<'a> {
                self.span.pieces()
            }
        }
    };
}

/// A cursor over bytes that the driver sent. It implements [`io::Read`].
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a> {
    span: Span<'a>,
    memory: &'a Memory,
}

cursor!(Reader, prefetch::to_read);

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn new(segments: &'a [iovec], len: usize, memory: &'a Memory) -> Self {
        let span = Span::new(segments, len);
        Self { span, memory }
    }

    /// Copies out the next `N` bytes, if there are as many.
    #[inline]
    pub fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.len() >= N && io::Read::read(self, &mut bytes).is_ok()).then_some(bytes)
    }

    /// Copies as many bytes as `target` has room for, which may be another guest's, and advances
    /// both.
    #[inline(always)]
    pub fn copy_to(&mut self, target: &mut Writer) {
        if let Some(from) = self.span.whole()
            && let Some(to) = target.span.limit(from.iov_len).whole()
            && to.iov_len == from.iov_len
        {
            // SAFETY: the chains keep both pieces mapped. They may overlap, if two devices share
            // their memory.
            unsafe { ptr::copy(from.iov_base, to.iov_base, to.iov_len) };
            (*self, *target) = (self.skip(to.iov_len), target.skip(to.iov_len));
            return;
        }
        while !target.is_empty()
            && let Some(from) = self.span.next(target.len())
        {
            target.span.consume(from.iov_len, |to, at| {
                // SAFETY: as above, and `to` is no longer than what is left of `from`.
                unsafe { ptr::copy(from.iov_base.byte_add(at), to.iov_base, to.iov_len) }
            });
        }
    }

    /// Writes to `file` with one `writev`, and advances by what was written.
    pub fn write_to(&mut self, file: impl AsFd) -> io::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: the array describes guest memory that the chain keeps mapped.
        let writev = |array, count| unsafe { libc::writev(fd, array, count) };
        self.span.transfer(writev)
    }
}

impl io::Read for Reader<'_> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let target = buffer.as_mut_ptr();
        let done = self.span.consume(buffer.len(), |piece, at| {
            // SAFETY: the chain keeps the piece mapped, and the pieces add up to at most `buffer`.
            unsafe {
                ptr::copy_nonoverlapping(piece.iov_base.cast(), target.add(at), piece.iov_len)
            }
        });
        // Zeros in place of half a header could turn one request into another.
        if self.memory.is_lost() {
            return Err(io::Error::from_raw_os_error(libc::EFAULT));
        }
        Ok(done)
    }
}

/// A cursor over bytes that the device may fill. It implements [`io::Write`].
#[derive(Clone, Copy, Debug)]
pub struct Writer<'a> {
    span: Span<'a>,
}

cursor!(Writer, prefetch::to_write);

impl<'a> Writer<'a> {
    #[inline]
    pub(super) fn new(segments: &'a [iovec], len: usize) -> Self {
        let span = Span::new(segments, len);
        Self { span }
    }

    /// Sets all the bytes that are left to `byte`.
    pub fn fill(&mut self, byte: u8) {
        self.span.consume(usize::MAX, |piece, _| {
            // SAFETY: the chain keeps the piece mapped.
            unsafe { piece.iov_base.write_bytes(byte, piece.iov_len) }
        });
    }

    /// Reads from `file` with one `readv`, and advances by what was read.
    pub fn read_from(&mut self, file: impl AsFd) -> io::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: the array describes guest memory that the chain keeps mapped.
        let readv = |array, count| unsafe { libc::readv(fd, array, count) };
        self.span.transfer(readv)
    }
}

impl io::Write for Writer<'_> {
    #[inline]
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let source = data.as_ptr();
        Ok(self.span.consume(data.len(), |piece, at| {
            // SAFETY: the chain keeps the piece mapped, and the pieces add up to at most `data`.
            unsafe {
                ptr::copy_nonoverlapping(source.add(at), piece.iov_base.cast(), piece.iov_len)
            }
        }))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
