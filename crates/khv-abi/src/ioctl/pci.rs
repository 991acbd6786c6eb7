//! The requests for interrupt files, and for the PCI functions that a guest owns.

use super::{DEVICE_NAME_SIZE, DEVICE_RANGES};
use crate::refusal::Refusal;

/// `/dev/khv`: gives a guest that is not committed yet, and owns no device yet, the interrupt files
/// of its harts. It needs `FEATURE_IMSIC`. The guest's page then has their addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AddFiles {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// Must be 0.
    pub flags: u32,
}

/// `Function::action`: read `width` bytes of the configuration space.
pub const FUNCTION_READ: u32 = 1;
/// `Function::action`: write them, which only Command and the capabilities of MSI and MSI-X allow.
pub const FUNCTION_WRITE: u32 = 2;
/// `Function::action`: turn its bus mastering off, and reset it.
pub const FUNCTION_RESET: u32 = 3;

/// `/dev/khvN`: acts on a PCI function that the guest owns. It needs `FEATURE_PCI`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Function {
    /// Out.
    pub refusal: Refusal,
    /// The function's name in `/sys/bus/pci/devices`.
    pub name: [u8; DEVICE_NAME_SIZE],
    /// A `FUNCTION_` action.
    pub action: u32,
    /// Below 256, and a multiple of `width`.
    pub offset: u32,
    /// 1, 2 or 4.
    pub width: u32,
    /// What to write. Out: what was read.
    pub value: u32,
    /// Out: the size of each memory BAR, or 0.
    pub sizes: [u64; DEVICE_RANGES],
}
