//! A virtio device as a PCI function (virtio 1.2, section 4.1).
//!
//! Its common configuration is the virtio-mmio registers in another order, so each access is
//! passed on to those. The firmware answers the notify and the ISR status, and drives INTx.

mod config;
mod messages;

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use khv_abi::pages::{MESSAGE_CONFIG, SLOT_PCI_CONFIG, SLOT_PCI_STATUS};
use virtio_bindings::virtio_mmio::*;

use super::backend::Backend;
use super::control::Model;
use super::mmio::Mmio;
use super::pci_state::{Bus, NO_VECTOR, PciState};
use super::{Registers, Slot};
use crate::{Result, Signal};

// The common configuration, at the start of the BAR (section 4.1.4.3).
const DEVICE_FEATURES_SELECT: u16 = 0x00;
const DEVICE_FEATURES: u16 = 0x04;
const DRIVER_FEATURES_SELECT: u16 = 0x08;
const DRIVER_FEATURES: u16 = 0x0c;
const CONFIG_VECTOR: u16 = 0x10;
const QUEUE_COUNT: u16 = 0x12;
const STATUS: u16 = SLOT_PCI_STATUS as u16;
const CONFIG_GENERATION: u16 = 0x15;
const QUEUE_SELECT: u16 = 0x16;
const QUEUE_SIZE: u16 = 0x18;
const QUEUE_VECTOR: u16 = 0x1a;
const QUEUE_ENABLE: u16 = 0x1c;
/// Three addresses of 64 bits.
const QUEUE_RINGS: u16 = 0x20;
const COMMON_END: u16 = 0x38;

// The rest of the BAR. The firmware looks for the first two where virtio-mmio has them.
const NOTIFY: u16 = VIRTIO_MMIO_QUEUE_NOTIFY as u16;
const ISR: u16 = VIRTIO_MMIO_INTERRUPT_STATUS as u16;
const DEVICE: u16 = VIRTIO_MMIO_CONFIG as u16;
const TABLE: u16 = 0x800;
const PENDING: u16 = 0xc00;
const BAR_END: u16 = SLOT_PCI_CONFIG as u16;

pub(super) struct Pci<'a, B> {
    slot: &'a Slot,
    bus: &'a Bus,
    state: &'a PciState,
    virtio: Mmio<'a, B>,
}

impl<'a, B: Backend> Pci<'a, B> {
    /// Takes the device up as the slot's pages have it.
    pub fn resume(slot: &'a Slot, bus: &'a Bus, backend: B) -> Result<Self> {
        let this = Self {
            slot,
            bus,
            state: slot.state.pci(),
            virtio: Mmio::resume(slot, backend)?,
        };
        this.follow_stops();
        Ok(this)
    }

    /// Only the guest's end resets the function. A reset for a missed write concerns the device.
    fn follow_stops(&self) {
        let stops = self.slot.state.page().stops.load(Acquire).into();
        if self.state.stops.get() != stops {
            self.slot.state.clear_pci();
            self.state.stops.set(stops);
        }
        self.publish();
    }

    /// Has the firmware and the module follow the registers.
    fn publish(&self) {
        self.publish_bar();
        self.publish_messages();
    }

    fn get(&mut self, register: u32) -> u32 {
        self.virtio.read(register as u16, 4)
    }

    fn put(&mut self, register: u32, value: u32) {
        self.virtio.write(register as u16, 4, value);
    }

    fn reset_virtio(&mut self) {
        self.virtio.reset();
        self.state.vectors.iter().for_each(|it| it.set(0));
        self.forget_pending();
        self.publish_messages();
    }

    fn queue_size(&mut self) -> u32 {
        match self.virtio.selected().map(|(_, it)| it.size.get() as u32) {
            Some(0) => self.get(VIRTIO_MMIO_QUEUE_NUM_MAX),
            size => size.unwrap_or(0),
        }
    }

    /// The message that one of the two registers for a vector is about.
    fn message_at(&self, offset: u16) -> Option<usize> {
        match offset {
            CONFIG_VECTOR => Some(MESSAGE_CONFIG as usize),
            _ => self.virtio.selected().map(|(queue, _)| queue.into()),
        }
    }

    fn read_bar(&mut self, offset: u16, width: u8) -> u32 {
        let registers = self.slot.state.mmio();
        match (offset, width) {
            (DEVICE_FEATURES_SELECT, 4) => registers.device_features_select.get() as u32,
            (DEVICE_FEATURES, 4) => self.get(VIRTIO_MMIO_DEVICE_FEATURES),
            (DRIVER_FEATURES_SELECT, 4) => registers.driver_features_select.get() as u32,
            (DRIVER_FEATURES, 4) => match registers.driver_features_select.get() {
                half @ 0..2 => (registers.driver_features.get() >> (32 * half)) as u32,
                _ => 0,
            },
            (CONFIG_VECTOR | QUEUE_VECTOR, 2) => (self.message_at(offset))
                .and_then(|message| self.state.vector(message))
                .map_or(NO_VECTOR, |vector| vector as u32),
            (QUEUE_COUNT, 2) => self.virtio.queue_count().into(),
            (STATUS, 1) => self.get(VIRTIO_MMIO_STATUS),
            (CONFIG_GENERATION, 1) => self.get(VIRTIO_MMIO_CONFIG_GENERATION) & 0xff,
            (QUEUE_SELECT, 2) => registers.queue_select.get() as u32,
            (QUEUE_SIZE, 2) => self.queue_size(),
            (QUEUE_ENABLE, 2) => self.get(VIRTIO_MMIO_QUEUE_READY),
            (QUEUE_RINGS..COMMON_END, 4) => self.virtio.selected().map_or(0, |(_, queue)| {
                let rings = [&queue.descriptors, &queue.available, &queue.used];
                (rings[usize::from(offset - QUEUE_RINGS) / 8].get() >> (offset % 8 * 8)) as u32
            }),
            (DEVICE..TABLE, _) => self.virtio.read(offset, width),
            (TABLE..PENDING, 4) => self.read_table(offset - TABLE),
            (PENDING.., 4) => self.read_pending(offset - PENDING),
            _ => 0,
        }
    }

    fn write_bar(&mut self, offset: u16, width: u8, value: u32) {
        match (offset, width) {
            (DEVICE_FEATURES_SELECT, 4) => self.put(VIRTIO_MMIO_DEVICE_FEATURES_SEL, value),
            (DRIVER_FEATURES_SELECT, 4) => self.put(VIRTIO_MMIO_DRIVER_FEATURES_SEL, value),
            (DRIVER_FEATURES, 4) => self.put(VIRTIO_MMIO_DRIVER_FEATURES, value),
            (CONFIG_VECTOR | QUEUE_VECTOR, 2) => {
                if let Some(message) = self.message_at(offset) {
                    self.set_vector(message, value);
                }
            }
            (STATUS, 1) if value == 0 => self.reset_virtio(),
            (STATUS, 1) => self.put(VIRTIO_MMIO_STATUS, value),
            (QUEUE_SELECT, 2) => self.put(VIRTIO_MMIO_QUEUE_SEL, value),
            (QUEUE_SIZE, 2) => self.put(VIRTIO_MMIO_QUEUE_NUM, value),
            (QUEUE_ENABLE, 2) => {
                // A driver may leave the size as it found it.
                let size = self.queue_size();
                self.put(VIRTIO_MMIO_QUEUE_NUM, size);
                self.put(VIRTIO_MMIO_QUEUE_READY, value);
            }
            (QUEUE_RINGS..COMMON_END, 4) => {
                let within = u32::from(offset - QUEUE_RINGS);
                self.put(
                    VIRTIO_MMIO_QUEUE_DESC_LOW + within / 8 * 0x10 + within % 8,
                    value,
                );
            }
            // This comes here only through the configuration space.
            (NOTIFY, 2) => (self.slot.notifies.get(value as usize)).map_or((), Signal::raise),
            (DEVICE..TABLE, _) => self.virtio.write(offset, width, value),
            (TABLE..PENDING, 4) => self.write_table(offset - TABLE, value),
            _ => {}
        }
    }
}

impl<B: Backend> Registers for Pci<'_, B> {
    fn read(&mut self, offset: u16, width: u8) -> u32 {
        match offset.checked_sub(BAR_END) {
            Some(offset) => self.read_config(offset, width),
            None => self.read_bar(offset, width),
        }
    }

    fn write(&mut self, offset: u16, width: u8, value: u32) {
        match offset.checked_sub(BAR_END) {
            Some(offset) => self.write_config(offset, width, value),
            None => self.write_bar(offset, width, value),
        }
    }

    fn reset(&mut self) {
        self.reset_virtio();
        self.follow_stops();
    }

    fn wake_on(&self) -> Option<BorrowedFd<'_>> {
        self.virtio.wake_on()
    }

    fn wake(&mut self) {
        self.virtio.wake();
    }
}

impl<B: Backend> Model for Pci<'_, B> {
    fn patience(&self) -> Option<Duration> {
        self.virtio.patience()
    }

    fn catch_up(&mut self) {
        self.virtio.catch_up();
    }
}
