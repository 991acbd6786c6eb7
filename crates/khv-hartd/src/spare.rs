//! The firmware's count of the harts that this guest could start.
//!
//! Linux logs every CPU that fails to come online, so it pays to look here first.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use memmap2::{MmapOptions, MmapRaw};

pub struct SpareHarts(MmapRaw);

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
            .custom_flags(nix::libc::O_SYNC)
            .open("/dev/mem")
            .ok()?;
        let page = MmapOptions::new()
            .offset(address)
            .len(4)
            .map_raw_read_only(&memory);
        page.ok().filter(|_| address.is_multiple_of(4)).map(Self)
    }

    pub fn read(&self) -> u32 {
        // SAFETY: the register is aligned, and is mapped.
        unsafe { self.0.as_ptr().cast::<u32>().read_volatile() }
    }
}
