//! The watchdog, with and without the root.

use khv_board_tests::{Board, Kind, test_both_kinds};

const BITE: &str = "the watchdog was not petted in time";

test_both_kinds!(a_guest_that_spins_with_interrupts_off_is_restarted_by_its_watchdog);

fn a_guest_that_spins_with_interrupts_off_is_restarted_by_its_watchdog(kind: Kind) {
    let board = Board::shared().with_guests(kind, "64M");
    board.write(
        "hung.toml",
        "kernel = '/usr/share/khv/tests/probe'\nappend = 'probe=pet,1 probe=spin'\nmemory = '16M'\n\
         harts = 2\nwatchdog = '1s'\non_crash = 'restart'\nconsole = false\n",
    );
    let said = board.sh(&format!(
        "khv run hung.toml --no-console {} >said 2>&1 &
         await 'khv show hung | grep -q \"^starts  *[2-9]\"'; cat said",
        kind.flags()
    ));
    for words in [
        BITE,
        "hart 0 was stopped by the watchdog at pc",
        "crashed; starting it again",
    ] {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn on_harts_without_sstc_a_sealed_guests_watchdog_bites_with_the_root_dead_and_its_peer_is_told() {
    let board = Board::builder().cpu("rv64,sstc=false").boot();
    board.create_probe(1, "--channel link:4K", "watch,2");
    // It pets for longer than the watchdog waits, which outlasts the root.
    board.create_probe(2, "--sealed --channel link --watchdog 3s", "pet,400 spin");
    board.sh("khv start 1");
    board.spawn("khv start 2; echo c >/proc/sysrq-trigger");
    khv_rig::wait_until("the peer to be told", || {
        board.read_log(1).contains("start 1: member crashed.")
    });
    assert!(board.serial_log().contains("Kernel panic"));
    assert_eq!(
        board.read_log(2),
        format!("petted\nspinning on 1 harts\n\nkhv: {BITE}\n")
    );
}

#[test]
fn a_paused_guests_watchdog_waits() {
    let board = Board::shared();
    // The second guest's bite shows that the first one's time has passed.
    board.create_probe(1, "--watchdog 3s", "pet,100000");
    board.create_probe(2, "--watchdog 3500ms", "pet,1 spin");
    board.sh("khv start 1; await '[ $(khv stats 1 | awk \"/sbi_calls/ { print \\$2 }\") -gt 9 ]'; khv pause 1; khv start 2");
    assert_eq!(board.try_sh("khv wait 2").status, 4);
    let calls = board.total(1, "sbi_calls");
    board.sh("khv resume 1");
    khv_rig::wait_until("more pets", || board.total(1, "sbi_calls") > calls + 20);
    assert_eq!(board.json("khv show 1 --json")["state"], "running");
}

#[test]
fn debians_kernel_drives_the_watchdog() {
    let board = Board::shared();
    let guest = board.guest(1).flags("--watchdog 3s").start(
        "cat /sys/class/watchdog/watchdog0/timeout; printf V >/dev/watchdog
         exec 3>/dev/watchdog; for pet in $(seq 20); do echo >&3; sleep 0.2; done
         echo petted; sleep 1000",
    );
    assert_eq!(board.try_sh("khv wait 1").status, 4);
    let log = guest.log();
    assert!(
        log.contains(&format!("start\n3\npetted\n\nkhv: {BITE}\n")),
        "{log}"
    );
}
