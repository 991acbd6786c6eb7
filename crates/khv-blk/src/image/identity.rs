//! What tells one image from another, and the attributes that it carries for later daemons.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use khv_client::sys::{self, XattrFlags};
use nix::libc;
use nix::sys::statvfs::fstatvfs;

use super::ImageFile;

/// `_IOR(0x12, 128, u64)`, since Linux 5.15.
const BLKGETDISKSEQ: u32 = 0x8008_1280;

/// Two images are the same if both parts are.
pub(crate) struct Identity {
    pub lasting: String,
    /// What may change when the host boots again.
    pub of_this_boot: String,
}

impl ImageFile {
    pub fn identity(&self) -> io::Result<Identity> {
        let file = self.file().metadata()?;
        if self.is_block_device() {
            return Ok(Identity {
                lasting: String::new(),
                of_this_boot: format!("{}:{}", file.rdev(), disk_sequence(self.file())),
            });
        }
        // A new file often gets the number of the one that was just deleted.
        let born = (file.created().ok()).and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Ok(Identity {
            lasting: format!("{}:{}", file.ino(), born.unwrap_or_default().as_nanos()),
            // Unlike the device's number, this stays when btrfs or NFS is mounted again.
            of_this_boot: fstatvfs(self.file())?.filesystem_id().to_string(),
        })
    }

    /// Whether the image has the extended attribute `name`. Fails if it cannot have any.
    pub fn has_attribute(&self, name: &str) -> io::Result<bool> {
        match sys::fgetxattr(self.file(), name, &mut [0u8; 0]) {
            Ok(_) => Ok(true),
            Err(error) if error.raw_os_error() == nix::libc::ENODATA && !self.is_block_device() => {
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Gives the image the attribute `name`, or removes it.
    pub fn set_attribute(&self, name: &str, present: bool) -> io::Result<()> {
        if self.has_attribute(name).ok() == Some(present) {
            return Ok(());
        }
        Ok(match present {
            true => sys::fsetxattr(self.file(), name, b"1", XattrFlags::empty()),
            false => sys::fremovexattr(self.file(), name),
        }?)
    }
}

/// Counts up whenever a device number comes to stand for other storage. 0 on older kernels.
fn disk_sequence(device: &File) -> u64 {
    let mut sequence = 0u64;
    // SAFETY: the request writes one `u64`, or fails.
    unsafe { libc::ioctl(device.as_raw_fd(), BLKGETDISKSEQ as _, &raw mut sequence) };
    sequence
}
