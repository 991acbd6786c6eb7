//! A request's data: a byte stream scattered over memory that the guest may change at any time.

use std::marker::PhantomData;
use std::{io, ptr};

use libc::iovec;

/// A range of the byte stream that a list of I/O vectors describes.
///
/// No Rust reference to the bytes is ever made, since the guest shares them.
#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    head: iovec,
    rest: &'a [iovec],
    len: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Buffers<'a> {
    /// # Safety
    ///
    /// Every vector must be valid for reads and writes during `'a`.
    pub unsafe fn new(vectors: &'a [iovec]) -> Self {
        Self {
            head: iovec {
                iov_base: ptr::null_mut(),
                iov_len: 0,
            },
            rest: vectors,
            len: vectors.iter().map(|vector| vector.iov_len).sum(),
            memory: PhantomData,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first `len` bytes.
    pub fn take(mut self, len: usize) -> Self {
        self.len = self.len.min(len);
        self
    }

    /// All but the first `len` bytes.
    pub fn skip(mut self, len: usize) -> Self {
        let mut left = len.min(self.len);
        self.len -= left;
        while left > self.head.iov_len {
            left -= self.head.iov_len;
            (self.head, self.rest) = (self.rest[0], &self.rest[1..]);
        }
        self.head.iov_base = self.head.iov_base.wrapping_byte_add(left);
        self.head.iov_len -= left;
        self
    }

    /// The contiguous pieces, none of them empty.
    pub fn pieces(self) -> impl Iterator<Item = iovec> + 'a {
        std::iter::once(self.head)
            .chain(self.rest.iter().copied())
            .filter(|piece| piece.iov_len > 0)
            .scan(self.len, |left, mut piece| {
                piece.iov_len = piece.iov_len.min(*left);
                *left -= piece.iov_len;
                (piece.iov_len > 0).then_some(piece)
            })
    }

    /// Fills the stream from `source`.
    ///
    /// # Safety
    ///
    /// `source` must be valid for reading `self.len()` bytes.
    pub unsafe fn copy_from_raw(self, mut source: *const u8) {
        for piece in self.pieces() {
            // SAFETY: the piece is valid by `new`'s contract, and the source by ours.
            unsafe { ptr::copy(source, piece.iov_base.cast(), piece.iov_len) };
            source = source.wrapping_add(piece.iov_len);
        }
    }

    /// Copies the stream to `target`.
    ///
    /// # Safety
    ///
    /// `target` must be valid for writing `self.len()` bytes.
    pub unsafe fn copy_to_raw(self, mut target: *mut u8) {
        for piece in self.pieces() {
            // SAFETY: the piece is valid by `new`'s contract, and the target by ours.
            unsafe { ptr::copy(piece.iov_base.cast(), target, piece.iov_len) };
            target = target.wrapping_add(piece.iov_len);
        }
    }

    /// Fills the start of the stream with as much of `source` as fits.
    pub fn copy_from(self, source: &[u8]) {
        // SAFETY: no more than the slice's length is read.
        unsafe { self.take(source.len()).copy_from_raw(source.as_ptr()) }
    }

    /// Copies as much of the stream as fits to the start of `target`.
    pub fn copy_to(self, target: &mut [u8]) {
        // SAFETY: no more than the slice's length is written.
        unsafe { self.take(target.len()).copy_to_raw(target.as_mut_ptr()) }
    }

    pub fn fill_zeroes(self) {
        for piece in self.pieces() {
            // SAFETY: the piece is valid by `new`'s contract.
            unsafe { ptr::write_bytes(piece.iov_base.cast::<u8>(), 0, piece.iov_len) };
        }
    }

    /// Passes the stream to a vectored system call, with the count of bytes done so far, until
    /// all is done or the call returns 0. Returns that count.
    pub fn transfer(self, mut call: impl FnMut(&[iovec], usize) -> isize) -> io::Result<usize> {
        let mut window = [const { std::mem::MaybeUninit::<iovec>::uninit() }; 256];
        let mut done = 0;
        while done < self.len {
            let pieces = window.iter_mut().zip(self.skip(done).pieces());
            let count = pieces.fold(0, |count, (slot, piece)| {
                slot.write(piece);
                count + 1
            });
            // SAFETY: the first `count` entries have just been written.
            let vectors = unsafe { window[..count].assume_init_ref() };
            match usize::try_from(call(vectors, done)) {
                Ok(0) => break,
                Ok(len) => done += len,
                Err(_) => match io::Error::last_os_error() {
                    error if error.kind() == io::ErrorKind::Interrupted => {}
                    error => return Err(error),
                },
            }
        }
        Ok(done)
    }
}

impl<'a> From<&'a mut [u8]> for Buffers<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        let head = iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: bytes.len(),
        };
        Self {
            head,
            rest: &[],
            len: head.iov_len,
            memory: PhantomData,
        }
    }
}
