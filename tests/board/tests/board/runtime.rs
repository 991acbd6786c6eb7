//! What khv-guest offers a real-time program, tried by the guest in `tests/guests/runtime`.

use khv_board_tests::{Board, Kind, RTC, test_both_kinds};

use crate::c_kit::assert_example_runs;

test_both_kinds!(
    ticks_take_no_trap_whether_awaited_or_handled,
    handlers_run_for_a_tick_a_signal_and_a_source_and_leave_every_register_as_it_was,
    an_overflow_is_reported_on_any_hart_and_a_stack_that_is_nearly_full_is_not,
);

fn create(board: &Board, flags: &str, scenario: &str) {
    board.sh(&format!(
        "khv create 1 --memory 4M {flags} --kernel /usr/share/khv/tests/runtime --append try={scenario}"
    ));
}

fn run(board: &Board, flags: &str, scenario: &str) -> String {
    create(board, flags, scenario);
    board.finish_probe(1)
}

/// Asserts that the guest crashes, and returns its log.
fn crash(board: &Board, flags: &str, scenario: &str) -> String {
    create(board, flags, scenario);
    board.sh("khv start 1; khv wait 1 >/dev/null 2>&1 || :; khv list | grep -q crash; khv logs 1")
}

/// What 200 ticks add to `traps`, `sbi_calls`, `emulations` and, in a VM guest, `exits`.
fn cost_of_ticks(board: &Board, flags: &str, scenario: &str) -> [u64; 4] {
    let [few, many] = ["001", "201"].map(|ticks| {
        create(board, flags, &format!("{scenario},{ticks}"));
        let stats = board.json("khv start 1; khv wait 1; khv stats 1 --json; khv destroy 1");
        let count = |name| stats[name].as_u64();
        let [traps, calls, emulations] = ["traps", "sbi_calls", "emulations"].map(count);
        let exits = count("exits").or(Some(0));
        [traps, calls, emulations, exits].map(Option::unwrap)
    });
    std::array::from_fn(|at| many[at] - few[at])
}

fn ticks_take_no_trap_whether_awaited_or_handled(kind: Kind) {
    let board = Board::shared().with_guests(kind, "32M");
    for scenario in ["wait", "tick"] {
        assert_eq!(cost_of_ticks(&board, kind.flags(), scenario), [0; 4]);
    }
}

fn handlers_run_for_a_tick_a_signal_and_a_source_and_leave_every_register_as_it_was(kind: Kind) {
    let board = Board::shared().with_guests(kind, "32M");
    assert_eq!(run(&board, kind.flags(), "registers"), "changed 0x0\n");
    create(&board, &format!("--harts 2 {}", kind.flags()), "handlers");
    board.sh("khv start 1");
    board.wait_for_log(1, "signalled");
    let log = board.sh("khv stop 1; khv wait 1; khv logs 1");
    assert_eq!(log, "signalled\npressed\n");
}

fn an_overflow_is_reported_on_any_hart_and_a_stack_that_is_nearly_full_is_not(kind: Kind) {
    let board = Board::shared().with_guests(kind, "32M");
    let flags = format!("--harts 2 {}", kind.flags());
    // Both sizes are the guest's own choice, and twice the default.
    for fits in ["recurse,0,235", "recurse,1,29"] {
        assert_eq!(run(&board, &flags, fits), "survived\n");
    }
    for (scenario, hart, size) in [
        ("recurse,0,256", 0, 256),
        ("recurse,1,32", 1, 32),
        ("leap,1,2", 1, 32),
    ] {
        let log = crash(&board, &flags, scenario);
        let report = format!("hart {hart} overflowed its stack of {size} KiB; raise");
        assert!(log.starts_with(&report), "{log}");
        board.sh("khv destroy 1");
    }
}

#[test]
fn without_sstc_a_tick_is_one_call_and_without_sv39_the_log_says_that_there_is_no_guard() {
    let board = Board::builder()
        .cpu("rv64,sstc=false")
        .device_tree(r#"&{/cpus/cpu@3} { mmu-type = "riscv,none"; };"#)
        .boot();
    assert_eq!(cost_of_ticks(&board, "", "tick"), [0, 200, 0, 0]);
    // A tick that is due already needs no sleep.
    let [0, 1..=200, 0, 0] = cost_of_ticks(&board, "", "wait") else {
        panic!("waiting for a tick costs other than one call");
    };
    assert_eq!(
        run(&board, "--harts 2", "recurse,1,32"),
        "khv-guest: the stacks have no guard, because the harts have no Sv39\nsurvived\n"
    );
    assert!((7..=1006).contains(&assert_example_runs(&board, &[])));
}

#[test]
fn harts_of_any_number_get_a_stack_and_never_that_of_one_which_runs() {
    assert_eq!(run(&Board::shared(), "--harts 3", "numbers"), "survived\n");
}

#[test]
fn an_exception_leaves_the_programs_own_registers_for_the_report_and_the_core() {
    let board = Board::shared();
    let log = crash(&board, "", "fault");
    let (address, report) = log.split_once('\n').unwrap();
    assert!(report.contains(address), "{log}");
    assert!(!report.contains("overflow"), "{log}");
    let core =
        board.sh("khv dump 1 core >/dev/null; head -c 16384 core | od -An -v -tx1 | tr -d ' \\n'");
    let words = |numbers: std::ops::Range<u64>| -> String {
        numbers
            .map(|it| format!("{:016x}", it.swap_bytes()))
            .collect()
    };
    // The one between them is `tp`.
    let at = core.find(&words(5..32)).expect("the core has x5 to x31");
    assert_eq!(core[at - 64..at - 16], words(1..4));
}

#[test]
fn machine_gives_the_clock_that_the_guest_owns_and_no_device_of_the_firmwares() {
    let board = Board::shared();
    assert_eq!(run(&board, "", "devices"), "None\nNone\n");
    assert_eq!(run(&board, RTC, "devices"), "Some(101000)\nNone\n");
}

#[test]
fn a_stock_queue_reaches_the_barrier_after_every_request_and_notifies_only_if_asked() {
    let board = Board::shared();
    let [polling, sleeping] = ["always", "off"].map(|poll| {
        create(&board, "", "barrier");
        board.serve(1, &format!("khv-rng --poll {poll}"));
        let stats = board.json("khv start 1; khv wait 1; khv stats 1 --json; khv destroy 1");
        stats["slots"][0]["notifies"].as_u64().unwrap()
    });
    assert!(polling <= 1 && sleeping >= 1, "{polling} {sleeping}");
}

/// Asserts that a file begins with what the scenario `send` sends, up to this number.
fn assert_counts(board: &Board, file: &str, last: usize) {
    let text = board.sh(&format!(
        "await 'grep -qx {last} {file}'; head -n {} {file}",
        last + 1
    ));
    let line = |number| match number % 10 {
        9 => "-".repeat(1200),
        _ => format!("{number}"),
    };
    assert!(text.lines().eq((0..=last).map(line)), "{text}");
}

/// Waits until the guest has gone on ticking through refusals, and returns its next number.
fn await_refusals(board: &Board, error: &str) -> usize {
    let line = board.sh(&format!(
        "seen=$(khv logs 1 | wc -l)
         await \"khv logs 1 | tail -n +$((seen + 1)) | grep -m 1 'still Err({error})' >line\"; cat line"
    ));
    line.split_whitespace().last().unwrap().parse().unwrap()
}

#[test]
fn a_sender_reaches_the_console_and_is_told_of_a_port_that_is_not_there() {
    let board = Board::shared();
    for daemon in ["khv-console", "khv-console --port other"] {
        create(&board, "", "send,data");
        board.serve(1, daemon);
        assert!(board.finish_probe(1).contains("no such port"));
    }
    create(&board, "", "send,console");
    board.serve(1, "khv-console --port other --backlog 64M");
    board.sh("khv start 1; socat -u unix:/run/khv/1/console - >shown &");
    assert_counts(&board, "shown", 100);
}

#[test]
fn a_sender_is_refused_at_once_while_its_daemon_is_dead_and_its_port_loses_nothing() {
    let board = Board::shared();
    let console = "khv-console --port other --port data --backlog 4K";
    create(&board, "", "send,data");
    let daemon = board.serve(1, console);
    board.sh("khv start 1");
    // With no reader, the port fills and then the ring.
    await_refusals(&board, "Full");
    board.sh(&format!("kill -KILL {daemon}"));
    let next = await_refusals(&board, "Full");
    board.serve(1, console);
    board.sh("socat -u unix:/run/khv/1/port-data - >data &");
    assert_counts(&board, "data", next.next_multiple_of(10) + 100);
}

#[test]
fn a_vsock_sender_is_refused_with_no_client_and_with_a_stopped_daemon_and_keeps_its_order() {
    let board = Board::shared();
    create(&board, "", "send,vsock");
    let daemon = board.serve(1, "khv-vsock --uds-path v");
    board.sh("khv start 1");
    assert_eq!(await_refusals(&board, "NotConnected"), 0);
    board.sh(&format!(
        "echo CONNECT 5000 | socat -t 600 - UNIX-CONNECT:v | {{ read -r _; cat; }} >data &
         await 'grep -qx 20 data'; kill -STOP {daemon}"
    ));
    let next = await_refusals(&board, "Full");
    board.sh(&format!("kill -CONT {daemon}"));
    assert_counts(&board, "data", next.next_multiple_of(10) + 100);
}
