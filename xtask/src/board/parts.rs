//! The files that a board boots from.

use std::path::PathBuf;

/// Everything that a board boots from.
pub struct Parts {
    pub firmware: PathBuf,
    pub kernel: PathBuf,
    pub initrd: Vec<u8>,
    /// The root's own, then the sample guest's.
    pub disks: [PathBuf; 2],
    /// Holds those of the files above that were made for this one boot.
    pub _scratch: Option<tempfile::TempDir>,
}
