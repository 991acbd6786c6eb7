//! One file of a chain, which notices when it is cut off while it is served.
//!
//! A short read must not become zeros. Nor may the file be written once it has been cut off: a write
//! past its end would turn the missing part into a hole, which reads as zeros with no error.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Error;
use crate::buffers::Buffers;
use crate::image::ImageFile;

/// The image's mutex orders all uses. The numbers are atomic because imago shares its storage.
#[derive(Debug)]
pub(super) struct Source {
    pub file: Arc<ImageFile>,
    /// How long the file should be, at least.
    len: AtomicU64,
    /// The least that it has been cut to, or `u64::MAX`.
    cut: AtomicU64,
}

impl Source {
    pub fn new(file: Arc<ImageFile>) -> Result<Arc<Self>, Error> {
        let (len, cut) = Default::default();
        let source = Self { file, len, cut };
        (source.measure()).map_err(Error::io("measure", source.file.path()))?;
        Ok(Arc::new(source))
    }

    /// Takes the file's present length for the right one.
    pub fn measure(&self) -> io::Result<()> {
        self.len.store(self.file.len()?, Relaxed);
        self.cut.store(u64::MAX, Relaxed);
        Ok(())
    }

    pub fn len(&self) -> u64 {
        self.len.load(Relaxed)
    }

    /// Fails if the file is, or has been, shorter than it should be.
    pub fn check_intact(&self) -> io::Result<()> {
        let len = self.file.len()?;
        if len < self.len.fetch_max(len, Relaxed) {
            self.cut.fetch_min(len, Relaxed);
        }
        match self.cut.load(Relaxed) {
            u64::MAX => Ok(()),
            _ => Err(self.truncated()),
        }
    }

    /// A file may end inside its last cluster, whose size is `unit`. The rest of that is zeros.
    pub fn read(&self, data: Buffers, offset: u64, unit: u64) -> io::Result<()> {
        let end = offset.saturating_add(data.len() as u64);
        let missing = data.skip(self.file.read_some(data, offset)?);
        if !missing.is_empty() {
            self.check_intact()?;
            if end > self.len().next_multiple_of(unit) {
                return Err(self.truncated());
            }
            missing.fill_zeroes();
        }
        match end > self.cut.load(Relaxed) {
            true => Err(self.truncated()),
            false => Ok(()),
        }
    }

    /// [`Self::check_intact`] must come first.
    pub fn write(&self, data: Buffers, offset: u64) -> io::Result<()> {
        self.file.write(data, offset)?;
        self.len.fetch_max(offset + data.len() as u64, Relaxed);
        Ok(())
    }

    /// Makes the file end with a whole cluster, so that whoever opens it can tell if it is cut off.
    pub fn pad(&self, cluster_size: u64) -> io::Result<()> {
        let len = self.len().next_multiple_of(cluster_size);
        if len > self.len() && !self.file.is_block_device() {
            self.file.set_len(len)?;
            self.len.store(len, Relaxed);
        }
        Ok(())
    }

    fn truncated(&self) -> io::Error {
        let message = format!("{:?} has been truncated", self.file.path());
        io::Error::new(io::ErrorKind::UnexpectedEof, message)
    }
}
