//! KHV-IO between a real guest and a real daemon: the notify FIFO and synchronous accesses.

use std::mem::offset_of;

use khv_abi::pages::GuestPage;
use khv_board_tests::Board;

#[test]
fn a_burst_of_notifies_rings_the_doorbell_once() {
    let board = Board::shared();
    board.create_probe(1, "", "burst,1000 idle");
    let daemon = board.serve(1, "khv-rng");
    board.sh(&format!("kill -STOP {daemon}; khv start 1"));
    board.wait_for_log(1, "idle");
    board.sh(&format!("kill -CONT {daemon}"));

    // Two more traps set up the power button.
    assert_eq!(board.total(1, "traps"), 1002);
    assert_eq!(board.total(1, "doorbells"), 1);
    assert_eq!(board.total(1, "sync_accesses"), 0);
}

#[test]
fn a_load_from_a_device_reaches_any_register_and_changes_no_other() {
    let board = Board::shared();
    board.create_probe(1, "", "loads");
    board.sh("khv start 1; khv wait 1");
    assert_eq!(board.total(1, "traps"), 30);
}

#[test]
fn a_synchronous_access_sees_every_earlier_notify_by_trap_and_by_call() {
    let board = Board::shared();
    for poll in ["", "--poll off"] {
        board.create_probe(1, "", "ordered,100");
        board.serve(1, &format!("khv-rng {poll}"));
        assert_eq!(board.finish_probe(1), "ordered\n");
    }
}

#[test]
fn a_device_whose_daemon_is_stuck_reads_as_failed_until_it_answers() {
    let board = Board::shared();
    board.create_probe(1, "", "status status idle status");
    let daemon = board.serve(1, "khv-rng");
    board.sh(&format!("kill -STOP {daemon}; khv start 1"));
    board.wait_for_log(1, "idle");
    // The second read did not wait again.
    assert_eq!(board.total(1, "sync_accesses"), 1);

    board.sh(&format!(
        "kill -CONT {daemon}; await 'khv stats 1 --json | grep -q queues'"
    ));
    let log = board.sh("khv stop 1; khv wait 1; khv logs 1");
    assert_eq!(log, "status 0x40\nstatus 0x40\nidle\nstatus 0x0\n");
}

#[test]
fn a_hart_that_waits_for_a_daemon_can_be_stopped() {
    let board = Board::shared();
    board.create_probe(1, "", "status");
    let daemon = board.serve(1, "khv-rng");
    board.sh(&format!("kill -STOP {daemon}; khv start 1"));
    // Read from outside, which is quick: the access gives up after five seconds.
    let count = |offset: usize| {
        let word = board.read_memory(board.layout().control.start + offset as u64, 8);
        u64::from_le_bytes(word.try_into().unwrap())
    };
    khv_rig::wait_until("the hart to ask its daemon", || {
        count(offset_of!(GuestPage, sync_accesses)) == 1
    });

    // The access was neither answered nor given up, so the stop ended it.
    let log = board.sh("khv stop --force 1; khv logs 1");
    assert!(log.starts_with("khv: hart 0 was stopped by force"), "{log}");
    assert_eq!(count(offset_of!(GuestPage, sync_timeouts)), 0);
    board.sh(&format!("kill -CONT {daemon}"));
}

#[test]
fn calls_and_emulations_are_counted_beside_traps() {
    let board = Board::shared();
    let [none, some] = ["0,0", "1000,30"].map(|numbers| {
        board.create_probe(1, "", &format!("enter-firmware,{numbers}"));
        board.sh("khv start 1; khv wait 1");
        let counts = ["traps", "sbi_calls", "emulations"].map(|name| board.total(1, name));
        board.sh("khv destroy 1");
        counts
    });
    assert_eq!(some, [none[0], none[1] + 1000, none[2] + 30]);
}

#[test]
fn the_plic_has_registers_for_its_last_source() {
    Board::shared().probe("", "last-source");
}

#[test]
fn a_restarted_guest_finds_no_interrupt_timer_or_device_state_of_its_last_run() {
    let board = Board::shared();
    board.create_probe(1, "", "slots status pending");
    board.serve(1, "khv-rng");
    let log = board.sh("for run in 1 2; do khv start 1; khv wait 1; done; khv logs 1");
    let run = "pending 0x0 status 0x0 sip 0x0\nslot 0 device 4\nstatus 0x0\nleft sip 0x222\n";
    assert_eq!(log, run.repeat(2));
}

#[test]
fn a_stuck_daemon_cannot_keep_a_destroyed_guests_memory() {
    let board = Board::shared();
    let flags = format!("--memory-base {:#x}", board.layout().pool.start);
    board.create_probe(1, &flags, "pending idle");
    let daemon = board.serve(1, "khv-rng");
    board.sh("khv start 1");
    board.wait_for_log(1, "left");
    board.sh(&format!("kill -STOP {daemon}; khv destroy 1"));

    // The same number and the same memory, and the old daemon reaches neither.
    board.create_probe(1, &flags, "leftovers");
    board.sh(&format!(
        "kill -CONT {daemon}; await '! grep -qs khv1 /proc/{daemon}/maps'"
    ));
    assert!(board.finish_probe(1).contains("memory 0x0\n"));
    board.assert_no_kernel_warning();
}
