//! Where QEMU's `virt` machine has the devices that a guest with `TRAIT_VIRT` finds there too.

/// The test finisher, which ends the machine.
pub const VIRT_FINISHER: u64 = 0x10_0000;
/// Written to the finisher, with an exit status in the upper half: the machine has failed.
pub const VIRT_FAIL: u32 = 0x3333;
/// Written to the finisher: power off.
pub const VIRT_PASS: u32 = 0x5555;
/// Written to the finisher: reboot.
pub const VIRT_RESET: u32 = 0x7777;
/// The goldfish clock.
pub const VIRT_CLOCK: u64 = 0x10_1000;
/// The PLIC. Context 2N + 1 is the supervisor context of hart N.
pub const VIRT_PLIC: u64 = 0xc00_0000;
/// Size of the PLIC's registers.
pub const VIRT_PLIC_SIZE: u64 = 0x60_0000;
/// The 16550.
pub const VIRT_CONSOLE: u64 = 0x1000_0000;
/// Slot 0's registers. The other slots follow.
pub const VIRT_SLOTS: u64 = 0x1000_1000;
/// The configuration space of the PCI bus, which is empty.
pub const VIRT_PCI: u64 = 0x3000_0000;
/// Size of that.
pub const VIRT_PCI_SIZE: u64 = 0x1000_0000;

/// The 16550's source. The clock has the next, and slots 9 and 10 have their usual two in exchange.
pub const VIRT_SOURCE_CONSOLE: u32 = 10;

/// The number that a source of the default machine has with `TRAIT_VIRT`.
pub const fn source(usual: u32) -> u32 {
    use crate::window::SOURCE_CONSOLE;

    match usual & !1 {
        SOURCE_CONSOLE | VIRT_SOURCE_CONSOLE => usual ^ SOURCE_CONSOLE ^ VIRT_SOURCE_CONSOLE,
        _ => usual,
    }
}
