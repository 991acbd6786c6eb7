//! Direct I/O that the kernel would refuse for its alignment, done through a buffer of our own.

use std::cell::RefCell;
use std::io;

use super::ImageFile;
use super::io::write_all;
use crate::buffers::Buffers;

/// The size of the buffer. Linux has no block size above 64 KiB.
const SIZE: usize = 128 << 10;
const ALIGNMENT: usize = 64 << 10;

/// Lends the thread's buffer, which is allocated when it is first needed.
fn with_buffer<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; SIZE + ALIGNMENT]));
    BUFFER.with_borrow_mut(|buffer| {
        let start = buffer.as_ptr().align_offset(ALIGNMENT);
        work(&mut buffer[start..][..SIZE])
    })
}

/// As much of a transfer as the buffer takes, within the whole blocks that contain it.
struct Window {
    /// Where the blocks start in the file.
    start: u64,
    /// The length of the blocks.
    padded: usize,
    /// Where the transfer starts in the blocks.
    lead: usize,
    len: usize,
}

impl ImageFile {
    fn window(&self, offset: u64, len: u64) -> Window {
        let lead = offset as usize & (self.io.block_alignment - 1);
        let len = len.min((SIZE - lead) as u64) as usize;
        let padded = (lead + len).next_multiple_of(self.io.block_alignment);
        Window {
            start: offset - lead as u64,
            padded,
            lead,
            len,
        }
    }

    pub(super) fn read_bounced(&self, data: Buffers, offset: u64) -> io::Result<usize> {
        with_buffer(|buffer| {
            let mut done = 0;
            while done < data.len() {
                let window = self.window(offset + done as u64, (data.len() - done) as u64);
                let read =
                    self.read_aligned((&mut buffer[..window.padded]).into(), window.start)?;
                let len = read.saturating_sub(window.lead).min(window.len);
                data.skip(done).copy_from(&buffer[window.lead..][..len]);
                done += len;
                if len < window.len {
                    break;
                }
            }
            Ok(done)
        })
    }

    pub(super) fn write_bounced(&self, data: Buffers, offset: u64) -> io::Result<()> {
        self.write_with(offset, data.len() as u64, |bytes, done| {
            data.skip(done as usize).copy_to(bytes);
        })
    }

    pub(super) fn write_zeroes(&self, offset: u64, len: u64) -> io::Result<()> {
        self.write_with(offset, len, |bytes, _| bytes.fill(0))
    }

    /// Writes what `fill` supplies. It is told how many bytes came before.
    fn write_with(&self, offset: u64, len: u64, fill: impl Fn(&mut [u8], u64)) -> io::Result<()> {
        with_buffer(|buffer| {
            let mut done = 0;
            while done < len {
                let window = self.window(offset + done, len - done);
                let blocks = &mut buffer[..window.padded];
                let changed = window.lead..window.lead + window.len;
                let is_last = window.len < window.padded
                    && self.read_aligned((&mut *blocks).into(), window.start)? < window.padded;
                fill(&mut blocks[changed.clone()], done);
                if is_last {
                    // Padding must not make the disk grow.
                    write_all(self.cached(), (&mut blocks[changed]).into(), offset + done)?;
                } else {
                    write_all(self.file(), blocks.into(), window.start)?;
                }
                done += window.len as u64;
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_padding_of_the_last_block_never_shows_in_the_length() {
        let (_file, mut image) = ImageFile::for_test(&[0; 512]);
        image.io.block_alignment = 4096;
        std::thread::scope(|scope| {
            let write = |_| image.write((&mut [7; 512][..]).into(), 0).unwrap();
            let writer = scope.spawn(move || (0..2000).for_each(write));
            while !writer.is_finished() {
                assert_eq!(image.len().unwrap(), 512);
            }
        });
    }
}
