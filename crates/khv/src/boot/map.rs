//! Where a guest has its devices.

use std::ops::Range;

use khv_abi::MAX_SLOTS;
use khv_abi::pages::{MIRROR_CONTEXTS, MIRROR_STRIDE};
use khv_abi::traits::{TRAIT_CONSOLE, TRAIT_VIRT};
use khv_abi::virt::{self, *};
use khv_abi::window::*;

/// Size of a slot's registers, the clock's, the console's and the finisher's.
pub(super) const PAGE: u64 = WINDOW_SLOT_SIZE as u64;
/// What a 16550 divides to get 16 times its baud rate.
pub(super) const UART_CLOCK: u32 = 16 * 115_200;

/// A device's address, and its source in the PLIC.
pub type Place = (u64, u32);

/// The addresses of the devices that KHV gives a guest.
#[derive(Clone, Debug)]
pub struct Map {
    pub(super) plic: Range<u64>,
    /// The guest has `virt`'s addresses.
    pub(super) is_virt: bool,
    /// The PLIC has an M-mode context before each hart's own.
    pub(super) has_m_contexts: bool,
    pub(super) spare_harts: u64,
    pub(super) console: Option<Place>,
    /// The goldfish clock.
    pub clock: Option<Place>,
    window: u64,
    slots: u64,
    source: fn(u32) -> u32,
}

impl Map {
    /// The map of a guest with these traits, whose device window is at `window`.
    pub fn new(window: u64, traits: u32, is_vm: bool) -> Self {
        let is_virt = is_vm && traits & TRAIT_VIRT != 0;
        let address = |virts: u64, offset: u32| {
            if is_virt {
                virts
            } else {
                window + u64::from(offset)
            }
        };
        let source: fn(u32) -> u32 = if traits & TRAIT_VIRT != 0 {
            virt::source
        } else {
            |it| it
        };
        let plic = address(VIRT_PLIC, WINDOW_PLIC);
        let console = (
            address(VIRT_CONSOLE, WINDOW_CONSOLE),
            source(SOURCE_CONSOLE),
        );
        Self {
            plic: plic..plic
                + if is_virt {
                    VIRT_PLIC_SIZE
                } else {
                    WINDOW_PLIC_SIZE.into()
                },
            is_virt,
            has_m_contexts: traits & TRAIT_VIRT != 0,
            spare_harts: window + u64::from(WINDOW_SPARE_HARTS),
            console: (traits & TRAIT_CONSOLE != 0).then_some(console),
            clock: Some((address(VIRT_CLOCK, WINDOW_CLOCK), source(SOURCE_CLOCK))),
            window,
            slots: address(VIRT_SLOTS, WINDOW_SLOTS),
            source,
        }
    }

    /// Has the guest use the PLIC's mirror at this address.
    pub fn use_mirror(&mut self, mirror: u64) {
        self.plic = mirror..mirror + MIRROR_CONTEXTS + MIRROR_STRIDE;
    }

    pub(super) fn slot(&self, slot: u32) -> Place {
        (
            self.slots + u64::from(slot) * PAGE,
            (self.source)(SOURCE_SLOTS + slot),
        )
    }

    /// The address of something at this offset in the device window.
    pub(super) fn in_window(&self, offset: u32) -> u64 {
        self.window + u64::from(offset)
    }

    /// The watchdog's registers.
    pub(super) fn watchdog(&self) -> u64 {
        self.window + u64::from(WINDOW_WATCHDOG)
    }

    /// The registers of one of the guest's channels.
    pub(super) fn channel(&self, index: u32) -> Place {
        (
            self.window + u64::from(WINDOW_CHANNELS) + u64::from(index) * PAGE,
            SOURCE_CHANNELS + index,
        )
    }

    /// Whether one of these devices is at any of these addresses.
    pub(crate) fn overlaps(&self, other: &Range<u64>) -> bool {
        let pages = [self.console, self.clock]
            .into_iter()
            .flatten()
            .map(|(base, _)| base);
        let pages = pages
            .chain(self.is_virt.then_some(VIRT_FINISHER))
            .map(|base| base..base + PAGE);
        let slots = self.slots..self.slots + MAX_SLOTS as u64 * PAGE;
        (pages.chain([self.plic.clone(), slots]))
            .any(|it| it.start < other.end && other.start < it.end)
    }
}
