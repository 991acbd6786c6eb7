//! The virtio-mmio registers, version 2 (virtio 1.2, section 4.2.2) and version 1 (4.2.4).
//!
//! The firmware answers QueueNotify, InterruptStatus and InterruptACK. The state of the rest is in
//! the slot's pages, and each write can be repeated, as a successor does if it was not answered.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use khv_units::hash;
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;

use super::backend::Backend;
use super::control::Model;
use super::state::{FORMAT, MAX_RING, MmioState, QueueState};
use super::{Registers, Slot};
use crate::device::read_config;
use crate::{Error, Result};

const MAGIC: u16 = VIRTIO_MMIO_MAGIC_VALUE as u16;
const VERSION: u16 = VIRTIO_MMIO_VERSION as u16;
const DEVICE_ID: u16 = VIRTIO_MMIO_DEVICE_ID as u16;
const VENDOR_ID: u16 = VIRTIO_MMIO_VENDOR_ID as u16;
const DEVICE_FEATURES: u16 = VIRTIO_MMIO_DEVICE_FEATURES as u16;
const DEVICE_FEATURES_SELECT: u16 = VIRTIO_MMIO_DEVICE_FEATURES_SEL as u16;
const DRIVER_FEATURES: u16 = VIRTIO_MMIO_DRIVER_FEATURES as u16;
const DRIVER_FEATURES_SELECT: u16 = VIRTIO_MMIO_DRIVER_FEATURES_SEL as u16;
const QUEUE_SELECT: u16 = VIRTIO_MMIO_QUEUE_SEL as u16;
const QUEUE_SIZE_MAX: u16 = VIRTIO_MMIO_QUEUE_NUM_MAX as u16;
const QUEUE_SIZE: u16 = VIRTIO_MMIO_QUEUE_NUM as u16;
const PAGE_SIZE: u16 = VIRTIO_MMIO_GUEST_PAGE_SIZE as u16;
const QUEUE_ALIGN: u16 = VIRTIO_MMIO_QUEUE_ALIGN as u16;
const QUEUE_PAGE: u16 = VIRTIO_MMIO_QUEUE_PFN as u16;
const QUEUE_READY: u16 = VIRTIO_MMIO_QUEUE_READY as u16;
const STATUS: u16 = VIRTIO_MMIO_STATUS as u16;
const QUEUE_DESCRIPTORS: u16 = VIRTIO_MMIO_QUEUE_DESC_LOW as u16;
const QUEUE_AVAILABLE: u16 = VIRTIO_MMIO_QUEUE_AVAIL_LOW as u16;
const QUEUE_USED: u16 = VIRTIO_MMIO_QUEUE_USED_LOW as u16;
const SHARED_MEMORY_LEN_LOW: u16 = VIRTIO_MMIO_SHM_LEN_LOW as u16;
const SHARED_MEMORY_BASE_HIGH: u16 = VIRTIO_MMIO_SHM_BASE_HIGH as u16;
const CONFIG_GENERATION: u16 = VIRTIO_MMIO_CONFIG_GENERATION as u16;
const CONFIG: u16 = VIRTIO_MMIO_CONFIG as u16;

const F_ACCESS_PLATFORM: u64 = 1 << VIRTIO_F_ACCESS_PLATFORM;

pub(super) const DRIVER_OK: u64 = VIRTIO_CONFIG_S_DRIVER_OK as u64;
const FEATURES_OK: u64 = VIRTIO_CONFIG_S_FEATURES_OK as u64;
const NEEDS_RESET: u64 = VIRTIO_CONFIG_S_NEEDS_RESET as u64;

const MODERN: &str = "give the guest a driver for virtio-mmio version 2, or run it with \
                      --machine virt and without --modern-virtio";

pub(super) struct Mmio<'a, B> {
    slot: &'a Slot,
    state: &'a MmioState,
    backend: B,
}

impl<'a, B: Backend> Mmio<'a, B> {
    /// Takes the device up as the slot's pages have it.
    pub fn resume(slot: &'a Slot, backend: B) -> Result<Self> {
        let (page, state) = (slot.state.page(), slot.state.mmio());
        let mut this = Self {
            slot,
            state,
            backend,
        };
        // A reset that this misses is seen by the control loop.
        let reset_due = page.resets.load(Acquire) != page.resets_done.load(Relaxed);
        if reset_due || (state.status.get() == 0 && state.format.get() != FORMAT) {
            slot.state.clear();
        }
        if state.status.get() != 0
            && let Some(reason) = this.misfit()
        {
            let (guest, number) = (slot.guest, slot.number);
            return Err(Error::invalid(format!("cannot attach to guest {guest}: it is using the device in slot {number} {reason}"))
                .remedy(format!("start the daemon as it was started before, or stop the guest first: khv stop {guest}")));
        }
        this.restore()?;
        if this.has(DRIVER_OK) && this.generation() != state.announced.get() as u32 {
            this.announce_config();
        }
        Ok(this)
    }

    /// Tells a backend that is new, or has been reset, all that the driver has done.
    fn restore(&mut self) -> Result<()> {
        if self.has(FEATURES_OK) {
            self.pass_features_on()?;
        }
        let log = self.slot.state.config_log();
        log.replay(|offset, data| self.backend.write_config(offset, data));
        if self.is_live() {
            self.start(0..self.backend.queue_count());
        }
        Ok(())
    }

    /// Whether queues run. A legacy driver may use one before DRIVER_OK (virtio 1.2, section 3.1.2).
    fn is_live(&self) -> bool {
        self.has(DRIVER_OK) || self.slot.legacy && self.has(FEATURES_OK)
    }

    /// A legacy driver never asks whether its features are accepted, and may even write them after
    /// it has placed its queues. QEMU drops those that it lacks.
    fn accept_legacy_features(&mut self) {
        if self.has(FEATURES_OK) {
            self.backend.reset();
        }
        let MmioState {
            driver_features,
            status,
            ..
        } = self.state;
        driver_features.set(driver_features.get() & self.offered());
        status.set(status.get() | FEATURES_OK);
        if let Err(reason) = self.restore() {
            tracing::warn!("refused the guest's driver: {reason}");
        }
    }

    /// How the device that the guest knows differs from this one.
    fn misfit(&self) -> Option<String> {
        let id = self.slot.state.page().device_id.load(Relaxed);
        let missing = self.state.driver_features.get() & !self.offered();
        let ready = |queue: &QueueState| queue.ready.get() != 0;
        let queues = self
            .state
            .queues
            .iter()
            .rposition(ready)
            .map_or(0, |last| last + 1);
        let count = self.backend.queue_count();
        if self.state.format.get() != FORMAT {
            Some("as another version of KHV left it".into())
        } else if id != self.backend.id() {
            Some(format!("as virtio device {id}, not {}", self.backend.id()))
        } else if missing != 0 && self.has(FEATURES_OK) {
            let bits: Vec<_> = (0..64).filter(|bit| missing >> bit & 1 != 0).collect();
            Some(format!(
                "with feature bits {bits:?}, which are not offered now"
            ))
        } else {
            (queues > count.into()).then(|| format!("with {queues} queues, and now it has {count}"))
        }
    }

    /// Linux bounces through a sealed guest's shared memory only for a device with this feature.
    /// It is ours alone: a vhost-user backend would take it to mean an IOTLB.
    fn own_features(&self) -> u64 {
        match self.slot.sealed {
            true => F_ACCESS_PLATFORM,
            false => 0,
        }
    }

    fn offered(&self) -> u64 {
        self.backend.features() | self.own_features()
    }

    fn pass_features_on(&mut self) -> Result<()> {
        let features = self.state.driver_features.get() & !self.own_features();
        self.backend.set_features(features)
    }

    pub fn has(&self, status: u64) -> bool {
        self.state.status.get() & status != 0
    }

    pub fn queue_count(&self) -> u16 {
        self.backend.queue_count()
    }

    pub fn selected(&self) -> Option<(u16, &'a QueueState)> {
        let index = u16::try_from(self.state.queue_select.get()).ok()?;
        (index < self.backend.queue_count())
            .then(|| (index, &self.state.queues[usize::from(index)]))
    }

    /// A hash rather than a count, since a device changes its configuration first and says so
    /// afterwards.
    fn generation(&self) -> u32 {
        (hash(&self.backend.config()) >> 32) as u32
    }

    fn announce_config(&self) {
        let generation = self.generation();
        self.slot.tell_of_config();
        self.state.announced.set(generation.into());
    }

    fn needs_reset(&self) {
        if self.is_live() && !self.has(NEEDS_RESET) {
            self.state.status.set(self.state.status.get() | NEEDS_RESET);
            self.announce_config();
        }
    }

    /// Starts those of `queues` that the driver has made ready.
    fn start(&mut self, queues: std::ops::Range<u16>) {
        let states = queues.map(|queue| (queue, &self.state.queues[usize::from(queue)]));
        let ready = states.filter(|(_, state)| state.ready.get() != 0);
        let ready: Vec<_> = ready
            .map(|(queue, state)| (queue, state.layout()))
            .collect();
        if let Err(error) = self.backend.start_queues(&ready) {
            tracing::warn!("{error}");
            self.needs_reset();
        }
    }

    fn set_status(&mut self, written: u64) {
        if written == 0 {
            return self.reset();
        }
        if self.slot.legacy && written & (FEATURES_OK | DRIVER_OK) != 0 && !self.has(FEATURES_OK) {
            self.accept_legacy_features();
        }
        // A driver cannot clear a bit, other than by a reset.
        let (before, was_live) = (self.state.status.get(), self.is_live());
        let mut status = before | written & 0xff & !NEEDS_RESET;
        if status & !before & FEATURES_OK != 0 {
            // As on QEMU, a driver may leave VERSION_1 out. NuttX's knows only the first 32 bits.
            if let Err(reason) = self.pass_features_on() {
                tracing::warn!("refused the guest's driver: {reason}");
                status &= !FEATURES_OK;
            }
        } else if status & (FEATURES_OK | DRIVER_OK) == DRIVER_OK {
            tracing::warn!(
                "refused the guest's driver: it sets DRIVER_OK with no accepted features, as a \
                 legacy driver does; {MODERN}"
            );
        }
        if status & FEATURES_OK == 0 {
            status &= !DRIVER_OK;
        }
        self.state.status.set(status);
        if status & !before & DRIVER_OK != 0 {
            self.state.announced.set(self.generation().into());
        }
        if self.is_live() && !was_live {
            self.start(0..self.backend.queue_count());
        }
    }

    /// As in QEMU, a page number is an address until the driver gives a size.
    fn page_size(&self) -> u64 {
        (self.state.units.get() & 0xffff_ffff).max(1)
    }

    /// Version 1 has the three parts of a ring one after the other (virtio 1.2, section 2.7.2).
    fn place_legacy_queue(&mut self, page: u32) {
        let Some((_, queue)) = self.selected() else {
            return;
        };
        self.write_queue(QUEUE_READY, 0);
        if page == 0 {
            return;
        }
        if queue.size.get() == 0 {
            queue.size.set(self.read(QUEUE_SIZE_MAX, 4).into());
        }
        let align = Some(self.state.units.get() >> 32).filter(|&it| it != 0);
        let (size, start) = (queue.size.get(), u64::from(page) * self.page_size());
        let available = start.saturating_add(16 * size);
        let used = available
            .saturating_add(6 + 2 * size)
            .checked_next_multiple_of(align.unwrap_or(4096));
        queue.descriptors.set(start);
        queue.available.set(available);
        queue.used.set(used.unwrap_or(u64::MAX));
        if !self.has(FEATURES_OK) {
            self.accept_legacy_features();
        }
        self.write_queue(QUEUE_READY, 1);
    }

    fn write_queue(&mut self, offset: u16, value: u32) {
        let Some((index, queue)) = self.selected() else {
            return;
        };
        let half = u64::from(offset / 4 % 2);
        match (offset, queue.ready.get() != 0) {
            (QUEUE_READY, true) if value == 0 => {
                self.backend.stop_queue(index);
                self.slot
                    .state
                    .journal(index)
                    .iter()
                    .for_each(|journal| journal.forget());
                queue.ready.set(0);
            }
            (QUEUE_READY, false) if value != 0 => {
                queue.ready.set(1);
                if self.is_live() {
                    self.start(index..index + 1);
                }
            }
            // A successor must find the ring where the worker has it.
            (_, true) => {}
            (QUEUE_SIZE, _) => queue.size.set(value.into()),
            _ => match offset & !4 {
                QUEUE_DESCRIPTORS => queue.descriptors.set_half(half, value),
                QUEUE_AVAILABLE => queue.available.set_half(half, value),
                QUEUE_USED => queue.used.set_half(half, value),
                _ => {}
            },
        }
    }
}

impl<B: Backend> Registers for Mmio<'_, B> {
    fn read(&mut self, offset: u16, width: u8) -> u32 {
        if let Some(offset) = offset.checked_sub(CONFIG) {
            let mut bytes = [0; 4];
            let data = &mut bytes[..usize::from(width.min(4))];
            read_config(&self.backend.config(), offset.into(), data);
            return u32::from_le_bytes(bytes);
        }
        match offset {
            _ if width != 4 => 0,
            MAGIC => u32::from_le_bytes(*b"virt"),
            VERSION => 2 - u32::from(self.slot.legacy),
            DEVICE_ID => self.backend.id(),
            VENDOR_ID => u32::from_be_bytes(*b"\0KHV"),
            DEVICE_FEATURES => match self.state.device_features_select.get() {
                half @ 0..2 => (self.offered() >> (32 * half)) as u32,
                _ => 0,
            },
            QUEUE_SIZE_MAX if self.selected().is_some() => {
                self.backend.queue_size().min(MAX_RING).into()
            }
            QUEUE_READY => self
                .selected()
                .map_or(0, |(_, queue)| queue.ready.get() as u32),
            QUEUE_PAGE if self.slot.legacy => {
                let queue = self.selected().filter(|(_, queue)| queue.ready.get() != 0);
                queue.map_or(0, |(_, it)| {
                    (it.descriptors.get() / self.page_size()) as u32
                })
            }
            STATUS => self.state.status.get() as u32,
            // All ones says that there is no shared-memory region.
            SHARED_MEMORY_LEN_LOW..=SHARED_MEMORY_BASE_HIGH => u32::MAX,
            CONFIG_GENERATION => self.generation(),
            _ => 0,
        }
    }

    fn write(&mut self, offset: u16, width: u8, value: u32) {
        if let Some(offset) = offset.checked_sub(CONFIG) {
            let data = &value.to_le_bytes()[..usize::from(width.min(4))];
            self.slot.state.config_log().record(offset.into(), data);
            return self.backend.write_config(offset.into(), data);
        }
        match offset {
            _ if width != 4 => {}
            DEVICE_FEATURES_SELECT => self.state.device_features_select.set(value.into()),
            DRIVER_FEATURES_SELECT => self.state.driver_features_select.set(value.into()),
            DRIVER_FEATURES => {
                let half = self.state.driver_features_select.get();
                if half < 2 && !self.has(FEATURES_OK) {
                    self.state.driver_features.set_half(half, value);
                } else if half < 2 && self.slot.legacy && !self.has(DRIVER_OK) {
                    self.state.driver_features.set_half(half, value);
                    self.accept_legacy_features();
                }
            }
            QUEUE_SELECT => self.state.queue_select.set(value.into()),
            PAGE_SIZE => self.state.units.set_half(0, value),
            QUEUE_ALIGN => self.state.units.set_half(1, value),
            QUEUE_PAGE if self.slot.legacy => self.place_legacy_queue(value),
            QUEUE_PAGE if value != 0 => tracing::warn!(
                "refused the guest's driver: it writes QueuePFN, as a legacy driver does; {MODERN}"
            ),
            STATUS => self.set_status(value.into()),
            _ => self.write_queue(offset, value),
        }
    }

    fn reset(&mut self) {
        self.backend.reset();
        self.slot.state.clear();
    }

    fn wake_on(&self) -> Option<BorrowedFd<'_>> {
        Some(self.backend.wake_on())
    }

    fn wake(&mut self) {
        let news = self.backend.wake();
        if news.failed {
            self.needs_reset();
        }
        // Also before DRIVER_OK, by when the driver has read the configuration.
        if news.config_changed && self.has(FEATURES_OK) {
            self.announce_config();
        }
    }
}

impl<B: Backend> Model for Mmio<'_, B> {
    fn patience(&self) -> Option<Duration> {
        self.backend.patience()
    }

    fn catch_up(&mut self) {
        self.backend.catch_up();
    }
}
