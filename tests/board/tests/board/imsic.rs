//! Guests that own their harts' interrupt files.

use khv_board_tests::{Board, Kind, test_both_kinds};

test_both_kinds! {
    linux_signals_its_harts_with_no_trap_and_gets_its_wired_interrupts,
    a_guest_reaches_its_own_files_only_and_finds_them_empty,
}

/// Where the board has hart 0's files. Each hart has two pages of them, and one at M-level.
pub const FILES: u64 = 0x2800_0000;
pub const M_FILES: u64 = 0x2400_0000;
const CLOCK: &str = "--device /soc/rtc@101000";

fn board() -> Board {
    Board::builder().imsics().shared()
}

fn linux_signals_its_harts_with_no_trap_and_gets_its_wired_interrupts(kind: Kind) {
    let board = board().with_guests(kind, "300M");
    let pinned = if kind == Kind::Vm {
        ""
    } else {
        "--hart-ids 1,3"
    };
    board.sh("truncate -s 1M disk.img");
    let script = r#"set -e
        count() { awk "/$1/"' { print $2 + $3 }' /proc/interrupts; }
        await_size() { until grep -qx $1 /sys/block/vda/size; do usleep 100000; done; }
        # Both harts take wired interrupts, the second also after it has been offline.
        echo 0 >/sys/devices/system/cpu/cpu1/online; echo 1 >/sys/devices/system/cpu/cpu1/online
        for cpu in 0 1; do
            for irq in /proc/irq/*/virtio0 /proc/irq/*/101000.rtc; do echo $cpu >${irq%/*}/smp_affinity_list; done
            dd if=/dev/vda of=/dev/null bs=4k count=20 iflag=direct status=none
            # An alarm that is due at once.
            devmem 0x101010 32 1; devmem 0x10100c 32 0; devmem 0x101008 32 0
            until [ $(count APLIC.*101000.rtc) -gt $cpu ]; do usleep 100000; done
        done
        echo ready; await_size 4096
        until [ $(count IPI1) -gt $((${first:=$(count IPI1)} + 300)) ]; do taskset 1 taskset 2 true; done
        echo signalled; sleep 1000"#;
    let guest = board.guest(1).harts(2).flags(&format!("{pinned} {CLOCK}"));
    let guest = guest
        .append("iomem=relaxed")
        .daemon("khv-blk --disk disk.img")
        .start(script);
    guest.wait_for_log("ready");
    assert_eq!(board.json("khv show 1 --json")["interrupts"], "imsic");
    let calls = board.total(1, "sbi_calls");
    board.sh("khv set 1 block size=2M");
    guest.wait_for_log("signalled");
    // Those are for the lines of its log.
    assert!(board.total(1, "sbi_calls") < calls + 20);

    board.assert_refused(
        "khv resize 1 --max-harts 3",
        &["interrupt files", "--max-harts"],
    );
    assert_eq!(board.sh("khv stop 1 2>&1"), "");
    assert_eq!(board.json("khv show 1 --json")["stop_reason"], "power-off");
    guest.destroy();
    assert_eq!(board.sh("nproc"), "4\n");
    board.assert_no_kernel_warning();
}

fn a_guest_reaches_its_own_files_only_and_finds_them_empty(kind: Kind) {
    let board = board().with_guests(kind, "64M");
    board.create_probe(2, "--hart-ids 3 --interrupts imsic", "watch-file");
    board.sh("khv start 2");
    let mut foreign = vec![
        M_FILES + 0x2000,
        FILES,
        FILES + 0x3000,
        FILES + 0x6000,
        FILES + 0x7000,
    ];
    foreign.extend((kind == Kind::Vm).then_some(khv_abi::vm::VM_FILES_BASE + 0x1000));
    let list: String = foreign.iter().map(|at| format!(",{at:#x}")).collect();
    let faults: String = (foreign.iter().map(|at| format!("send {at:#x}: Err(7)\n"))).collect();
    for _ in 0..2 {
        let log = board.probe(
            "--hart-ids 2 --interrupts imsic",
            &format!("own-file send{list}"),
        );
        assert_eq!(log, format!("found 0x0\nsent 0x20\n{faults}"));
    }
    assert_nothing_came(&board, 2);
}

/// For a probe that runs `watch-file`.
pub fn assert_nothing_came(board: &Board, id: u32) {
    let log = board.sh(&format!(
        "lines() {{ khv logs {id} | wc -l; }}
         before=$(lines); until [ $(lines) -gt $((before + 1)) ]; do usleep 50000; done
         khv logs {id} | head -n $((before + 1)) | uniq"
    ));
    assert_eq!(log, "came 0x0\n");
}

#[test]
fn a_guest_that_keeps_the_plic_is_told_why_and_can_own_a_wired_device() {
    let board = board();
    let (linux, probe) = ("/usr/share/khv/Image", "/usr/share/khv/tests/probe");
    for (kernel, flags, reason) in [
        (linux, "", "not pinned"),
        (linux, "--hart-ids 2 --max-harts 2", "can borrow harts"),
        (linux, "--hart-ids 2 --interrupts plic", "asks for one"),
        (linux, "--hart-ids 2 --machine virt", "the machine virt"),
        (probe, "--hart-ids 2", "not a Linux with drivers"),
        (probe, "--hart-ids 2 --sealed", "sealed"),
    ] {
        let create = format!("khv create 1 --memory 64M --kernel {kernel} {flags}");
        let shown = board.sh(&format!(
            "{create} >/dev/null; khv show 1 | grep ^interrupts; khv destroy 1"
        ));
        assert!(
            shown.contains("plic, because") && shown.contains(reason),
            "{shown}"
        );
    }
    let create = format!("khv create 1 --kernel {probe} --interrupts imsic");
    board.assert_refused(&create, &["cannot have interrupt files", "hart_ids"]);
    assert_eq!(board.probe(CLOCK, "alarms,2,1"), "alarm 1\nalarm 2\n");
}
