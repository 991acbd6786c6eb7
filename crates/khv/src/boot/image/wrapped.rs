//! What one of U-Boot's files holds.

use khv_abi::MEMORY_GRAIN;
use khv_client::{Error, Result};

use super::kernel::Kernel;
use super::source::Source;

/// The contents of a uImage or FIT file.
pub struct Wrapped {
    /// It may be compressed.
    pub kernel: Source,
    pub placement: Placement,
    pub initrd: Option<Source>,
}

/// Where U-Boot would put a kernel, and enter it.
#[derive(Clone, Copy)]
pub struct Placement {
    pub load: u64,
    pub entry: u64,
    /// It runs anywhere, and only the distance between the two addresses counts.
    pub movable: bool,
}

impl Placement {
    /// Lays out a kernel of `len` bytes that has no header of its own.
    pub fn of_raw(self, len: u64) -> Result<Kernel> {
        let Some(entry) = self.entry.checked_sub(self.load).filter(|&it| it < len) else {
            return Err(Error::invalid(format!(
                "its entry point {:#x} is outside what it loads at {:#x}",
                self.entry, self.load
            ))
            .remedy("give mkimage the addresses that it is linked for"));
        };
        let offset = if self.movable {
            0
        } else {
            self.load % MEMORY_GRAIN
        };
        let mut kernel = Kernel::contiguous(false, offset, len, len);
        kernel.base = (!self.movable).then_some(self.load - offset);
        kernel.entry += entry;
        Ok(kernel)
    }
}
