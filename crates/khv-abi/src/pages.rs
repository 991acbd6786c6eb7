//! The control region: memory that the firmware and the root share, and no guest can write.
//!
//! Guest N's block starts at `(N - 1) * BLOCK_SIZE`. The module zeroes it before it creates the
//! guest. The firmware takes no address, length or index from it.

use core::sync::atomic::{AtomicU32, AtomicU64};

/// Size of the control region.
pub const CONTROL_SIZE: u64 = 0x140_0000;
/// Size of one guest's block.
pub const BLOCK_SIZE: u64 = 0x10_0000;
/// Offset in a block of the [`GuestPage`].
pub const BLOCK_GUEST_PAGE: u64 = 0;
/// Offset in a block of the module's [`Records`](crate::records::Records), which end before the held harts.
pub const BLOCK_RECORDS: u64 = 0x1000;
/// Offset in a block of a [`HeldHart`] for each of the guest's harts.
pub const BLOCK_HELD: u64 = 0x1_8000;
/// Offset in a block of a [`HartRecord`] for each of the guest's harts.
pub const BLOCK_HARTS: u64 = 0x1_d000;
/// Offset in a block of the ring of what the firmware's 16550 has sent, unless that goes to the log.
pub const BLOCK_SERIAL: u64 = 0x2_0000;
/// Offset in a block of the log ring.
pub const BLOCK_LOG: u64 = 0x4_0000;
/// Offset in a block of slot 0's pages.
pub const BLOCK_SLOTS: u64 = 0x8_0000;

/// Offset in the control region, after the blocks, of the second address of guest 1's PLIC. There a
/// bare-metal guest that is not sealed reads its enable bits, thresholds and claims with no trap.
pub const MIRRORS: u64 = 0x100_0000;
/// From one guest's mirror to the next one's. It is also the size of a PLIC's contexts.
pub const MIRROR_STRIDE: u64 = 0x2_0000;
/// Offset in a PLIC of the page of enable bits.
pub const MIRROR_ENABLES: u64 = 0x2000;
/// Offset in a PLIC of the contexts.
pub const MIRROR_CONTEXTS: u64 = 0x20_0000;

/// Offset in the control region of a [`ChannelRecord`](crate::records::ChannelRecord) for each
/// channel. It lies between the pages of the mirrors, so no guest can read it.
pub const CHANNEL_RECORDS: u64 = 0x101_0000;

/// Size of the log ring. Byte N of the log is at `N % LOG_SIZE`.
pub const LOG_SIZE: u64 = 0x4_0000;
/// Size of the 16550's ring, which is read like the log's.
pub const SERIAL_SIZE: u64 = 0x2_0000;
/// The firmware writes at most this far ahead of `log_head`, so a reader of a running guest's log
/// copies, reads `log_head` again, and drops what lies before `log_head + LOG_CHUNK - LOG_SIZE`.
pub const LOG_CHUNK: u64 = 256;

/// Size of a slot's pages, which begin with a [`SlotPage`].
pub const SLOT_SIZE: u64 = 0x8000;
/// From this offset on, a slot's pages are the daemon's, for what must survive it.
pub const SLOT_DAEMON_STATE: u64 = 0x100;

/// A guest's counters, and its side of the doorbell.
#[repr(C)]
#[derive(Debug, Default)]
pub struct GuestPage {
    /// Accesses to the device window, by fault or by SBI call.
    pub traps: AtomicU64,
    /// Times the doorbell rang for a device of this guest.
    pub doorbells: AtomicU64,
    /// Interrupts that the root injected.
    pub interrupts: AtomicU64,
    /// Accesses that waited for a daemon.
    pub sync_accesses: AtomicU64,
    /// Synchronous accesses that no daemon answered in time.
    pub sync_timeouts: AtomicU64,
    /// Bytes written to the log so far. Stored with release order, after the bytes.
    pub log_head: AtomicU64,
    /// Why the doorbell rang: bit N for slot N, and [`PENDING_STATE`]. The module clears it.
    pub pending: AtomicU64,
    /// While the guest is stopped: `pc`, then `x1` to `x31`, of the hart that ended it, or of its
    /// hart 0 if the root did.
    pub last_registers: [AtomicU64; 32],
    /// That hart's `satp`.
    pub last_satp: AtomicU64,
    /// Accesses by the guest's devices that an IOMMU or IOPMP has blocked and recorded.
    pub dma_faults: AtomicU64,
    /// The address of the last.
    pub dma_fault_address: AtomicU64,
    /// With `FEATURE_CALL_COUNT`: SBI calls that reached the firmware, but for those in `traps`.
    pub calls: AtomicU64,
    /// With `FEATURE_CALL_COUNT`: other exceptions that the firmware took for the guest, such as
    /// misaligned accesses and instructions that the hart lacks.
    pub emulations: AtomicU64,
    /// The `FEATURE_` bits of the module that made the guest, for its daemons.
    pub features: AtomicU64,
    /// The guest's `TRAIT_` bits. The firmware takes them at each start.
    pub traits: AtomicU64,
    /// The root's time at the last start, in nanoseconds since 1970. The guest's clock goes on from it.
    pub date: AtomicU64,
    /// Bytes written to the 16550's ring so far. Stored with release order, after the bytes.
    pub serial_head: AtomicU64,
    /// The watchdog's time in milliseconds, or 0. The firmware takes it at each start.
    pub watchdog: AtomicU64,
    /// 1 if the watchdog has ended the last run.
    pub bitten: AtomicU64,
    /// For its daemons: the guest's address of each hart's interrupt file, or 0.
    pub files: [AtomicU64; 32],
}

/// Where one hart was when its guest stopped. A sealed guest leaves none.
#[repr(C)]
#[derive(Debug, Default)]
pub struct HartRecord {
    /// [`HART_RAN`] or [`HART_ENDED`], or 0 if the hart did not run then.
    pub role: AtomicU64,
    /// `pc`, then `x1` to `x31`.
    pub registers: [AtomicU64; 32],
    /// `satp`. A VM guest's registers are its own, and not its hypervisor's.
    pub satp: AtomicU64,
    /// `stvec`.
    pub stvec: AtomicU64,
    /// `sepc`.
    pub sepc: AtomicU64,
    /// `scause`.
    pub scause: AtomicU64,
    /// `stval`.
    pub stval: AtomicU64,
}

/// A hart that waits in the firmware. When it goes on, it takes `pc`, the integer and the
/// floating-point registers from here.
#[repr(C)]
#[derive(Debug)]
pub struct HeldHart {
    /// Its `role` is not used.
    pub record: HartRecord,
    /// `f0` to `f31`, then `fcsr`.
    pub floats: [AtomicU64; 33],
    /// `sstatus`.
    pub sstatus: AtomicU64,
    /// `sscratch`.
    pub sscratch: AtomicU64,
    /// 1 in supervisor mode, and 0 in user mode.
    pub mode: AtomicU64,
    /// 1 if an `ebreak` has brought it here.
    pub broke: AtomicU64,
    /// Set by the root: that `ebreak` was the guest's own, so the guest takes its trap.
    pub deliver: AtomicU64,
    /// Set by the root: the hart goes on with `sie` at 0, until it is next told to hold or go on.
    pub mute: AtomicU64,
}

/// `HartRecord::role`: the hart was running.
pub const HART_RAN: u64 = 1;
/// `HartRecord::role`: the hart ended the guest. If the root did, this is hart 0's.
pub const HART_ENDED: u64 = 2;

/// Bit of `GuestPage::pending`: the guest has stopped, or one of its harts is held.
pub const PENDING_STATE: u64 = 0x8000_0000;
/// Bit of `GuestPage::pending`: a hart of this VM guest waits for a lazy page.
pub const PENDING_PAGES: u64 = 0x4000_0000;
/// Bit of `GuestPage::pending`: the guest has rung the root on one of its channels.
pub const PENDING_CHANNELS: u64 = 0x2000_0000;

/// What the firmware and a slot's daemon share.
#[repr(C)]
#[derive(Debug)]
pub struct SlotPage {
    /// The notify FIFO. It holds each queue at most once, so it is a set: bit N for queue N.
    ///
    /// The firmware sets a bit, and rings the doorbell only if it was clear. A daemon leaves the bit
    /// set for as long as it drains or polls the queue. Before it sleeps, it clears the bit with a
    /// sequentially consistent operation and looks at the ring once more. It treats [`FIFO_CONTROL`]
    /// likewise, and serves the queues whose bits are set before it answers `request`, unless
    /// their storage is too slow for that.
    pub fifo: AtomicU64,
    /// The latest synchronous access, packed by the `ACCESS_` constants. It is outstanding while
    /// its tag differs from the tag of `reply`.
    pub request: AtomicU64,
    /// The daemon's answer: the request's tag and, for a read, the value. Stored with release order.
    pub reply: AtomicU64,
    /// A `SLOT_` kind. The daemon stores it, with release order, once it is ready to serve. It
    /// outlasts the daemon, so that accesses wait for a successor.
    pub kind: AtomicU32,
    /// The virtio device ID, for listings.
    pub device_id: AtomicU32,
    /// Raised by the firmware when the guest stops, and when it drops a write that no daemon took.
    pub resets: AtomicU32,
    /// When this differs from `resets`, the daemon finishes its I/O, resets the device, and copies
    /// `resets` here. It does so before it answers `request`.
    pub resets_done: AtomicU32,
    /// Writes to QueueNotify.
    pub notifies: AtomicU64,
    /// Interrupts injected for this slot.
    pub interrupts: AtomicU64,
    /// For [`SLOT_SERIAL`]: a count from 1 to 7 in the lowest byte, and that many bytes for the guest
    /// above it. The daemon stores them while this is 0, and injects. The firmware takes them all.
    pub input: AtomicU64,
    /// Set by the module: which of the guest's devices this is, counted from 1 as they came.
    pub arrival: AtomicU32,
    /// With `FEATURE_PCI`: raised before `resets` when the guest stops.
    pub stops: AtomicU32,
    /// For [`SLOT_PCI`]: which page of `WINDOW_BARS` is its BAR, counted from 1; or 0 for none.
    pub bar: AtomicU32,
    /// What each eventfd of `BIND_MESSAGE` does, in `MESSAGE_` bits. With 0 it raises the slot's source.
    pub messages: [AtomicU32; 33],
}

/// The index of the message for a change of configuration. Those before it are the queues'.
pub const MESSAGE_CONFIG: u32 = 32;
/// Bits of a message: the identity to raise.
pub const MESSAGE_IDENTITY: u32 = 0x7ff;
/// From this bit on, a message has the guest's number for the hart whose file gets it, plus 1. With
/// a number beyond the guest's files, it is dropped.
pub const MESSAGE_FILE_SHIFT: u32 = 16;
/// Bit of a message: it is not sent, and gets [`MESSAGE_PENDING`] instead.
pub const MESSAGE_MASKED: u32 = 0x1000;
/// Bit of a message: it was due while it was masked. The daemon sends it when it unmasks it.
pub const MESSAGE_PENDING: u32 = 0x2000;

/// Bit of a [`SLOT_SERIAL`]'s `fifo`: there is new output.
pub const FIFO_OUTPUT: u64 = 1;
/// Bit of a [`SLOT_SERIAL`]'s `fifo`: `input` has been taken.
pub const FIFO_INPUT: u64 = 2;

/// Bit of `SlotPage::fifo`: `request` or `resets` has changed.
pub const FIFO_CONTROL: u64 = 0x1_0000_0000;

/// The slot holds no device. It reads as a virtio-mmio device with ID 0.
pub const SLOT_EMPTY: u32 = 0;
/// A virtio-mmio device. The firmware answers QueueNotify, InterruptStatus and InterruptACK.
pub const SLOT_VIRTIO: u32 = 1;
/// A 16550. Every access is synchronous, and each injection is one edge of its interrupt.
pub const SLOT_UART: u32 = 2;
/// The other end of the firmware's 16550, of which a guest has one. Without `TRAIT_CONSOLE`, the
/// registers are in this slot. With it, the slot reads as empty.
pub const SLOT_SERIAL: u32 = 3;
/// A PCI function. In its BAR, the firmware answers a notify at QueueNotify's offset, and at
/// InterruptStatus's a read that also clears the status.
pub const SLOT_PCI: u32 = 4;
/// An access to a [`SLOT_PCI`]'s 256 bytes of configuration space comes with this added to its offset.
pub const SLOT_PCI_CONFIG: u32 = 0xf00;
/// Where a [`SLOT_PCI`]'s BAR has virtio's device status. A reset there also clears InterruptStatus.
pub const SLOT_PCI_STATUS: u32 = 0x14;

/// Where the register's offset starts, above the value that is written or read. It has 12 bits.
pub const ACCESS_OFFSET_SHIFT: u32 = 32;
/// Where the width in bytes starts. It has 3 bits.
pub const ACCESS_WIDTH_SHIFT: u32 = 44;
/// Set for a write.
pub const ACCESS_WRITE: u64 = 0x8000_0000_0000;
/// Where the tag starts. It has 16 bits, and counts up.
pub const ACCESS_TAG_SHIFT: u32 = 48;
/// How long a hart waits for a daemon. Until that access is answered, the slot then reads as failed.
pub const ACCESS_DEADLINE_MS: u32 = 5000;
/// Set in `SlotPage::reply`, under the old tag, by a daemon that has taken a write up. That may be
/// a reset, which waits for storage, so a hart then waits for [`ACCESS_TAKEN_DEADLINE_MS`] in all,
/// unless its guest is sealed.
pub const ACCESS_TAKEN: u64 = 0x1_0000_0000;
/// How long a hart waits for a write that its daemon has taken up.
pub const ACCESS_TAKEN_DEADLINE_MS: u32 = 30000;

/// A synchronous access, unpacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// Tells this access from the one before.
    pub tag: u16,
    /// Offset into the slot's registers.
    pub offset: u16,
    /// 1, 2 or 4 bytes.
    pub width: u8,
    /// The value, if the access is a write.
    pub written: Option<u32>,
}

impl Access {
    /// Unpacks `SlotPage::request`.
    pub fn unpack(word: u64) -> Self {
        Self {
            tag: (word >> ACCESS_TAG_SHIFT) as u16,
            offset: (word >> ACCESS_OFFSET_SHIFT) as u16 & 0xfff,
            width: (word >> ACCESS_WIDTH_SHIFT) as u8 & 7,
            written: (word & ACCESS_WRITE != 0).then_some(word as u32),
        }
    }

    /// The word that answers this access in `SlotPage::reply`.
    pub fn reply(self, value: u32) -> u64 {
        u64::from(self.tag) << ACCESS_TAG_SHIFT | u64::from(value)
    }
}

const _: () = {
    assert!(size_of::<SlotPage>() as u64 <= SLOT_DAEMON_STATE);
    assert!(
        BLOCK_HARTS + crate::MAX_GUEST_HARTS as u64 * size_of::<HartRecord>() as u64
            <= BLOCK_SERIAL
    );
    assert!(
        BLOCK_HELD + crate::MAX_GUEST_HARTS as u64 * size_of::<HeldHart>() as u64 <= BLOCK_HARTS
    );
    assert!(BLOCK_SERIAL + SERIAL_SIZE == BLOCK_LOG);
    assert!(BLOCK_LOG + LOG_SIZE == BLOCK_SLOTS);
    assert!(BLOCK_SLOTS + crate::MAX_SLOTS as u64 * SLOT_SIZE == BLOCK_SIZE);
    assert!(crate::MAX_GUESTS as u64 * BLOCK_SIZE == MIRRORS);
    assert!(crate::MAX_GUESTS as u64 * MIRROR_STRIDE == MIRROR_CONTEXTS);
    assert!(crate::MAX_GUEST_HARTS as u64 * 0x1000 == MIRROR_STRIDE);
    assert!(MIRRORS + 2 * MIRROR_CONTEXTS == CONTROL_SIZE);
    assert!(MESSAGE_CONFIG == crate::MAX_QUEUES);
    assert!(FIFO_CONTROL == 1 << crate::MAX_QUEUES);
};
