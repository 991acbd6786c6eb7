//! A byte stream that is scattered over memory.

use nix::libc::iovec;

/// The most buffers in one chain. It is Linux's limit for `readv`, and QEMU's for a chain.
pub const MAX_SEGMENTS: usize = 1024;

/// Part of the byte stream that a list of I/O vectors describes. It only does the arithmetic, and
/// never touches the bytes.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    /// What is left of the vector in which the span starts.
    head: iovec,
    rest: &'a [iovec],
    len: usize,
}

impl<'a> Span<'a> {
    /// The first `len` bytes of `vectors`, none of which may be empty.
    #[inline]
    pub fn new(vectors: &'a [iovec], len: usize) -> Self {
        let (iov_base, iov_len) = (std::ptr::null_mut(), 0);
        match vectors.split_first() {
            Some((&head, rest)) => Self { head, rest, len },
            None => Self::single(iovec { iov_base, iov_len }),
        }
    }

    /// The bytes of one vector.
    #[inline]
    pub fn single(head: iovec) -> Self {
        Self {
            head,
            rest: &[],
            len: head.iov_len,
        }
    }

    /// How many bytes it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// At most the first `count` bytes.
    #[inline]
    #[must_use]
    pub fn limit(mut self, count: usize) -> Self {
        self.len = self.len.min(count);
        self
    }

    /// All but the first `count` bytes.
    #[inline]
    #[must_use]
    pub fn skip(mut self, count: usize) -> Self {
        self.consume(count, |_, _| ());
        self
    }

    /// The contiguous pieces, none of them empty.
    #[inline]
    pub fn pieces(mut self) -> impl Iterator<Item = iovec> + use<'a> {
        std::iter::from_fn(move || self.next(usize::MAX))
    }

    /// All its bytes, if it has any and they are contiguous.
    #[inline]
    pub(super) fn whole(&self) -> Option<iovec> {
        (1..=self.head.iov_len)
            .contains(&self.len)
            .then_some(iovec {
                iov_base: self.head.iov_base,
                iov_len: self.len,
            })
    }

    /// Gives `hint` the first two cache lines.
    #[inline]
    pub(super) fn prefetch(&self, hint: impl Fn(*const u8)) {
        hint(self.head.iov_base.cast());
        hint(self.head.iov_base.wrapping_byte_add(64).cast());
    }

    /// Takes up to `most` contiguous bytes off the front.
    #[inline]
    pub(super) fn next(&mut self, most: usize) -> Option<iovec> {
        let piece = iovec {
            iov_base: self.head.iov_base,
            iov_len: self.head.iov_len.min(self.len).min(most),
        };
        self.len -= piece.iov_len;
        self.head.iov_base = self.head.iov_base.wrapping_byte_add(piece.iov_len);
        self.head.iov_len -= piece.iov_len;
        if self.head.iov_len == 0
            && let Some((&head, rest)) = self.rest.split_first()
        {
            (self.head, self.rest) = (head, rest);
        }
        (piece.iov_len != 0).then_some(piece)
    }

    /// Takes up to `count` bytes off the front, and shows `visit` each piece and its position.
    #[inline]
    pub(super) fn consume(&mut self, count: usize, mut visit: impl FnMut(iovec, usize)) -> usize {
        // Apart, so that a header of a known size is copied without a call.
        if count <= self.len.min(self.head.iov_len) {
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
}
