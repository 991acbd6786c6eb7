//! Cursors over a chain's readable and writable bytes.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr};

use libc::iovec;

use super::MAX_SEGMENTS;
use crate::Memory;

/// The `len` bytes that start `offset` bytes into `segments[0]`. No segment is empty.
#[derive(Clone, Copy, Debug)]
struct Span<'a> {
    segments: &'a [iovec],
    offset: usize,
    len: usize,
}

impl<'a> Span<'a> {
    #[inline]
    fn new(segments: &'a [iovec], len: usize) -> Self {
        Self {
            segments,
            offset: 0,
            len,
        }
    }

    /// Takes up to `most` contiguous bytes off the front.
    #[inline]
    fn next(&mut self, most: usize) -> Option<iovec> {
        let (first, rest) = self.segments.split_first()?;
        let room = first.iov_len - self.offset;
        let piece = iovec {
            iov_base: first.iov_base.wrapping_byte_add(self.offset),
            iov_len: room.min(self.len).min(most),
        };
        self.len -= piece.iov_len;
        self.offset += piece.iov_len;
        if piece.iov_len == room {
            (self.segments, self.offset) = (rest, 0);
        }
        (piece.iov_len != 0).then_some(piece)
    }

    /// Takes up to `count` bytes off the front, and shows `visit` each piece and its position.
    #[inline]
    fn consume(&mut self, count: usize, mut visit: impl FnMut(iovec, usize)) -> usize {
        // Apart, so that a header of a known size is copied without a call.
        if let Some(first) = self.segments.first()
            && count <= self.len.min(first.iov_len - self.offset)
        {
            if let Some(mut piece) = self.next(count) {
                piece.iov_len = count;
                visit(piece, 0);
            }
            return count;
        }
        let mut done = 0;
        while let Some(piece) = self.next(count - done) {
            visit(piece, done);
            done += piece.iov_len;
        }
        done
    }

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
    ($name:ident) => {
        impl<'a> $name<'a> {
            /// How many bytes are left.
            #[inline]
            pub fn len(&self) -> usize {
                self.span.len
            }

            /// Whether no byte is left.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.span.len == 0
            }

            /// The bytes after the next `count`, if there are any.
            #[inline]
            #[must_use]
            pub fn skip(mut self, count: usize) -> Self {
                self.span.consume(count, |_, _| ());
                self
            }

            /// At most the next `count` bytes.
            #[inline]
            #[must_use]
            pub fn limit(mut self, count: usize) -> Self {
                self.span.len = self.span.len.min(count);
                self
            }

            /// The bytes that are left, as pieces of guest memory. They stay mapped for as long
            /// as the chain lives, and the guest can change them at any time.
            #[inline]
            pub fn iovecs(&self) -> impl Iterator<Item = iovec> + use<'a> {
                let mut rest = self.span;
                std::iter::from_fn(move || rest.next(usize::MAX))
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

cursor!(Reader);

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

cursor!(Writer);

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
