//! A root that is replaced under its guests.

use std::mem::offset_of;

use khv_abi::pages::{BLOCK_RECORDS, GuestPage};
use khv_abi::records::{RECORDS_VERSION, Records};
use khv_board_tests::{Board, Builder};
use xtask::kernel::Kernel;
use xtask::workspace::Workspace;

/// Each round writes a block, and checks the one of the round before.
const LINUX_SCRIPT: &str = r#"set -e; round=0
    block() { yes "round $1" | head -c 4096; }
    block 0 | dd of=/dev/vda bs=4k oflag=direct iflag=fullblock 2>/dev/null
    while :; do
        last=$round; round=$((round + 1))
        block $round | dd of=/dev/vda bs=4k seek=$((round % 256)) oflag=direct iflag=fullblock 2>/dev/null
        block $last >/tmp/expected
        dd if=/dev/vda bs=4k skip=$((last % 256)) count=1 iflag=direct 2>/dev/null | cmp - /tmp/expected
        echo verified $round; sleep 0.2
    done"#;

/// Waits until guests 1 and 2 have each reported more checked I/O, twice.
fn await_io(board: &Board) {
    board.sh(
        "for id in 1 2; do
             rounds() { khv logs $id | grep -c verified || true; }
             wanted=$(($(rounds) + 2))
             while [ $(rounds) -lt $wanted ]; do khv list | grep -q \"^$id .* running\"; sleep 0.1; done
         done",
    );
}

/// Each kernel numbers the CPUs anew, beginning with the hart that it boots on.
fn inventory_without_cpu_numbers(board: &Board) -> String {
    let line = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [hart, _cpu, "root"] => format!("{hart} root\n"),
        _ => format!("{line}\n"),
    };
    board.inventory().lines().map(line).collect()
}

/// Makes guest 1's records look as if a module of another release had written them.
fn set_records_version(board: &Board, version: u32) {
    let at = board.layout().control.start + BLOCK_RECORDS + offset_of!(Records, version) as u64;
    assert_eq!(board.read_memory(at, 4), RECORDS_VERSION.to_le_bytes());
    let (kernel, workspace) = (Kernel::riscv().unwrap(), Workspace::load().unwrap());
    let intruder = kernel.module(&workspace, "tests/board/intruder", "intruder.ko");
    board.copy_in(intruder.unwrap());
    board.sh(&format!(
        "insmod intruder.ko poke={at:#x} poke_value={version}"
    ));
}

/// `start` starts guest 1 on `1.img`, where it logs `verified` as it goes. The script `stop` ends it.
fn adopts(board: Builder, stop: &str, start: impl FnOnce(&Board)) {
    let board = board.harts(5).append("retain_initrd").boot();
    let empty = inventory_without_cpu_numbers(&board);
    board.sh("truncate -s 1M 1.img 2.img");
    start(&board);
    board.create_probe(2, "--sealed", "disk,1000000,20");
    board.serve(2, "khv-blk --disk 2.img");
    board.sh("khv start 2");
    await_io(&board);
    let guests = "khv list; khv show 2 | grep sealed; khv doctor | grep pool";
    let before = board.sh(guests);
    // A VM guest's page map goes with the root that made it.
    board.sh("khv cluster create vms --memory 64M");
    board.create_probe(3, "--cluster vms", "idle");
    board.sh("khv start 3");
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    let old_root = board.sh(boot_id);

    set_records_version(&board, 0);
    board.sh("kill -KILL $(pidof khv-blk)");
    board.kexec();
    assert_ne!(board.sh(boot_id), old_root);
    assert_eq!(board.serial_log().matches("OpenSBI v").count(), 1);
    assert_eq!(board.sh(guests).replace("(no-daemon)", ""), before);
    assert_eq!(board.sh("nproc"), "3\n");
    board.assert_refused("khv destroy 2", &["sealed"]);

    board.sh("khv-blk --guest 1 --disk 1.img & khv-blk --guest 2 --disk 2.img &");
    await_io(&board);
    let log = board.sh("khv logs 1");
    assert!(!log.contains("error"), "{log}");

    // The new root manages them as the old one did, and gets everything back.
    board.sh(&format!("{stop}; khv destroy 1"));
    // The probe checks what it reads, so this ends it.
    board.sh("await 'dd if=/dev/zero of=2.img bs=1M count=1 conv=notrunc 2>/dev/null; khv list | grep -q crash'");
    board.wait_for_log(2, "was lost");
    board.sh("khv destroy 2");
    assert_eq!(inventory_without_cpu_numbers(&board), empty);
    // The pool, less what an IOMMU's tables take.
    board.probe("--memory 1022M --harts 4", "off");
    board.assert_no_kernel_warning();
}

#[test]
fn after_a_kexec_the_guests_are_adopted_and_their_verified_disk_io_resumes() {
    adopts(Board::builder(), "khv stop --force 1", |board| {
        board.create_probe(1, "", "disk,1000000,20");
        board.serve(1, "khv-blk --disk 1.img");
        board.sh("khv start 1");
    });
}

#[test]
fn a_module_that_finds_a_later_ones_guest_leaves_it_running_and_says_why() {
    let board = Board::builder().append("retain_initrd").boot();
    board.create_probe(1, "", "tick");
    board.sh("khv start 1");
    let later = RECORDS_VERSION + 1;
    set_records_version(&board, later);
    board.kexec();

    let refused = board.try_sh("khv create 2 --memory 2M --kernel /usr/share/khv/tests/probe");
    let cause = format!("records have version {later}");
    assert!(refused.stderr.contains(&cause), "{refused:?}");
    let log_head = board.layout().control.start + offset_of!(GuestPage, log_head) as u64;
    let before = board.read_memory(log_head, 8);
    khv_rig::wait_until("the guest to log", || {
        board.read_memory(log_head, 8) != before
    });
    board.assert_no_kernel_warning();
}

#[test]
#[ignore = "a soak"]
fn soak_after_a_kexec_a_linux_guest_is_adopted_and_stops_when_it_is_asked() {
    adopts(
        Board::builder(),
        "khv stop 1 --timeout 100; khv wait 1",
        |board| {
            let linux = board.guest(1).memory("128M").daemon("khv-blk --disk 1.img");
            linux.start(LINUX_SCRIPT);
        },
    );
}

#[test]
#[ignore = "a soak"]
fn soak_after_a_kexec_a_guests_messages_reach_its_interrupt_files_again() {
    adopts(
        Board::builder().imsics(),
        "khv stop 1 --timeout 100; khv wait 1",
        |board| {
            let linux = board
                .guest(1)
                .memory("128M")
                .flags("--hart-ids 4 --transport pci");
            linux.daemon("khv-blk --disk 1.img").start(LINUX_SCRIPT);
        },
    );
}
