//! Sealed guests, and devices that guests own.

use khv_abi::pages::{BLOCK_LOG, LOG_SIZE};
use khv_board_tests::{Board, Interrupts, Kind, test_both_kinds};

const RTC: &str = "--device /soc/rtc@101000";
const RESET_DEVICE: u64 = 0x10_0000;

test_both_kinds! {
    an_owned_device_interrupts_its_guest_and_then_works_in_the_root_again,
}

#[track_caller]
fn assert_refused(board: &Board, command: &str, words: &str) {
    let refused = board.try_sh(command);
    assert_ne!(refused.status, 0, "{command}");
    assert!(
        refused.stderr.contains(words),
        "{command}: {}",
        refused.stderr
    );
}

/// The checksum of a page as the root's kernel reads it. A read that faults gives zeros.
fn kernel_reads(board: &Board, address: u64) -> String {
    let words = board.sh("od -An -v -tu8 -w56 -j64 -N1120 /proc/kcore");
    let offset = words.lines().find_map(|header| {
        let header: Vec<u64> = header
            .split_whitespace()
            .map(|word| word.parse().unwrap())
            .collect();
        let inside = address
            .checked_sub(header[3])
            .filter(|&inside| inside < header[4]);
        inside
            .filter(|_| header[0] as u32 == 1)
            .map(|inside| header[1] + inside)
    });
    let page = offset.unwrap() / 4096;
    board.sh(&format!(
        "dd if=/proc/kcore bs=4096 skip={page} count=1 2>/dev/null | md5sum"
    ))
}

fn use_the_clock(board: &Board) {
    let taken = "awk '/rtc/ { for (i = 2; $i ~ /^[0-9]+$/; i++) n += $i } END { print n }' /proc/interrupts";
    let before = board.sh(taken);
    assert_eq!(
        board.probe(RTC, "alarms,3,5"),
        "alarm 1\nalarm 2\nalarm 3\n"
    );
    // The root's driver has the registers and the interrupt back.
    // busybox cannot ask the driver for an alarm, so one in the past is set behind its back.
    board.sh(
        "cat /sys/class/rtc/rtc0/since_epoch; cd /sys/bus/platform/drivers/goldfish_rtc
         echo 101000.rtc >unbind; devmem 0x10100c 32 0; devmem 0x101008 32 0; echo 101000.rtc >bind",
    );
    board.wait_until(&format!("[ $({taken}) -gt {} ]", before.trim()));
}

fn an_owned_device_interrupts_its_guest_and_then_works_in_the_root_again(kind: Kind) {
    let board = Board::shared().with_guests(kind, "64M");
    use_the_clock(&board);

    board.create_probe(2, RTC, "idle");
    board.sh("test ! -e /sys/class/rtc/rtc0");
    let create = "khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe";
    assert_refused(&board, &format!("{create} {RTC}"), "guest 2 owns it");
    assert_eq!(
        board.probe("", "touch,0x101000"),
        "touch 0x101000: causes 5 7 1\n"
    );
    board.assert_no_kernel_warning();
}

#[test]
fn a_device_that_may_do_dma_needs_a_trusted_guest() {
    let board = Board::shared();
    let create = "khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe --device";
    assert_refused(&board, &format!("{create} /soc/nothing"), "no such node");
    assert_refused(
        &board,
        &format!("{create} /soc/virtio_mmio@10001000"),
        "DMA",
    );
    assert_eq!(board.sh("nproc"), "4\n");
    board.sh(&format!("{create} /soc/virtio_mmio@10001000 --trusted"));
}

#[test]
fn a_sealed_guest_is_measured_served_through_its_shared_memory_and_scrubbed() {
    let board = Board::shared();
    let digest = |scenarios| {
        board.create_probe(1, "--sealed", scenarios);
        board.serve(1, "khv-rng");
        assert_eq!(board.sh("khv start 1; khv wait 1; khv logs 1"), "ordered\n");
        let private = board.read_memory(board.layout().pool.start, 14 << 20);
        assert!(private.iter().all(|&byte| byte == 0));
        board.json("khv show 1 --json; khv destroy 1")["digest"].take()
    };
    let first = digest("ordered,5");
    assert_eq!(first.as_str().unwrap().len(), 64);
    assert_eq!(digest("ordered,5"), first);
    assert_ne!(digest("ordered,6"), first);
    board.assert_no_kernel_warning();
}

/// Runs a sealed guest on its own clock's alarms, tries what the root can, and ends the root.
fn outlast_the_root(board: &Board, end: &str, last_words: &str) {
    let base = board.layout().pool.start;
    let zeros = board.sh("head -c 4096 /dev/zero | md5sum");
    board.create_probe(1, &format!("--sealed --harts 2 {RTC}"), "alarms,1000000,50");
    assert_ne!(kernel_reads(board, base), zeros);
    board.sh("khv start 1");
    board.wait_for_log(1, "alarm 1");

    assert_eq!(kernel_reads(board, base), zeros);
    for command in [
        "stop --force 1",
        "destroy 1",
        "resize 1 --harts 1",
        "dump 1 core",
    ] {
        assert_refused(board, &format!("khv {command}"), "sealed");
    }
    assert_ne!(
        board
            .try_sh(&format!("devmem {RESET_DEVICE:#x} 32 0x7777"))
            .status,
        0
    );
    // A hart that comes back to the root is shut out as well.
    board.sh("khv harts --pool 1; khv harts --pool 0");
    for cpu in board
        .sh("awk '/^processor/ { print $3 }' /proc/cpuinfo")
        .lines()
    {
        let write = format!("taskset -c {cpu} devmem {RESET_DEVICE:#x} 32 0x7777");
        assert_ne!(board.try_sh(&write).status, 0);
    }

    board.spawn(end);
    khv_rig::wait_until("the root to end", || {
        board.serial_log().contains(last_words)
    });
    let alarms = || {
        let log = board.read_memory(board.layout().control.start + BLOCK_LOG, LOG_SIZE as usize);
        String::from_utf8_lossy(&log).matches("alarm").count()
    };
    let before = alarms();
    khv_rig::wait_until("forty more alarms", || alarms() >= before + 40);
    assert_eq!(board.serial_log().matches("OpenSBI v").count(), 1);
}

#[test]
fn the_root_cannot_read_stop_or_reset_a_sealed_guest() {
    let board = Board::builder().boot();
    outlast_the_root(&board, "reboot -f", "Restarting system");
}

#[test]
fn on_a_plain_plic_too_a_sealed_guest_keeps_its_device_through_the_roots_panic() {
    let board = Board::builder().interrupts(Interrupts::Plic).boot();
    use_the_clock(&board);
    outlast_the_root(&board, "echo c >/proc/sysrq-trigger", "Kernel panic");
}
