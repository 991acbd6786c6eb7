//! The device window: the PLIC, slots, and a minimal driver for an entropy device in slot 0.

use core::sync::atomic::{AtomicU32, Ordering, fence};

use khv_abi::window::{
    SOURCE_LAST, SOURCE_POWER_BUTTON, SOURCE_SLOTS, WINDOW_SLOT_SIZE, WINDOW_SLOTS,
};
use khv_guest::{Plic, io};

use crate::attempt::{EXTERNAL_INTERRUPT, await_interrupt, load, pending_interrupts, store};
use crate::sbi;
use crate::start::Machine;

const PLIC_PENDING: usize = 0x1000;
const PLIC_ENABLE: usize = 0x2000;
pub const PLIC_CLAIM: usize = 0x20_0004;

pub const SLOT_0: usize = WINDOW_SLOTS as usize;
const DEVICE_ID: usize = 0x08;
pub const QUEUE_NOTIFY: usize = 0x50;
pub const INTERRUPT_STATUS: usize = 0x60;
pub const INTERRUPT_ACK: usize = 0x64;
pub const STATUS: usize = 0x70;

/// The window's registers, by load and store or by SBI call.
#[derive(Clone, Copy)]
pub enum Window {
    At(usize),
    Calls,
}

impl Window {
    pub fn read(self, offset: usize) -> u32 {
        match self {
            Self::At(base) => load(base + offset).unwrap(),
            Self::Calls => io::read(offset as u32, 4).unwrap(),
        }
    }

    pub fn write(self, offset: usize, value: u32) {
        match self {
            Self::At(base) => store(base + offset, value).unwrap(),
            // SAFETY: the scenarios give devices only memory that nothing else uses.
            Self::Calls => unsafe { io::write(offset as u32, 4, value) }.unwrap(),
        }
    }

    pub fn listen(self, source: u32) {
        self.write(4 * source as usize, 1);
        self.write(PLIC_ENABLE + source as usize / 32 * 4, 1 << (source % 32));
    }

    /// Resets slot 0, and brings it up with one queue of [`RING_SIZE`] at `ring`.
    pub fn set_up(self, ring: usize) {
        self.set_up_queue(SLOT_0, 0, ring);
    }

    /// The same for any one queue of the slot at this offset.
    pub fn set_up_queue(self, slot: usize, queue: u32, ring: usize) {
        self.set_up_queues(slot, &[(queue, ring)]);
    }

    /// The same for several queues, each with its ring.
    pub fn set_up_queues(self, slot: usize, queues: &[(u32, usize)]) {
        let areas = [(0x80, 0), (0x90, AVAILABLE), (0xa0, USED)];
        // Acknowledge, VIRTIO_F_VERSION_1 alone, and features done.
        let steps = [(STATUS, 0), (STATUS, 3), (0x24, 1), (0x20, 1), (STATUS, 11)];
        for (register, value) in steps {
            self.write(slot + register, value);
        }
        for &(queue, ring) in queues {
            self.write(slot + 0x30, queue);
            self.write(slot + 0x38, RING_SIZE);
            for (register, offset) in areas {
                self.write(slot + register, (ring + offset) as u32);
                self.write(slot + register + 4, ((ring + offset) >> 32) as u32);
            }
            self.write(slot + 0x44, 1);
        }
        self.write(slot + STATUS, 15);
    }
}

pub const RING_SIZE: u32 = 8;
pub const AVAILABLE: usize = 0x100;
pub const USED: usize = 0x200;
const BUFFER: usize = 0x300;

/// A ring whose every entry is descriptor 0, a small writable buffer.
pub struct Ring {
    base: usize,
    offered: u16,
}

impl Ring {
    pub fn new(machine: &Machine, window: Window) -> Self {
        let ring = Self {
            base: machine.ring,
            offered: 0,
        };
        (0..BUFFER).step_by(4).for_each(|at| ring.put(at, 0));
        let buffer = ring.base + BUFFER;
        for (at, word) in [(0, buffer), (4, buffer >> 32), (8, 16), (12, 2)] {
            ring.put(at, word as u32);
        }
        window.set_up(ring.base);
        ring
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the page is the guest's own, and in use for nothing else.
        unsafe { AtomicU32::from_ptr((self.base + offset) as *mut u32) }
    }

    fn put(&self, offset: usize, value: u32) {
        self.word(offset).store(value, Ordering::Release);
    }

    pub fn offer(&mut self, window: Window) {
        self.offered = self.offered.wrapping_add(1);
        self.put(AVAILABLE, u32::from(self.offered) << 16);
        fence(Ordering::SeqCst);
        window.write(SLOT_0 + QUEUE_NOTIFY, 0);
    }

    fn is_served(&self) -> bool {
        (self.word(USED).load(Ordering::Acquire) >> 16) as u16 == self.offered
    }
}

pub fn await_power_button(machine: &Machine) {
    let window = Window::At(machine.window);
    window.listen(SOURCE_POWER_BUTTON);
    say!("idle");
    await_interrupt(EXTERNAL_INTERRUPT);
    assert_eq!(window.read(PLIC_CLAIM), SOURCE_POWER_BUTTON);
    window.write(PLIC_CLAIM, SOURCE_POWER_BUTTON);
}

/// Takes the alarm of the guest's own goldfish clock, `period` milliseconds apart, and logs each.
pub fn alarms(machine: &Machine, count: usize, period: usize) {
    let (window, (clock, source)) = (Window::At(machine.window), machine.clock.unwrap());
    let clock = Window::At(clock);
    window.listen(source);
    clock.write(0x10, 1);
    for alarm in 1..=count {
        let now = u64::from(clock.read(0)) | u64::from(clock.read(4)) << 32;
        let due = now + period as u64 * 1_000_000;
        clock.write(0xc, (due >> 32) as u32);
        clock.write(0x8, due as u32);
        await_interrupt(EXTERNAL_INTERRUPT);
        assert_eq!(window.read(PLIC_CLAIM), source);
        clock.write(0x1c, 1);
        window.write(PLIC_CLAIM, source);
        say!("alarm {alarm}");
    }
}

/// Sets the first and the last source up with khv-guest's driver, and reads the registers back.
pub fn last_source(machine: &Machine) {
    let (window, plic) = (Window::At(machine.window), Plic::of_hart(0));
    let enables = || [window.read(PLIC_ENABLE), window.read(PLIC_ENABLE + 4)];
    plic.enable(1, 1);
    plic.enable(SOURCE_LAST, 5);
    assert_eq!(window.read(4 * SOURCE_LAST as usize), 5);
    assert_eq!(enables(), [2, 1 << 31]);
    plic.disable(SOURCE_LAST);
    assert_eq!(enables(), [2, 0]);
}

/// Reports the interrupts that are pending, and the device in each slot that has one.
pub fn slots(machine: &Machine) {
    let window = Window::At(machine.window);
    say!(
        "pending {:#x} status {:#x} sip {:#x}",
        window.read(PLIC_PENDING),
        window.read(SLOT_0 + INTERRUPT_STATUS),
        pending_interrupts()
    );
    for slot in 0..khv_abi::MAX_SLOTS {
        let registers = SLOT_0 + slot * WINDOW_SLOT_SIZE as usize;
        match window.read(registers + DEVICE_ID) {
            0 => {}
            id => say!("slot {slot} device {id}"),
        }
    }
}

pub fn burst(machine: &Machine, notifies: usize) {
    for _ in 0..notifies {
        Window::At(machine.window).write(SLOT_0 + QUEUE_NOTIFY, 0);
    }
}

/// Reads slot 0's Status, which needs its daemon.
pub fn status(machine: &Machine) {
    let status = Window::At(machine.window).read(SLOT_0 + STATUS);
    say!("status {status:#x}");
}

/// Asserts that a synchronous access finds the notify before it served, and follows the interrupt.
pub fn ordered(machine: &Machine, rounds: usize) {
    for window in [Window::At(machine.window), Window::Calls] {
        let mut ring = Ring::new(machine, window);
        window.listen(SOURCE_SLOTS);
        for round in 0..rounds {
            ring.offer(window);
            assert_eq!(window.read(SLOT_0 + STATUS), 15);
            assert!(ring.is_served(), "an access overtook notify {round}");

            await_interrupt(EXTERNAL_INTERRUPT);
            assert_eq!(window.read(PLIC_CLAIM), SOURCE_SLOTS);
            assert_eq!(window.read(SLOT_0 + INTERRUPT_STATUS), 1);
            window.write(SLOT_0 + INTERRUPT_ACK, 1);
            window.write(PLIC_CLAIM, SOURCE_SLOTS);
            assert_eq!(window.read(PLIC_CLAIM), 0);
        }
    }
    say!("ordered");
}

/// Leaves a device's, a timer and a software interrupt pending.
pub fn leave_interrupts_pending(machine: &Machine) {
    let window = Window::At(machine.window);
    window.listen(SOURCE_SLOTS);
    Ring::new(machine, window).offer(window);
    await_interrupt(EXTERNAL_INTERRUPT);
    sbi::call(sbi::TIME, 0, &[0]);
    sbi::call(sbi::IPI, 0, &[1, 0]);
    await_interrupt(crate::attempt::TIMER_INTERRUPT);
    say!("left sip {:#x}", pending_interrupts());
}
