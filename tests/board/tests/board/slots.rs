//! Taking a guest's slots, and handing them from one daemon to the next.

use khv_board_tests::Board;

#[track_caller]
fn assert_refused(board: &Board, command: &str, cause: &str, remedy: &str) {
    let output = board.try_sh(command);
    let said = &output.stderr;
    assert_ne!(output.status, 0, "{command}");
    assert!(said.contains(cause) && said.contains(remedy), "{said}");
}

#[test]
fn a_daemon_names_an_unknown_guest_and_a_missing_module() {
    let board = Board::shared();
    let daemon = "khv-rng --guest 3";
    assert_refused(
        &board,
        daemon,
        "guest 3: there is no such guest",
        "khv create 3",
    );
    let unloaded = format!("rmmod khv; trap 'insmod /opt/khv/khv.ko' EXIT; {daemon}");
    assert_refused(&board, &unloaded, "module is not loaded", "modprobe khv");
}

#[test]
fn a_slot_is_refused_while_it_is_held_and_while_a_running_guest_has_another_device_there() {
    let board = Board::shared();
    board.create_probe(1, "", "idle");
    let pid = board.serve(1, "khv-rng");
    board.sh("khv start 1");
    let holder = format!("process {pid} serves");
    assert_refused(
        &board,
        "khv-rng --guest 1 --slot 0",
        &holder,
        "stop that daemon",
    );

    let other = format!("kill -9 {pid}; khv-console --guest 1 --slot 0");
    assert_refused(&board, &other, "slot 0 holds another device", "khv stop 1");
    board.sh("khv destroy 1");
}

#[test]
fn a_successor_waits_for_its_predecessor_and_exits_cleanly_with_the_guest() {
    let board = Board::shared();
    board.create_probe(1, "", "ordered,20");
    let first = board.serve(1, "khv-rng");
    board.sh(&format!(
        "khv-rng --guest 1 --slot 0 & second=$!
         await \"ls -l /proc/$second/fd | grep -q /dev/khv1\"
         kill -9 {first}
         await \"khv show 1 --json | grep -q '\\\"pid\\\": *$second\\b'\"
         khv start 1; khv wait 1; khv destroy 1
         wait $second"
    ));
}
