//! The size that a guest has been told, which the disk must not fall below.

use khv_transport::Notes;

use crate::SECTOR_SIZE;

pub(crate) const SIZE_NOTE: &str = "size";

/// What the guest knows of the disk's size.
#[derive(Debug, Default)]
pub(crate) struct Promise {
    /// The size that an earlier daemon showed it, or 0.
    pub size: u64,
    /// The bytes that the image held when it was last measured.
    pub len: u64,
    pub notes: Option<Notes>,
}

impl Promise {
    /// How far requests may reach in the image. A last sector is padded with zeros, unless its rest
    /// was cut off.
    pub fn reach(&self) -> u64 {
        match self.len.next_multiple_of(SECTOR_SIZE) {
            padded if padded >= self.size => padded,
            _ => self.len - self.len % SECTOR_SIZE,
        }
    }

    /// Notes that the image has `size` bytes, before the guest can hear of that.
    pub fn keep(&self, size: u64) {
        if let Some(notes) = &self.notes {
            notes.set(SIZE_NOTE, &size.max(self.size).to_string());
        }
    }
}
