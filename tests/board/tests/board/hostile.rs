//! A guest that makes random calls, accesses and rings, beside one that checks its own I/O.

use std::ops::Range;

use khv_board_tests::{Board, Kind, test_both_kinds};

const VERIFIED_IO: &str = "fio --name=verify --filename=/dev/vdb --direct=1 --ioengine=libaio \
    --iodepth=8 --rw=randwrite --bs=16k --size=2M --verify=crc32c --verify_fatal=1 --minimal >/dev/null";

test_both_kinds! {
    a_hostile_guest_harms_nobody_and_can_be_stopped,
}

/// With high-resolution timers, the root complains on the serial port when the host holds QEMU up.
fn board(kind: Kind) -> Board {
    let board = Board::builder().harts(5).cpu("rv64,v=true");
    let board = board.append("highres=off").shared();
    board.with_guests(kind, "300M")
}

/// Guest 2 must be running, and log `verified` again and again.
fn harass(board: &Board, seeds: Range<u32>, steps: u32) {
    board.sh("truncate -s 2M victim.img");
    board.wait_for_log(2, "verified");
    let rounds = || board.sh("khv logs 2").matches("verified").count();
    // Linux may print a line if a CPU is slow to go offline, so that is done beforehand.
    board.sh("khv harts --pool 2");
    let serial = board.serial_log();

    for seed in seeds {
        board.create_probe(1, "--harts 2", &format!("hostile,{seed},{steps}"));
        let daemon = board.serve(1, "khv-blk --disk victim.img 2>/dev/null");
        board.sh("khv start 1");
        board.wait_until(
            "khv logs 1 | grep -aq 'hostile: spinning' || ! khv list | grep -q '^1 .* running'",
        );
        assert_eq!(board.state(1), "running", "seed {seed}");

        // The neighbour gets on, under the flood.
        let before = rounds();
        board.wait_until(&format!(
            "[ $(khv logs 2 | grep -c verified) -gt {before} ]"
        ));
        board.sh(&format!(
            "kill -0 {daemon}; khv stop --force 1; khv destroy 1"
        ));
    }
    assert_eq!(board.state(2), "running");
    assert_eq!(board.serial_log(), serial);
    board.assert_no_kernel_warning();
}

fn a_hostile_guest_harms_nobody_and_can_be_stopped(kind: Kind) {
    let board = board(kind);
    board.create_probe(2, "", "disk,1000000,20");
    board.sh("truncate -s 2M data.img");
    board.serve(2, "khv-blk --disk data.img");
    board.sh("khv start 2");
    harass(&board, 1..2, 3000);
}

#[test]
#[ignore = "a soak"]
fn soak_many_hostile_guests_harm_nobody() {
    for (kind, seeds) in [(Kind::BareMetal, 2..7), (Kind::Vm, 7..12)] {
        let board = board(kind);
        board.sh("copy-rootfs root.img; truncate -s 2M data.img");
        (board.guest(2).append("root=/dev/vda"))
            .daemon("khv-blk --disk root.img")
            .daemon("khv-blk --disk data.img")
            .start(&format!("while {VERIFIED_IO}; do echo verified; done"));
        harass(&board, seeds, 20_000);
    }
}
