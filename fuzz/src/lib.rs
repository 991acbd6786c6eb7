//! What the fuzz targets share: a guest's memory, and a driver that follows the rules of the ring.

mod driver;
mod memory;
mod sink;

use std::fs::File;
use std::os::fd::AsFd;

use arbitrary::Arbitrary;
use khv_transport::Signal;
use khv_transport::slot::Slot;

pub use driver::{Cuts, Driver, Used};
pub use memory::GuestMemory;
pub use sink::Sink;

pub const F_NEXT: u16 = 1;
pub const F_WRITE: u16 = 2;
pub const F_INDIRECT: u16 = 4;

/// A slot of a guest that has this memory, with no module behind it.
pub fn slot(memory: &GuestMemory) -> Slot {
    let held = Signal::new().unwrap().as_fd().try_clone_to_owned();
    Slot::pretend(memory.table(), File::from(held.unwrap()))
}

/// A descriptor's bytes.
pub fn descriptor(address: u64, len: u32, flags: u16, next: u16) -> [u8; 16] {
    let rest = u64::from(len) | u64::from(flags) << 32 | u64::from(next) << 48;
    (u128::from(address) | u128::from(rest) << 64).to_le_bytes()
}

/// A number that is most often near an edge.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    Small(u8),
    Shifted(u8, u8),
    Negative(u8),
    Any(u64),
}

impl Number {
    pub fn get(self) -> u64 {
        match self {
            Self::Small(number) => number.into(),
            Self::Shifted(number, shift) => u64::from(number) << (shift % 64),
            Self::Negative(number) => !u64::from(number),
            Self::Any(number) => number,
        }
    }
}

/// A length of up to 64 KiB and a bit.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Length {
    Short(u8),
    Sectors(u8),
    Any(u16, u8),
}

impl Length {
    pub fn get(self) -> usize {
        match self {
            Self::Short(len) => len.into(),
            Self::Sectors(count) => usize::from(count % 16) * 512,
            Self::Any(len, more) => usize::from(len) + usize::from(more),
        }
    }

    /// As many bytes. Their period is a prime, so that a piece in the wrong place shows.
    pub fn bytes(self) -> Vec<u8> {
        let period: Vec<u8> = (1..=251).collect();
        let mut bytes = period.repeat(self.get() / period.len() + 1);
        bytes.truncate(self.get());
        bytes
    }
}
