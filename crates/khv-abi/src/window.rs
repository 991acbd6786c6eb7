//! The device window: addresses at which a guest's loads and stores fault into the firmware.
//!
//! It starts at `Info::window_base`. Accesses are 1, 2 or 4 bytes wide, and aligned.

/// Size of the window.
pub const WINDOW_SIZE: u32 = 0x50_0000;

/// Offset of the guest's PLIC. Context N is the supervisor context of the guest's hart N.
/// With `TRAIT_VIRT`, loads and stores name context 2N + 1 for hart N. Calls always name N.
pub const WINDOW_PLIC: u32 = 0;
/// Size of the PLIC's registers.
pub const WINDOW_PLIC_SIZE: u32 = 0x30_0000;
/// With `TRAIT_IMSIC`, an APLIC of this size is at [`WINDOW_PLIC`]. It has the same sources.
pub const WINDOW_APLIC_SIZE: u32 = 0x4000;
/// Offset of slot 0's registers.
pub const WINDOW_SLOTS: u32 = 0x30_0000;
/// Size of a slot's registers, and the distance from one slot to the next.
pub const WINDOW_SLOT_SIZE: u32 = 0x1000;
/// Offset of a read-only 32-bit register: how many more harts the guest could start just now.
pub const WINDOW_SPARE_HARTS: u32 = 0x31_0000;
/// With `FEATURE_PCI`: offset of a read-only 32-bit register, which changes when a slot gets a
/// device or loses one.
pub const WINDOW_SLOT_CHANGES: u32 = 0x31_0004;
/// With `FEATURE_TRAITS`: offset of a goldfish real-time clock.
pub const WINDOW_CLOCK: u32 = 0x31_1000;
/// With `TRAIT_CONSOLE`: offset of a 16550.
pub const WINDOW_CONSOLE: u32 = 0x31_2000;
/// If the guest has a watchdog: offset of its registers, which are those of Allwinner's A10.
pub const WINDOW_WATCHDOG: u32 = 0x31_3000;
/// Offset of the registers of the guest's channel 0. The others follow, a slot's size apart.
pub const WINDOW_CHANNELS: u32 = 0x32_0000;
/// With `TRAIT_PCI`: offset of a page for each slot, among which the guest places its daemons' BARs.
pub const WINDOW_BARS: u32 = 0x34_0000;
/// With `TRAIT_PCI`: offset of the configuration space of bus 0, laid out as ECAM has it.
pub const WINDOW_PCI: u32 = 0x40_0000;
/// Size of that.
pub const WINDOW_PCI_SIZE: u32 = 0x10_0000;

/// The PLIC's highest source (`riscv,ndev`).
pub const SOURCE_LAST: u32 = 63;
/// The highest source under firmware without `FEATURE_WIDE_PLIC`.
pub const SOURCE_LAST_NARROW: u32 = 31;
/// Slot N interrupts on this source plus N.
pub const SOURCE_SLOTS: u32 = 1;
/// The power button: one edge each time the root asks the guest to stop.
pub const SOURCE_POWER_BUTTON: u32 = 17;
/// The sources from this one up to [`SOURCE_CONSOLE`] are for devices that the guest owns.
pub const SOURCE_DEVICES: u32 = 18;
/// The guest's channel N raises an edge on this source plus N, which no device can then have.
pub const SOURCE_CHANNELS: u32 = 54;
/// The 16550 at [`WINDOW_CONSOLE`].
pub const SOURCE_CONSOLE: u32 = 62;
/// The clock's alarm.
pub const SOURCE_CLOCK: u32 = 63;
