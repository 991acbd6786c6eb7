//! A request's data: a byte stream scattered over memory that the guest may change at any time.

use std::marker::PhantomData;
use std::{io, ptr};

use khv_transport::Span;
use nix::libc::iovec;

/// A range of the byte stream that a list of I/O vectors describes.
///
/// No Rust reference to the bytes is ever made, since the guest shares them.
#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    span: Span<'a>,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Buffers<'a> {
    /// # Safety
    ///
    /// Every vector must be valid for reads and writes during `'a`. None may be empty.
    pub unsafe fn new(vectors: &'a [iovec]) -> Self {
        let span = Span::new(vectors, vectors.iter().map(|vector| vector.iov_len).sum());
        Self {
            span,
            memory: PhantomData,
        }
    }

    pub fn len(&self) -> usize {
        self.span.len()
    }

    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }

    /// The first `len` bytes.
    pub fn take(self, len: usize) -> Self {
        Self {
            span: self.span.limit(len),
            ..self
        }
    }

    /// All but the first `len` bytes.
    pub fn skip(self, len: usize) -> Self {
        Self {
            span: self.span.skip(len),
            ..self
        }
    }

    /// The contiguous pieces, none of them empty.
    pub fn pieces(self) -> impl Iterator<Item = iovec> + 'a {
        self.span.pieces()
    }

    /// Fills the stream from `source`.
    ///
    /// # Safety
    ///
    /// `source` must be valid for reading `self.len()` bytes.
    pub unsafe fn copy_from_raw(self, mut source: *const u8) {
        for piece in self.pieces() {
            // SAFETY: the piece is valid by `new`'s contract, and the source by ours.
            unsafe { copy(source, piece.iov_base.cast(), piece.iov_len) };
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
            unsafe { copy(piece.iov_base.cast(), target, piece.iov_len) };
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

    /// Whether every byte was zero when it was looked at.
    pub fn is_zero(self) -> bool {
        const ZEROS: [u8; 512] = [0; _];
        (0..self.len()).step_by(ZEROS.len()).all(|done| {
            let mut sector = ZEROS;
            self.skip(done).copy_to(&mut sector);
            sector == ZEROS
        })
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
        while done < self.len() {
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
            span: Span::single(head),
            memory: PhantomData,
        }
    }
}

/// As [`ptr::copy`], for ranges that do not overlap.
#[inline]
unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        // On RISC-V the C library takes 1,900 instructions for a page, and the blocks take 1,100.
        if !(cfg!(target_arch = "riscv64") && copy_blocks(source.cast(), target.cast(), len)) {
            ptr::copy(source, target, len);
        }
    }
}

/// Copies `len` bytes if they are aligned and fill whole blocks, and says whether it did.
#[inline]
unsafe fn copy_blocks(mut source: *const u64, mut target: *mut u64, len: usize) -> bool {
    const WORDS: usize = 16;
    if !(source.is_aligned() && target.is_aligned() && len.is_multiple_of(8 * WORDS)) {
        return false;
    }
    // SAFETY: the caller vouches for both ranges, and every word is inside them.
    unsafe {
        let end = source.byte_add(len);
        while source != end {
            // Volatile, or the compiler would make a call of the C library out of this.
            let block: [u64; WORDS] = std::array::from_fn(|at| source.add(at).read_volatile());
            for (at, word) in block.into_iter().enumerate() {
                target.add(at).write_volatile(word);
            }
            (source, target) = (source.add(WORDS), target.add(WORDS));
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_aligned_blocks_are_copied_and_all_else_is_left_alone() {
        let source: [u64; 80] = std::array::from_fn(|at| at as u64 + 1);
        let cases = [
            (0, 0, 512, 64),
            (0, 0, 0, 0),
            (0, 0, 520, 0),
            (4, 0, 512, 0),
            (0, 1, 512, 0),
        ];
        for (from, to, len, words) in cases {
            let mut target = [0u64; 80];
            // SAFETY: both arrays have 640 bytes.
            let done = unsafe {
                let target = target.as_mut_ptr().byte_add(to);
                copy_blocks(source.as_ptr().byte_add(from), target, len)
            };
            assert_eq!(done, 8 * words == len);
            assert_eq!(target[..words], source[..words]);
            assert!(target[words..].iter().all(|word| *word == 0));
        }
    }
}
