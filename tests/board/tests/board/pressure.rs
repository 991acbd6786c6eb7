//! Daemons in a root that is short of memory, of CPUs or of time.

use khv_board_tests::Board;

#[test]
fn a_daemon_whose_cpu_is_lent_to_another_guest_serves_on_and_can_be_restarted() {
    let board = Board::shared();
    board.sh("truncate -s 1M disk.img");
    board.create_probe(1, "", "disk,10,0");
    let cpu =
        board.sh("grep -l 1 /sys/devices/system/cpu/cpu*/online | tr -dc '0-9\\n' | tail -n 1");
    let (cpu, run) = (cpu.trim(), "khv start 1; khv wait 1");
    let command = format!("khv-blk --disk disk.img --cpu {cpu}");
    let daemon = board.serve(1, &command);
    board.sh(run);

    board.create_probe(2, "", "idle");
    let online = board.sh(&format!("cat /sys/devices/system/cpu/cpu{cpu}/online"));
    assert_eq!(online, "0\n");
    board.sh(&format!("{run}; kill -KILL {daemon}"));
    board.serve(1, &command);
    assert_eq!(board.finish_probe(1), "verified 10\n".repeat(3));
}

#[test]
fn the_oom_killer_takes_a_small_process_before_a_daemon_that_maps_a_large_guest() {
    // The OOM killer's report has a call trace, which no later test should find.
    let board = Board::builder().boot();
    board.create_probe(1, "--memory 128M", "ordered,1");
    board.serve(1, "khv-rng --lock-memory");
    let victim = board.sh(
        "dd if=/dev/zero bs=32M count=1 | { head -c 1 >filled; sleep 1000; } &
         await test -s filled
         echo f >/proc/sysrq-trigger
         await 'dmesg | grep -q \"Killed process\"'
         dmesg | grep 'Killed process'",
    );
    assert!(victim.contains("(dd)"), "{victim}");
    assert_eq!(board.finish_probe(1), "ordered\n");
}

#[test]
fn a_setting_outlives_a_kill_and_a_reboot_in_the_guests_slot() {
    let board = Board::shared();
    board.create_probe(1, "", "ordered,1");
    let daemon = board.serve(1, "khv-rng --rate 1M");
    board.sh(&format!(
        "khv set 1 0 rate=64K; khv start 1; khv wait 1; kill -KILL {daemon}"
    ));
    board.serve(1, "khv-rng --rate 1M");
    let stats = board.sh("khv stats 1 --json");
    assert!(stats.contains("65536"), "{stats}");
}
