//! A guest's totals, and how a VM guest's memory is backed.

use std::mem::offset_of;

use khv_abi::FEATURE_CALL_COUNT;
use khv_abi::ioctl::Usage;
use khv_abi::pages::GuestPage;
use khv_abi::vm::VM_PAGE_SIZE;
use khv_client::Result;
use serde::Serialize;

use super::handle::Guest;
use crate::board::Board;

/// A guest's totals since it was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Accesses to the device window.
    pub traps: u64,
    /// Times the root was interrupted for one of its devices.
    pub doorbells: u64,
    /// Interrupts that the root injected.
    pub interrupts: u64,
    /// Accesses that waited for a daemon.
    pub sync_accesses: u64,
    /// Those that no daemon answered in time.
    pub sync_timeouts: u64,
    /// SBI calls, such as for the timer, an IPI or the log. Old firmware does not count them.
    pub sbi_calls: Option<u64>,
    /// Other traps that the firmware took for it, such as misaligned accesses.
    pub emulations: Option<u64>,
    /// Accesses by its own devices that an IOMMU or IOPMP has blocked, unless they came too fast.
    pub dma_faults: u64,
    /// For a VM guest: exits to the hypervisor, since its last start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exits: Option<u64>,
}

/// How a VM guest's memory is backed. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Backing {
    /// What the cluster always keeps for it.
    pub minimum: u64,
    /// What the cluster keeps for it now.
    pub allowance: u64,
    /// What it holds of that.
    pub held: u64,
    /// What its balloon has given up.
    pub ballooned: u64,
    /// What it has never touched.
    pub untouched: u64,
    /// Of how many physically contiguous runs its memory consists.
    pub extents: u32,
    /// Exits to the hypervisor since its last start.
    #[serde(skip)]
    pub exits: u64,
}

impl Guest {
    /// Its totals.
    pub fn counters(&self, board: &Board) -> Result<Counters> {
        let counts_calls = board.has(FEATURE_CALL_COUNT);
        let (_pinned, page) = (self.pin()?, self.page()?);
        Ok(Counters {
            traps: page.word(offset_of!(GuestPage, traps)),
            sbi_calls: counts_calls.then(|| page.word(offset_of!(GuestPage, calls))),
            emulations: counts_calls.then(|| page.word(offset_of!(GuestPage, emulations))),
            doorbells: page.word(offset_of!(GuestPage, doorbells)),
            interrupts: page.word(offset_of!(GuestPage, interrupts)),
            sync_accesses: page.word(offset_of!(GuestPage, sync_accesses)),
            sync_timeouts: page.word(offset_of!(GuestPage, sync_timeouts)),
            dma_faults: page.word(offset_of!(GuestPage, dma_faults)),
            exits: self.backing().map(|backing| backing.exits),
        })
    }

    /// How its memory is backed, if it is a VM guest.
    pub fn backing(&self) -> Option<Backing> {
        let usage = self.ask(Usage::default()).ok()?;
        let bytes = |pages: u32| u64::from(pages) * VM_PAGE_SIZE;
        Some(Backing {
            minimum: bytes(usage.minimum),
            allowance: bytes(usage.allowance),
            held: bytes(usage.held),
            ballooned: bytes(usage.holes),
            untouched: bytes(usage.lazy),
            extents: usage.extents,
            exits: usage.exits,
        })
    }
}
