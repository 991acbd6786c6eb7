//! The requests of `/dev/khvN` that pause and debug a guest. They need `FEATURE_DEBUGGING`.
//!
//! Sets of harts have the guest's own numbers here.

use crate::refusal::Refusal;

/// `mmap` offset of a `HeldHart` for each of the guest's harts.
pub const MAP_HELD: u64 = 0x1_0000_0001_8000;
/// Most breakpoints in a guest's memory.
pub const MAX_BREAKPOINTS: usize = 256;
/// What a breakpoint is in memory: `c.ebreak`, over the first half of an instruction.
pub const BREAKPOINT: u16 = 0x9002;

/// `/dev/khvN`: tells these harts of a running guest to wait in the firmware, and lets the others go
/// on. It returns at once. The node becomes readable as each hart arrives.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Hold {
    /// Out.
    pub refusal: Refusal,
    /// The harts, also those that have yet to start.
    pub harts: u64,
}

/// `/dev/khvN`: tells how far a [`Hold`] has got.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Held {
    /// Out: the harts that are to wait. A breakpoint makes that all of them.
    pub asked: u32,
    /// Out: those that do.
    pub held: u32,
    /// Out: those that have started, whether or not they wait.
    pub running: u32,
    /// Out: 1 if a file is the guest's debugger.
    pub debugged: u32,
}

/// `/dev/khvN`: makes this file the debugger of the guest's current run, and says what to undo.
///
/// When the file is closed, however that happens, the module puts back each of these instructions
/// that is still a [`BREAKPOINT`], and lets every hart go on.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Debugger {
    /// Out.
    pub refusal: Refusal,
    /// 1 if, from the next [`Hold`] on, an `ebreak` is to hold every hart and not trap in the guest.
    pub catch_breaks: u32,
    /// How many of `undo` count.
    pub count: u32,
    /// For each breakpoint, its offset in the guest's memory, above the 16 bits that were there.
    pub undo: [u64; MAX_BREAKPOINTS],
}
