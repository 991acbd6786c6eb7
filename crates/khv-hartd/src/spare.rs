//! The firmware's count of the harts that this guest could start.
//!
//! Linux logs every CPU that fails to come online, so it pays to look here first.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::OFlags;
use rustix::mm::{MapFlags, ProtFlags, mmap};

pub struct SpareHarts(*const u32);

impl SpareHarts {
    /// None if the tree lists no such register, or /dev/mem does not reach it.
    pub fn map(tree: &str) -> Option<Self> {
        let mut nodes = fs::read_dir(format!("{tree}/soc"))
            .ok()?
            .flatten()
            .map(|node| node.path());
        let node = nodes.find(|node| {
            fs::read(node.join("compatible")).is_ok_and(|name| name == b"khv,spare-harts\0")
        })?;
        let address = u64::from_be_bytes(*fs::read(node.join("reg")).ok()?.first_chunk()?);
        let memory = File::options()
            .read(true)
            .custom_flags(OFlags::SYNC.bits() as i32)
            .open("/dev/mem")
            .ok()?;
        // SAFETY: a new mapping overlaps nothing. The call fails unless the address starts a page.
        let page = unsafe {
            mmap(
                std::ptr::null_mut(),
                4,
                ProtFlags::READ,
                MapFlags::SHARED,
                memory,
                address,
            )
        };
        Some(Self(page.ok()?.cast()))
    }

    pub fn read(&self) -> u32 {
        // SAFETY: the register is aligned, and is never unmapped.
        unsafe { self.0.read_volatile() }
    }
}
