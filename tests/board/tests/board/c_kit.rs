//! The C kit, copied out of the checkout and built as docs/c-kit.md says.

use khv_board_tests::Board;
use xtask::command::{Run, tool};
use xtask::{files, workspace};

/// Runs `make` in a copy of the kit, and puts the program's two forms into the board's folder.
pub fn build(board: &Board, program: &str, arguments: &[&str]) -> tempfile::TempDir {
    let kit = tempfile::tempdir().unwrap();
    files::overlay(&workspace::path("c-kit"), kit.path()).unwrap();
    files::overlay(&workspace::path("tests/guests/c"), kit.path()).unwrap();
    let mut make = tool("make");
    make.args(arguments).current_dir(&kit).capture().unwrap();
    board.copy_in(kit.path().join(program));
    board.copy_in(kit.path().join(program).with_extension("bin"));
    kit
}

/// Asserts that these are the example's four reports.
#[track_caller]
fn assert_reports(text: &str) {
    let starts = text.lines().map(|line| line.split(',').next().unwrap());
    let expected = ["first", "second", "third", "last"].iter().zip(1..);
    let expected = expected.map(|(name, count)| format!("{name} quarter: {} ticks", 250 * count));
    assert!(starts.eq(expected), "{text}");
}

/// Runs the example in both forms at two addresses, and returns the SBI calls of its last run.
pub fn assert_example_runs(board: &Board, arguments: &[&str]) -> u64 {
    build(board, "example", arguments);
    let mut calls = 0;
    for image in ["example", "example.bin --flat"] {
        for base in [0, 38 << 20].map(|offset| board.layout().pool.start + offset) {
            let log = board.sh(&format!(
                "khv create 1 --memory 2M --memory-base {base:#x} --kernel {image}
                 khv start 1; khv wait 1; khv logs 1"
            ));
            let reports = log.strip_prefix(&format!("example at {base:#x}\n"));
            assert_reports(reports.unwrap_or(&log));
            calls = board.total(1, "sbi_calls");
            board.sh("khv destroy 1");
        }
    }
    calls
}

#[test]
fn the_example_builds_with_one_command_and_runs_in_both_forms_at_two_addresses() {
    // Five lines and the power-off. Its thousand ticks add none.
    assert_eq!(assert_example_runs(&Board::shared(), &[]), 6);
}

#[test]
fn so_it_does_with_a_linker_that_cannot_make_a_position_independent_program() {
    assert_example_runs(&Board::shared(), &["PIE=no"]);
}

#[test]
fn a_flat_file_whose_stack_does_not_fit_says_so() {
    let board = Board::shared();
    build(&board, "example", &["STACK=4M"]);
    let log = board.sh(
        "khv create 1 --memory 2M --kernel example.bin --flat; khv start 1
                        ! khv wait 1 2>/dev/null; khv logs 1",
    );
    assert!(log.ends_with("give the guest more\n"), "{log}");
}

#[test]
fn the_example_reports_to_its_console_at_every_start() {
    let board = Board::shared();
    build(&board, "example", &[]);
    board.sh("khv create 1 --memory 2M --kernel example.bin --flat");
    board.serve(1, "khv-console");
    let shown = board.sh("socat -u unix:/run/khv/1/console - >shown &
         for start in 1 2; do khv start 1; khv wait 1; done >/dev/null
         await '[ $(grep -c last shown) = 2 ]'; cat shown");
    let (first, second) = shown.split_at(shown.rfind("first").unwrap());
    [first, second].into_iter().for_each(assert_reports);
}

#[test]
fn printf_and_the_timer_are_exact_and_a_sealed_sender_outlasts_a_stopped_daemon() {
    let board = Board::shared();
    build(&board, "corners", &["PROGRAM=corners"]);
    let expected = format!(
        "-2147483648 0 4294967295 beef -9223372036854775808 18446744073709551615 8\n\
         [  -42] [-42  ] [-0042] [  a] [b  ] 0x10 100%\n\
         3 123 1 %f %s\n{:300}\n",
        7
    );
    let log = board.sh("khv create 1 --memory 2M --kernel corners; khv start 1
         ! khv wait 1 >/dev/null 2>&1; khv logs 1; khv destroy 1");
    // It has no console.
    assert_eq!(log, expected + "main returned 2\n");

    board.sh("khv create 1 --memory 4M --sealed --kernel corners");
    let daemon = board.serve(1, "khv-console");
    let shown = board.sh(&format!(
        "khv start 1; socat -u unix:/run/khv/1/console - >shown &
         await 'grep -qx 50 shown'; kill -STOP {daemon}
         await 'khv logs 1 | grep -qx stuck'; kill -CONT {daemon}
         khv wait 1 >/dev/null; await 'grep -qx end shown'; cat shown"
    ));
    let numbers = shown.strip_suffix("end\n").unwrap().lines();
    assert!(
        numbers
            .zip(0..)
            .all(|(line, count)| line == count.to_string()),
        "{shown}"
    );
}
