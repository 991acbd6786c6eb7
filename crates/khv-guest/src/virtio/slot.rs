//! A slot's virtio-mmio registers (virtio 1.2, section 4.2.2), by KHV-IO calls.
//!
//! # The barrier before a notify
//!
//! A driver stores the available index, and then loads whether the device wants a notify. A daemon that
//! goes to sleep stores that it wants one, and then loads the index. Unless both have a full barrier in
//! between, each can miss the other's store, and the request waits for ever. virtio-drivers 0.13.0 has
//! none, and calls neither its `Transport` nor its `Hal` at that point.
//!
//! So a `Slot` has the drivers call `notify` after every request, and makes the decision there:
//!
//! - It offers them EVENT_IDX, which all of them accept. They then notify if their index is at least
//!   the ring's `avail_event` plus 1, wrapped to 16 bits.
//! - It sets `avail_event` to 0xffff, which makes that true of every index.
//! - It does not pass EVENT_IDX on to the device, which therefore never writes `avail_event`. The device
//!   uses the rings' flags instead, and `notify` reads those after the barrier.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::fence;

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use khv_abi::window::{SOURCE_SLOTS, WINDOW_SLOT_SIZE, WINDOW_SLOTS};
use khv_abi::{MAX_QUEUES, MAX_SLOTS};
use virtio_drivers::transport::{DeviceStatus, DeviceType, InterruptStatus, Transport};
use virtio_drivers::{Error, PhysAddr, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::io;

const MAGIC: u32 = 0x00;
const DEVICE_ID: u32 = 0x08;
const DEVICE_FEATURES: u32 = 0x10;
const DEVICE_FEATURES_SELECT: u32 = 0x14;
const DRIVER_FEATURES: u32 = 0x20;
const DRIVER_FEATURES_SELECT: u32 = 0x24;
const QUEUE_SELECT: u32 = 0x30;
const QUEUE_SIZE_MAX: u32 = 0x34;
const QUEUE_SIZE: u32 = 0x38;
const QUEUE_READY: u32 = 0x44;
const QUEUE_NOTIFY: u32 = 0x50;
const INTERRUPT_STATUS: u32 = 0x60;
const INTERRUPT_ACK: u32 = 0x64;
const STATUS: u32 = 0x70;
const QUEUE_DESCRIPTORS: u32 = 0x80;
const QUEUE_AVAILABLE: u32 = 0x90;
const QUEUE_USED: u32 = 0xa0;
const CONFIG_GENERATION: u32 = 0xfc;
const CONFIG: u32 = 0x100;

const F_EVENT_IDX: u64 = 1 << 29;
const F_ACCESS_PLATFORM: u64 = 1 << 33;
const AVAILABLE_NO_INTERRUPT: u16 = 1;
const USED_NO_NOTIFY: u16 = 1;

static IS_VIRT: AtomicBool = AtomicBool::new(false);

/// Notes how this machine numbers its slots' sources.
#[cfg(all(feature = "start", target_os = "none"))]
pub(crate) fn note_sources(machine: &crate::Machine) {
    IS_VIRT.store(machine.is_virt(), Relaxed);
}

/// The [`Transport`] of the virtio device in one slot. Dropping it resets the device.
///
/// `notify` and `ack_interrupt` never wait for the root. All else does, as [`io`] describes.
///
/// `notify` has the memory barrier that virtio requires, and enters the firmware only if the device
/// wants to be notified. A driver of your own should call it after every request, and leave EVENT_IDX
/// out of its features.
#[derive(Debug)]
pub struct Slot {
    number: u32,
    device_type: DeviceType,
    polled: bool,
    offered: u64,
    /// Whether the driver has accepted EVENT_IDX.
    event_idx: bool,
    /// The address of each queue's used ring, or 0.
    used: [PhysAddr; MAX_QUEUES as usize],
}

impl Slot {
    /// The device in slot `number`, if it holds one. Give each to one driver only.
    pub fn open(number: u32) -> Option<Self> {
        let read = |register| io::read(offset(number, register), 4).ok();
        if number as usize >= MAX_SLOTS || read(MAGIC)?.to_le_bytes() != *b"virt" {
            return None;
        }
        Some(Self {
            number,
            device_type: read(DEVICE_ID)?.try_into().ok()?,
            polled: false,
            offered: 0,
            event_idx: false,
            used: [0; _],
        })
    }

    /// The device of this type in the lowest slot.
    pub fn find(device_type: DeviceType) -> Option<Self> {
        // Another type is passed over unopened, as it may be in use and a drop would reset it.
        let holds =
            |&number: &u32| io::read(offset(number, DEVICE_ID), 4) == Ok(device_type as u32);
        (0..MAX_SLOTS as u32).filter(holds).find_map(Self::open)
    }

    /// Has the device's queues raise no interrupt.
    ///
    /// A daemon with `--poll always` asks for no notify either, so a request then takes no trap.
    #[must_use]
    pub fn polled(mut self) -> Self {
        self.polled = true;
        self
    }

    /// Its source in the [`Plic`](crate::Plic).
    pub fn source(&self) -> u32 {
        match IS_VIRT.load(Relaxed) {
            true => khv_abi::virt::source(SOURCE_SLOTS + self.number),
            false => SOURCE_SLOTS + self.number,
        }
    }

    fn note_ring(&mut self, queue: u16, used: PhysAddr) {
        if let Some(place) = self.used.get_mut(usize::from(queue)) {
            *place = used;
        }
    }

    fn read(&self, register: u32) -> u32 {
        io::read(offset(self.number, register), 4).expect("the slot has this register")
    }

    fn write(&mut self, register: u32, value: u32) {
        // SAFETY: as with any transport, the driver names only memory that it has from its `Hal`.
        unsafe { io::write(offset(self.number, register), 4, value) }
            .expect("the slot has this register")
    }
}

fn offset(slot: u32, register: u32) -> u32 {
    WINDOW_SLOTS + slot * WINDOW_SLOT_SIZE + register
}

/// The first register of a `T` at `at` in the configuration, and how wide each access to it is.
fn config_access<T>(at: usize) -> Result<(u32, usize)> {
    if at.saturating_add(size_of::<T>()) > (WINDOW_SLOT_SIZE - CONFIG) as usize {
        return Err(Error::ConfigSpaceTooSmall);
    }
    let width = 1 << (at | align_of::<T>() | 4).trailing_zeros();
    Ok((CONFIG + at as u32, width))
}

impl Transport for Slot {
    fn device_type(&self) -> DeviceType {
        self.device_type
    }

    fn read_device_features(&mut self) -> u64 {
        let [low, high] = [0, 1].map(|half| {
            self.write(DEVICE_FEATURES_SELECT, half);
            u64::from(self.read(DEVICE_FEATURES))
        });
        self.offered = high << 32 | low;
        self.offered | F_EVENT_IDX
    }

    fn write_driver_features(&mut self, features: u64) {
        self.event_idx = features & F_EVENT_IDX != 0;
        // The drivers do not know ACCESS_PLATFORM. `Dma` keeps its promise for them.
        let features = features & !F_EVENT_IDX | self.offered & F_ACCESS_PLATFORM;
        for half in [0, 1] {
            self.write(DRIVER_FEATURES_SELECT, half);
            self.write(DRIVER_FEATURES, (features >> (32 * half)) as u32);
        }
    }

    fn max_queue_size(&mut self, queue: u16) -> u32 {
        self.write(QUEUE_SELECT, queue.into());
        self.read(QUEUE_SIZE_MAX)
    }

    fn notify(&mut self, queue: u16) {
        // Pairs with the daemon's barrier between asking for notifies and its last look at the ring.
        fence(SeqCst);
        let flags = match self.used.get(usize::from(queue)) {
            // SAFETY: the ring starts with its flags, and lives until it is unset or the device reset.
            Some(&used @ 1..) => unsafe { (used as *const u16).read_volatile() },
            _ => 0,
        };
        if flags & USED_NO_NOTIFY == 0 {
            self.write(QUEUE_NOTIFY, queue.into());
        }
    }

    fn get_status(&self) -> DeviceStatus {
        DeviceStatus::from_bits_retain(self.read(STATUS))
    }

    fn set_status(&mut self, status: DeviceStatus) {
        if status.is_empty() {
            self.used.fill(0);
        }
        self.write(STATUS, status.bits());
    }

    fn set_guest_page_size(&mut self, _: u32) {}

    fn requires_legacy_layout(&self) -> bool {
        false
    }

    fn queue_set(
        &mut self,
        queue: u16,
        size: u32,
        descriptors: PhysAddr,
        available: PhysAddr,
        used: PhysAddr,
    ) {
        if self.polled {
            // SAFETY: the ring starts with its flags, and the driver has just allocated it.
            unsafe { (available as *mut u16).write_volatile(AVAILABLE_NO_INTERRUPT) };
        }
        if self.event_idx {
            let avail_event = used + 4 + 8 * PhysAddr::from(size);
            // SAFETY: with that feature, the ring that the driver has just allocated ends in this.
            unsafe { (avail_event as *mut u16).write_volatile(u16::MAX) };
        }
        self.note_ring(queue, used);
        self.write(QUEUE_SELECT, queue.into());
        self.write(QUEUE_SIZE, size);
        for (register, address) in [
            (QUEUE_DESCRIPTORS, descriptors),
            (QUEUE_AVAILABLE, available),
            (QUEUE_USED, used),
        ] {
            self.write(register, address as u32);
            self.write(register + 4, (address >> 32) as u32);
        }
        self.write(QUEUE_READY, 1);
    }

    fn queue_unset(&mut self, queue: u16) {
        self.note_ring(queue, 0);
        self.write(QUEUE_SELECT, queue.into());
        self.write(QUEUE_READY, 0);
    }

    fn queue_used(&mut self, queue: u16) -> bool {
        self.write(QUEUE_SELECT, queue.into());
        self.read(QUEUE_READY) != 0
    }

    fn ack_interrupt(&mut self) -> InterruptStatus {
        let status = self.read(INTERRUPT_STATUS);
        if status != 0 {
            self.write(INTERRUPT_ACK, status);
        }
        InterruptStatus::from_bits_truncate(status)
    }

    fn read_config_generation(&self) -> u32 {
        self.read(CONFIG_GENERATION)
    }

    fn read_config_space<T: FromBytes + IntoBytes>(&self, at: usize) -> Result<T> {
        let (first, width) = config_access::<T>(at)?;
        let mut value = T::new_zeroed();
        let registers = (offset(self.number, first)..).step_by(width);
        for (bytes, register) in value.as_mut_bytes().chunks_mut(width).zip(registers) {
            let word = io::read(register, width).map_err(|_| Error::IoError)?;
            bytes.copy_from_slice(&word.to_le_bytes()[..width]);
        }
        Ok(value)
    }

    fn write_config_space<T: IntoBytes + Immutable>(&mut self, at: usize, value: T) -> Result<()> {
        let (first, width) = config_access::<T>(at)?;
        let registers = (offset(self.number, first)..).step_by(width);
        for (bytes, register) in value.as_bytes().chunks(width).zip(registers) {
            let mut word = [0; 4];
            word[..width].copy_from_slice(bytes);
            // SAFETY: a configuration names no memory.
            unsafe { io::write(register, width, u32::from_le_bytes(word)) }
                .map_err(|_| Error::IoError)?;
        }
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.write(STATUS, 0);
    }
}
