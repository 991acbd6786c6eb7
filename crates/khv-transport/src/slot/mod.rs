//! Serving a device to a KHV guest.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::{Device, Ended, Error, Options, Result, Signal};

/// A device that is only registers, such as a 16550.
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
pub struct Slot(u32);

impl Slot {
    /// Takes slot `slot` of `guest`, or the one that has this identity, or a free one.
    pub fn open(guest: u32, _slot: Option<u32>, _identity: &str) -> Result<Self> {
        Err(Error::Attach {
            guest,
            reason: "not written yet".into(),
            remedy: String::new(),
        })
    }
    /// The slot's number.
    pub fn number(&self) -> u32 {
        self.0
    }
    /// Whether a daemon with this identity held the slot before.
    pub fn resumed(&self) -> bool {
        false
    }
    /// 32 words for the daemon's own use, which outlive it. They start as zeros.
    pub fn keepsake(&self) -> Keepsake {
        unimplemented!()
    }
    /// Each raise of this signal is one edge of a register device's interrupt.
    pub fn interrupt(&self) -> Signal {
        unimplemented!()
    }
    /// Serves a virtio device until the guest is destroyed or `stop` is raised.
    pub fn serve(
        self,
        _device: Arc<dyn Device>,
        _options: &Options,
        _stop: &Signal,
    ) -> Result<Ended> {
        unimplemented!()
    }
    /// Serves a 16550 until the guest is destroyed or `stop` is raised.
    pub fn serve_uart(self, _uart: &mut dyn Registers, _stop: &Signal) -> Result<Ended> {
        unimplemented!()
    }
}

/// Words in a slot's pages that outlive the daemon.
#[derive(Clone, Debug)]
pub struct Keepsake(crate::area::Area);

impl std::ops::Deref for Keepsake {
    type Target = [std::sync::atomic::AtomicU64];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
