//! The addresses of QEMU's `virt` machine, as places in the guest's device window.

use khv_abi::MAX_SLOTS;
use khv_abi::pages::{MIRROR_CONTEXTS, MIRROR_ENABLES};
use khv_abi::virt::*;
use khv_abi::window::{WINDOW_CLOCK, WINDOW_CONSOLE, WINDOW_PLIC, WINDOW_SLOTS};

const PAGE: u64 = 0x1000;

/// What answers at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The register at this offset in the device window.
    Window(u64),
    /// The test finisher.
    Finisher,
    /// A register that always reads as this, and ignores writes.
    Constant(u32),
}

/// What `virt` has at an address that is not memory, if a guest has it too.
pub fn target(address: u64) -> Option<Target> {
    let within = |base: u64, size: u64| address.checked_sub(base).filter(|&it| it < size);
    let window = |base, size, start: u32| {
        within(base, size).map(|offset| Target::Window(u64::from(start) + offset))
    };
    window(VIRT_CONSOLE, PAGE, WINDOW_CONSOLE)
        .or_else(|| window(VIRT_SLOTS, MAX_SLOTS as u64 * PAGE, WINDOW_SLOTS))
        .or_else(|| within(VIRT_PLIC, VIRT_PLIC_SIZE).map(plic))
        .or_else(|| window(VIRT_CLOCK, PAGE, WINDOW_CLOCK))
        .or_else(|| within(VIRT_FINISHER, 4).map(|_| Target::Finisher))
        .or_else(|| within(VIRT_PCI, VIRT_PCI_SIZE).map(|_| Target::Constant(u32::MAX)))
}

/// Each hart has two contexts there, and the first is M-mode's.
fn plic(offset: u64) -> Target {
    let (start, stride) = match offset {
        MIRROR_CONTEXTS.. => (MIRROR_CONTEXTS, PAGE),
        MIRROR_ENABLES.. => (MIRROR_ENABLES, 0x80),
        _ => return Target::Window(u64::from(WINDOW_PLIC) + offset),
    };
    let (context, register) = ((offset - start) / stride, offset % stride);
    if context % 2 == 0 || context / 2 >= khv_abi::MAX_GUEST_HARTS.into() {
        return Target::Constant(0);
    }
    Target::Window(u64::from(WINDOW_PLIC) + start + context / 2 * stride + register)
}
