//! The bytes of an image: a file, read straight into guest memory, or what was unpacked from one.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Tells one version of a file from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(u64, u64, u64, i64, i64);

impl Stamp {
    /// The change time is used because, unlike the modification time, no copy preserves it.
    pub fn of(file: &Metadata) -> Self {
        Self(
            file.dev(),
            file.ino(),
            file.len(),
            file.ctime(),
            file.ctime_nsec(),
        )
    }
}

pub struct Source {
    file: File,
    metadata: Metadata,
    unpacked: Option<Vec<u8>>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        // Without O_NONBLOCK, opening a FIFO would wait for a writer.
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .map_err(|error| Error::from(error).remedy("check its path, and who may read it"))?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(Error::new("it is not a regular file")
                .remedy("name a file, which can be read again for every start"));
        }
        if metadata.len() == 0 {
            return Err(Error::new("it is empty").remedy("build or copy it again"));
        }
        Ok(Self {
            file,
            metadata,
            unpacked: None,
        })
    }

    pub fn unpacked(self, bytes: Vec<u8>) -> Self {
        Self {
            unpacked: Some(bytes),
            ..self
        }
    }

    pub fn stamp(&self) -> Stamp {
        Stamp::of(&self.metadata)
    }

    pub fn len(&self) -> u64 {
        self.unpacked
            .as_ref()
            .map_or(self.metadata.len(), |bytes| bytes.len() as u64)
    }

    pub fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        let Some(bytes) = &self.unpacked else {
            return self.file.read_exact_at(into, offset);
        };
        let rest = bytes
            .get(offset as usize..)
            .and_then(|rest| rest.get(..into.len()));
        into.copy_from_slice(rest.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    /// Whether these bytes are at `offset`.
    pub fn has(&self, offset: u64, magic: &[u8]) -> bool {
        let mut found = vec![0; magic.len()];
        self.read_at(&mut found, offset).is_ok() && found == magic
    }

    /// The little-endian number of `width` bytes at `offset`.
    pub fn number(&self, offset: u64, width: usize) -> Result<u64> {
        self.require(offset.saturating_add(width as u64))?;
        let mut bytes = [0; 8];
        self.read_at(&mut bytes[..width], offset)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Fails unless the image has the `len` bytes that its headers speak of.
    pub fn require(&self, len: u64) -> Result<()> {
        if len <= self.len() {
            return Ok(());
        }
        Err(Error::new(format!(
            "it is cut short: it has {} bytes, and its headers describe at least {len}",
            self.len()
        ))
        .remedy("build or copy it again"))
    }
}
