//! KHV's SBI extension. The function number goes in `a6`, and the arguments from `a0` on.

/// The extension ID: the experimental range, and "KHV".
pub const SBI_EXTENSION: u32 = 0x084B_4856;

/// Anyone: `version() -> ABI_VERSION`.
pub const SBI_VERSION: u32 = 0x00;
/// Anyone: `features() -> FEATURE_ bits`. Firmware that lacks this call has none.
pub const SBI_FEATURES: u32 = 0x01;

/// Root: `probe() -> PMP entries that a partition can use`. Fails if no guest can be run.
pub const SBI_PROBE: u32 = 0x10;
/// Root: `hart_move(hart, from, to)` changes whom a hart is kept for: a guest's number,
/// [`KEEPER_POOL`] or [`KEEPER_ROOT`]. A hart leaves the root, and returns to it, stopped.
pub const SBI_HART_MOVE: u32 = 0x11;
/// Root: `hart_state(hart) -> place | runs << 8 | reserved_for << 16`, where place is a `HART_`
/// constant and the others are guest numbers or 0.
pub const SBI_HART_STATE: u32 = 0x12;
/// Root: `requester_return(rrid)` lets a requester that no guest has reach the root's memory again.
pub const SBI_REQUESTER_RETURN: u32 = 0x13;
/// Root: `collect_dma_fault()` moves the IOPMP's record of a violation into its guest's counters.
pub const SBI_COLLECT_DMA_FAULT: u32 = 0x14;
/// Root: `layout(list, index, part) -> base or size` of a range in one of the `LIST_` lists. `part`
/// is 0 for the base and 1 for the size. Beyond the list's end, both are 0.
pub const SBI_LAYOUT: u32 = 0x15;
/// Root: `ring_by_ipi(hart)` has the doorbell raise this hart's supervisor software interrupt.
/// A number that is no hart's undoes that.
pub const SBI_RING_BY_IPI: u32 = 0x16;
/// Root, with `FEATURE_IMSIC`: `ring_by_message(file, identity)` has the doorbell send this MSI to
/// one of the root's harts. `ring_by_ipi` undoes that.
pub const SBI_RING_BY_MESSAGE: u32 = 0x17;

/// Root: `partition_add(partition, base, size)` adds a range of the pool to a partition.
/// Guest N's own partition is number N, and cluster N's is `MAX_GUESTS + N`.
pub const SBI_PARTITION_ADD: u32 = 0x20;
/// Root: `partition_clear(partition)` empties a partition that no guest lives in.
pub const SBI_PARTITION_CLEAR: u32 = 0x21;

/// Root: `guest_create(guest, partition)`.
pub const SBI_GUEST_CREATE: u32 = 0x30;
/// Root: `guest_limit(guest, most_harts, flags)`.
pub const SBI_GUEST_LIMIT: u32 = 0x31;
/// Root: `guest_start(guest, entry, argument)` starts the guest's hart 0.
pub const SBI_GUEST_START: u32 = 0x32;
/// Root: `guest_stop(guest)` tells every hart of the guest to leave it, and returns at once.
pub const SBI_GUEST_STOP: u32 = 0x33;
/// Root: `guest_destroy(guest)`.
pub const SBI_GUEST_DESTROY: u32 = 0x34;
/// Root: `guest_state(guest) -> state | stop_reason << 8`.
pub const SBI_GUEST_STATE: u32 = 0x35;
/// Root: `guest_inject(guest, source, bits)` raises an interrupt. For a slot's source, `bits` are
/// added to its InterruptStatus.
pub const SBI_GUEST_INJECT: u32 = 0x36;
/// Root: `guest_kick(guest)` raises the supervisor software interrupt on each hart of a VM guest.
pub const SBI_GUEST_KICK: u32 = 0x37;
/// Root: `guest_seal(guest, shared_size)` has each start of a bare-metal guest shut the root out of
/// all its memory but the last `shared_size` bytes.
pub const SBI_GUEST_SEAL: u32 = 0x38;
/// Root: `guest_digest(guest, word) -> 32 bits` of the SHA-256 of what a sealed guest last started as.
pub const SBI_GUEST_DIGEST: u32 = 0x39;
/// Root: `guest_add_registers(guest, base, size)` opens a device's registers to the guest.
pub const SBI_GUEST_ADD_REGISTERS: u32 = 0x3a;
/// Root: `guest_add_interrupt(guest, irq, trigger) -> source` takes an interrupt of the board's
/// controller for the guest. `trigger` is as in the device tree.
pub const SBI_GUEST_ADD_INTERRUPT: u32 = 0x3b;
/// Root: `guest_add_requester(guest, rrid)` has the IOPMP confine a requester to the guest's memory.
pub const SBI_GUEST_ADD_REQUESTER: u32 = 0x3c;
/// Root: `guest_hold(guest, harts, catch_breaks)` has these harts of a running guest wait in the
/// firmware, and the others go on. With `catch_breaks`, an `ebreak` holds them all.
pub const SBI_GUEST_HOLD: u32 = 0x3d;
/// Root: `guest_held(guest, part)` gives for part 0 the harts that are to wait, and for part 1
/// `those that do | those that have started << 32`.
pub const SBI_GUEST_HELD: u32 = 0x3e;
/// Root: `guest_files(guest, index) -> address` of the interrupt file of one of the guest's harts,
/// or 0. With [`FILES_GIVE`] as the index, it gives the guest the files of its reserved harts.
pub const SBI_GUEST_FILES: u32 = 0x3f;

/// Root: `channel_create(channel, base, size)` makes a channel of a free range of the pool.
pub const SBI_CHANNEL_CREATE: u32 = 0x40;
/// Root: `channel_destroy(channel)` removes a channel that no guest is a member of.
pub const SBI_CHANNEL_DESTROY: u32 = 0x41;
/// Root: `channel_join(channel, guest, read_only)` makes a guest that does not run a member.
pub const SBI_CHANNEL_JOIN: u32 = 0x42;
/// Root: `channel_access(channel, register, value) -> value` uses one of the root's registers.
pub const SBI_CHANNEL_ACCESS: u32 = 0x43;

/// Guest: `io_read(offset, width) -> value`, like a load from the device window.
pub const SBI_IO_READ: u32 = 0x100;
/// Guest: `io_write(offset, width, value)`, like a store to the device window.
pub const SBI_IO_WRITE: u32 = 0x101;
/// Hypervisor: `want_pages()` rings the doorbell, for a hart that waits for a lazy page.
pub const SBI_WANT_PAGES: u32 = 0x102;
/// Sealed guest: `own_digest(word) -> 32 bits`, as `guest_digest`.
pub const SBI_OWN_DIGEST: u32 = 0x103;
/// Guest: `pet()` starts its watchdog, or gives it the whole of its time again.
pub const SBI_PET: u32 = 0x110;

/// For `layout`: the control region.
pub const LIST_CONTROL: u32 = 0;
/// For `layout`: the pool.
pub const LIST_POOL: u32 = 1;
/// For `layout`: the registers that the root cannot write while a sealed guest runs.
pub const LIST_GUARDED: u32 = 2;
/// For `layout`: the second views of memory, which are closed to the root for good.
pub const LIST_ALIASES: u32 = 3;
/// For `layout`: the register that the firmware writes to ring the doorbell.
pub const LIST_DOORBELL: u32 = 4;

/// For `guest_files`.
pub const FILES_GIVE: u32 = 0xff;

/// Flag of `guest_limit`: keep the very same harts reserved, not merely as many.
pub const LIMIT_PINNED: u32 = 1;

/// For `hart_move`: the hart is spare, for whichever guest starts it.
pub const KEEPER_POOL: u32 = 0;
/// For `hart_move`: the hart is the root's.
pub const KEEPER_ROOT: u32 = 0xff;

/// The board has no such hart.
pub const HART_ABSENT: u32 = 0;
/// The hart cannot be lent: it has no S-mode or no PMP, or the root does not know it.
pub const HART_UNUSABLE: u32 = 1;
/// The hart is the root's.
pub const HART_ROOT: u32 = 2;
/// The hart is lent, and waits. It is spare unless it is reserved for a guest.
pub const HART_PARKED: u32 = 3;
/// The hart runs a guest.
pub const HART_GUEST: u32 = 4;
