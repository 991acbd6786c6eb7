//! A guest touches only what it was given, and neither it nor the root can bring the other down.

use khv_abi::pages::{
    BLOCK_LOG, BLOCK_SIZE, BLOCK_SLOTS, LOG_SIZE, MIRROR_CONTEXTS, MIRROR_STRIDE, MIRRORS,
};
use khv_board_tests::{Board, Kind, test_both_kinds};

const FIRMWARE: u64 = 0x8000_0000;
const ROOT_KERNEL: u64 = 0x8020_0000;
/// The reset device, the RTC, the CLINT, the root's APLIC, its UART and a virtio transport.
const DEVICES: [u64; 6] = [
    0x10_0000,
    0x10_1000,
    0x200_0000,
    0xd00_1cdc,
    0x1000_0000,
    0x1000_1000,
];
const MIB: u64 = 1 << 20;

test_both_kinds! {
    root_memory_firmware_and_devices_fault,
    a_guest_reaches_no_other_guests_memory_log_slots_or_interrupts,
    every_sbi_call_outside_the_allow_list_is_refused,
    a_new_guest_finds_nothing_of_the_previous_owner,
    signals_to_harts_that_come_and_go_reach_only_the_callers_own,
    of_two_guests_that_start_one_spare_hart_one_wins,
    a_guest_that_spins_with_interrupts_off_can_be_stopped,
    the_root_keeps_running_after_a_guest_panics,
}

/// Has the vector and hypervisor extensions, so that there are more registers to leak.
fn board() -> Board {
    Board::builder().harts(5).cpu("rv64,v=true").shared()
}

/// Asserts that a read, a write and a jump raise access faults at each address.
fn assert_out_of_reach(board: &Board, id: u32, flags: &str, addresses: &[u64]) {
    let list: String = addresses.iter().map(|at| format!(",{at:#x}")).collect();
    board.create_probe(id, flags, &format!("touch{list}"));
    let expected: String = addresses
        .iter()
        .map(|at| format!("touch {at:#x}: causes 5 7 1\n"))
        .collect();
    assert_eq!(board.finish_probe(id), expected);
}

fn root_memory_firmware_and_devices_fault(kind: Kind) {
    let board = board().with_guests(kind, "64M");
    let mut addresses = vec![0xa000_0000, board.layout().pool.end - 4];
    addresses.extend(DEVICES);
    addresses.extend(match kind {
        Kind::BareMetal => [FIRMWARE, FIRMWARE + 0x4_0000, ROOT_KERNEL],
        // It has its own memory at those addresses. The hypervisor is at the cluster's start.
        Kind::Vm => [FIRMWARE - 4, FIRMWARE + 16 * MIB, board.layout().pool.start],
    });
    assert_out_of_reach(&board, 1, "", &addresses);
    board.assert_no_kernel_warning();
}

#[test]
fn the_fence_is_exact_for_any_multiple_of_2_mib() {
    let board = board();
    let start = board.layout().pool.start.next_multiple_of(64 * MIB);
    // Naturally aligned, which takes one PMP entry, and not, which takes two.
    for (base, size) in [(start, 16 * MIB), (start + 2 * MIB, 22 * MIB)] {
        let flags = format!("--memory {size} --memory-base {base:#x}");
        assert_out_of_reach(&board, 1, &flags, &[base - 4, base + size]);
        // That scenario reads and writes every word inside.
        assert!(board.probe(&flags, "leftovers").contains("memory 0x0\n"));
    }
}

fn a_guest_reaches_no_other_guests_memory_log_slots_or_interrupts(kind: Kind) {
    let board = board().with_guests(kind, "64M");
    let control = board.layout().control.start;
    // The first guest is at the pool's start, or after the hypervisor's share of its cluster.
    let base = board.layout().pool.start + 2 * MIB;
    board.create_probe(9, "", "idle slots");
    board.serve(9, "khv-rng");
    board.sh("khv start 9");
    board.wait_for_log(9, "idle");

    let block = control + 8 * BLOCK_SIZE;
    let claims = control + MIRRORS + 8 * MIRROR_STRIDE + MIRROR_CONTEXTS + 4;
    let others = [base, block, block + BLOCK_LOG, block + BLOCK_SLOTS, claims];
    assert_out_of_reach(&board, 1, "", &others);
    // Its own window shows no device, and what it writes there goes nowhere.
    let log = board.probe("--harts 2", "slots burst,100 signals,10 calls");
    assert!(!log.contains("device"), "{log}");
    assert_eq!(board.total(9, "doorbells"), 0);

    let log = board.sh("khv stop 9; khv wait 9; khv logs 9");
    let untouched = "idle\npending 0x0 status 0x0 sip 0x0\nslot 0 device 4\n";
    assert_eq!(log, untouched);
}

fn every_sbi_call_outside_the_allow_list_is_refused(kind: Kind) {
    let board = board().with_guests(kind, "64M");
    board.create_probe(2, "", "idle");
    board.sh("khv start 2");
    assert_eq!(board.probe("", "calls"), "refused 844 calls\n");
    assert_eq!(board.state(2), "running");
}

#[test]
fn a_linux_guest_that_touches_the_roots_memory_gets_a_signal_and_carries_on() {
    let board = board();
    let script = format!(
        "for at in {FIRMWARE:#x} {ROOT_KERNEL:#x} {:#x}; do
             devmem $at 2>/dev/null || echo read refused
             devmem $at 32 0x5555 2>/dev/null || echo write refused
         done",
        DEVICES[0]
    );
    let output = board.guest(1).run(&script);
    assert_eq!(output.matches("read refused").count(), 3, "{output}");
    assert_eq!(output.matches("write refused").count(), 3, "{output}");
}

fn a_new_guest_finds_nothing_of_the_previous_owner(kind: Kind) {
    let board = board().with_guests(kind, "64M");
    // First straight from the root, then from a guest that filled everything, then by way of the root.
    board.sh("khv harts --pool 1");
    let first = board.probe("", "leftovers");
    assert_eq!(board.probe("", "leftovers"), first);
    board.sh("khv harts --pool 0");
    assert_eq!(board.probe("", "leftovers"), first);

    for line in first.lines() {
        let (name, value) = line.split_once(' ').unwrap();
        let expected = match name {
            "stimecmp" | "vstimecmp" => "0xffffffffffffffff",
            "scounteren" => "0x7",
            "hstatus" => "0x200000000",
            _ => "0x0",
        };
        assert_eq!(value, expected, "{name}");
    }
    for name in ["integer", "float", "vector", "sscratch", "memory"] {
        assert!(first.contains(name), "{name} was not looked at");
    }
    assert_eq!(first.contains("vsatp"), kind == Kind::BareMetal);
}

/// On a board of its own, as the extension slows every jump of the emulator down.
#[test]
fn a_new_guest_finds_no_control_transfer_records_set_up() {
    let cpu = "rv64,smctr=true,ssctr=true,sscsrind=true,smcsrind=true";
    let board = Board::builder().harts(2).cpu(cpu).boot();
    board.sh("khv harts --pool 1");
    board.probe("", "leftovers");
    let found = board.probe("", "leftovers");
    assert!(
        found.contains("sctrctl 0x0\nsctrstatus 0x0\nsctrdepth 0x0\n"),
        "{found}"
    );
}

#[test]
fn a_destroyed_guests_memory_is_zeroed() {
    let board = board();
    let base = board.layout().pool.start;
    board.probe(&format!("--memory-base {base:#x}"), "leftovers");
    let memory = board.read_memory(base, 16 << 20);
    assert!(memory.iter().all(|&byte| byte == 0));
}

fn signals_to_harts_that_come_and_go_reach_only_the_callers_own(kind: Kind) {
    let board = board().with_guests(kind, "64M");
    board.create_probe(2, "", "idle slots");
    board.sh("khv start 2");
    assert_eq!(board.probe("--harts 2", "signals,100"), "signalled 100\n");
    let log = board.sh("khv stop 2; khv wait 2; khv logs 2");
    assert!(log.ends_with("sip 0x0\n"), "{log}");
}

fn of_two_guests_that_start_one_spare_hart_one_wins(kind: Kind) {
    let board = board().with_guests(kind, "64M");
    board.create_probe(1, "--max-harts 2", "contend,50,1");
    board.create_probe(2, "--max-harts 2", "contend,1000000000,2");
    board.sh("khv harts --pool 1; khv start 2");
    assert_eq!(board.finish_probe(1), "contended\n");
    assert_eq!(board.state(2), "running");
    board.sh("khv destroy 2; khv harts --pool 0");
}

fn a_guest_that_spins_with_interrupts_off_can_be_stopped(kind: Kind) {
    let board = board().with_guests(kind, "64M");
    board.create_probe(1, "--harts 2", "spin");
    board.sh("khv start 1");
    board.wait_for_log(1, "spinning on 2 harts");
    assert_eq!(board.sh("khv stop --force 1; khv destroy 1; nproc"), "5\n");
}

fn the_root_keeps_running_after_a_guest_panics(kind: Kind) {
    let board = board().with_guests(kind, "300M");
    let guest = board.guest(1).harts(2).start("echo c >/proc/sysrq-trigger");
    let ended = board.try_sh("khv wait 1");
    assert!(ended.stderr.contains("crash"), "{}", ended.stderr);
    assert!(guest.log().contains("Kernel panic"));
    guest.destroy();
    assert_eq!(board.sh("nproc"), "5\n");
    board.assert_no_kernel_warning();
}

#[test]
fn a_guest_keeps_running_after_the_root_panics_whichever_kind_it_is() {
    let board = Board::builder().harts(5).append("panic=0").boot();
    board.sh("khv cluster create vms --memory 300M");
    let guests = [(1, Kind::BareMetal), (2, Kind::Vm)].map(|(id, kind)| {
        let guest = board.guest(id).harts(2).memory("128M").flags(kind.flags());
        (guest.daemon("khv-rng")).start("while sleep 0.1; do taskset 2 echo tick; done")
    });
    guests.iter().for_each(|guest| guest.wait_for_log("tick"));

    board.spawn("echo c >/proc/sysrq-trigger");
    khv_rig::wait_until("the root to panic", || {
        board.serial_log().contains("end Kernel panic")
    });
    let ticks = |index: u64| {
        let block = board.layout().control.start + index * BLOCK_SIZE;
        let log = board.read_memory(block + BLOCK_LOG, LOG_SIZE as usize);
        String::from_utf8_lossy(&log).matches("tick").count()
    };
    for (index, at_panic) in [0, 1].map(|index| (index, ticks(index))) {
        khv_rig::wait_until("twenty more ticks", || ticks(index) >= at_panic + 20);
    }
}
