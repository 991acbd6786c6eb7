//! Serving a device to a KHV guest.
//!
//! [`Slot::open`] does all that needs the file system. A daemon can then close its sandbox, and
//! call one of the methods that serve. They return when the guest is destroyed or the stop signal
//! is raised, and leave the slot's state for a successor with the same identity.

mod attach;
mod backend;
mod control;
#[cfg(feature = "forward")]
mod forward;
#[cfg(fuzzing)]
mod fuzzing;
mod mmio;
mod page;
mod pci;
mod pci_state;
mod serial;
mod serve;
mod state;
#[cfg(test)]
mod tests;
mod word;

use std::fs::File;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

#[cfg(feature = "forward")]
pub use forward::{Foreign, Forwarder};

pub use attach::ADOPTION_IOCTLS;
pub use serial::{Serial, Terminal};

use self::state::State;
use crate::area::Area;
use crate::{History, Memory, Notes, Signal};

/// A device as its registers show it, such as a 16550.
pub trait Registers {
    /// The guest reads `width` bytes at `offset`.
    fn read(&mut self, offset: u16, width: u8) -> u32;

    /// The guest writes `width` bytes at `offset`.
    fn write(&mut self, offset: u16, width: u8, value: u32);

    /// The guest has stopped.
    fn reset(&mut self) {}

    /// A descriptor for which [`wake`](Self::wake) is called while it is readable. It is asked for
    /// before each sleep.
    fn wake_on(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// That descriptor is readable.
    fn wake(&mut self) {}
}

/// One device slot of a KHV guest, held by this process.
#[derive(Debug)]
pub struct Slot {
    guest: u32,
    number: u32,
    /// Holds the slot.
    file: Arc<File>,
    /// Reaches the guest's memory, and not the slot.
    memory_file: Arc<File>,
    memory_range: (u64, u64),
    /// Where that range is in the file. Of a sealed guest, it is only what the guest shares.
    memory_offset: u64,
    memory: Memory,
    /// That is not all of the guest's memory.
    sealed: bool,
    /// The guest is shown version 1 of virtio-mmio.
    legacy: bool,
    state: State,
    notes: Notes,
    history: History,
    announced: Signal,
    /// Raised by the module for a synchronous access or a reset.
    control: Signal,
    /// Set bits 0 and 1 of InterruptStatus.
    interrupts: [Signal; 2],
    /// What a virtio-pci function needs, if that is the guest's transport.
    bus: Option<Box<pci_state::Bus>>,
    /// For each queue, raised by the module when it enters the FIFO.
    notifies: Vec<Signal>,
}

impl Slot {
    /// The slot's number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// 32 words for the daemon's own use, which outlive it. They start as zeros.
    /// [`serve_serial`](Self::serve_serial) uses the last two.
    pub fn keepsake(&self) -> Keepsake {
        Keepsake(self.state.keepsake())
    }

    /// The notes in the slot's pages, which [`Device::recall`](crate::Device::recall) is given too.
    pub fn notes(&self) -> Notes {
        self.notes.clone()
    }

    /// Raised once the device has been accepted and the guest can see it.
    pub fn announced(&self) -> Signal {
        self.announced.clone()
    }

    /// Each raise of this signal is one edge of a register device's interrupt.
    pub fn interrupt(&self) -> Signal {
        self.interrupts[0].clone()
    }

    /// Raised to tell the driver that a queue has used buffers.
    fn call(&self, queue: u16) -> &Signal {
        (self.bus.as_ref()).map_or(&self.interrupts[0], |bus| &bus.messages[usize::from(queue)])
    }

    fn tell_of_config(&self) {
        // Also beside a message, as the bit must be set in any case (virtio 1.2, section 4.1.4.5.1).
        if self.bus.is_none() || self.state.pci().uses_messages() {
            self.interrupts[1].raise();
        }
        if let Some(bus) = &self.bus {
            bus.messages[khv_abi::pages::MESSAGE_CONFIG as usize].raise();
        }
    }
}

impl AsFd for Slot {
    /// The descriptor that holds the slot: see [`Activation::slot`](crate::Activation::slot).
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Words in a slot's pages that outlive the daemon.
#[derive(Clone, Debug)]
pub struct Keepsake(Area);

impl Deref for Keepsake {
    type Target = [AtomicU64];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
