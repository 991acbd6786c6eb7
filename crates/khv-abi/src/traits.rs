//! How one guest's machine differs from the default. They need `FEATURE_TRAITS`.
//!
//! A tool gives them at the guest's creation, for its daemons, and again at each start. None of
//! them changes what the guest can reach.

/// The machine behaves like QEMU's `virt`: a warm reboot is a reboot, there are no harts beyond the
/// guest's maximum, and the console and the clock have [`virt`](crate::virt)'s interrupt numbers.
/// A VM guest has its addresses too.
pub const TRAIT_VIRT: u32 = 1;
/// The slots are virtio-mmio version 1.
pub const TRAIT_LEGACY_VIRTIO: u32 = 2;
/// The firmware's 16550 is at `WINDOW_CONSOLE`, and is one device with the SBI's console: both
/// write to the log, and both read what the daemon of a `SLOT_SERIAL` slot sends.
pub const TRAIT_CONSOLE: u32 = 4;
/// The first start of each hart beyond the guest's minimum fails. A kernel that starts every hart
/// that it is shown then boots on the minimum, and can take the others later.
pub const TRAIT_BOOT_ON_MINIMUM: u32 = 8;
/// With `FEATURE_DEBUGGING`: every hart is held at its first instruction, unless the guest is sealed.
pub const TRAIT_PAUSED: u32 = 16;
/// With `FEATURE_PCI`: the window has a PCI bus, whose device N is slot N.
pub const TRAIT_PCI: u32 = 32;
/// With `FEATURE_PCI`: daemons serve virtio-pci in place of virtio-mmio.
pub const TRAIT_VIRTIO_PCI: u32 = 64;
/// For the start of a guest that has interrupt files: the window has an APLIC in place of the PLIC.
pub const TRAIT_IMSIC: u32 = 128;
/// Every trait.
pub const TRAITS_ALL: u32 = 255;
