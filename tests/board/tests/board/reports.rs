//! What a user learns of a guest that has faulted or was forced to stop, and a digest beforehand.

use khv_board_tests::{Board, Kind, RTC, test_both_kinds};
use xtask::command::{Run, tool};
use xtask::files;

test_both_kinds! {
    a_fault_is_told_in_words_and_a_forced_stop_says_where_each_hart_was,
    gdb_finds_the_line_and_the_variables_of_a_position_independent_guest,
}

fn a_fault_is_told_in_words_and_a_forced_stop_says_where_each_hart_was(kind: Kind) {
    let board = Board::shared().with_guests(kind, "32M");
    board.create_probe(1, "--harts 2", "fault");
    let log = board.sh("khv start 1; ! khv wait 1 2>/dev/null; khv logs 1; khv destroy 1");
    let last = log.lines().last().unwrap();
    let words = "khv: hart 1 took a store access fault on address 0x8 at pc 0x";
    assert!(last.starts_with(words), "{log}");
    assert_eq!(last.matches("(image offset 0x").count(), 2, "{log}");

    board.create_probe(1, "--harts 2", "spin");
    board.sh("khv start 1");
    board.wait_for_log(1, "spinning");
    let log = board.sh("khv stop 1 --force; khv logs 1");
    for hart in 0..2 {
        let words = format!("khv: hart {hart} was stopped by force at pc 0x");
        let line = log.lines().find(|line| line.starts_with(&words));
        assert!(line.is_some_and(|it| it.contains("image offset")), "{log}");
    }
}

fn gdb_finds_the_line_and_the_variables_of_a_position_independent_guest(kind: Kind) {
    const PROGRAM: &str = "volatile int ticks = 1, *volatile pointer = &ticks;
        void _start(void) {
            *pointer = 42;
            *(volatile int *)8 = 0;
        }";

    let (board, folder) = (
        Board::shared().with_guests(kind, "32M"),
        tempfile::tempdir().unwrap(),
    );
    let sh = |script| {
        tool("sh")
            .args(["-ec", script])
            .current_dir(&folder)
            .capture()
            .unwrap()
    };
    files::write(&folder.path().join("g.c"), PROGRAM).unwrap();
    sh(
        "riscv64-linux-gnu-gcc -O1 -g -w -nostdlib -mno-relax -fPIE -static-pie \
        -Wl,--no-dynamic-linker g.c -o g",
    );
    board.copy_in(folder.path().join("g"));
    let core = board.sh(&format!(
        "khv create 1 --memory 2M --kernel g {}; khv start 1; ! khv wait 1 2>/dev/null
         khv dump 1 core >/dev/null; gzip -c core | base64",
        kind.flags()
    ));
    files::write(&folder.path().join("core.txt"), core).unwrap();
    let shown =
        sh("base64 -d core.txt | gunzip >core; gdb-multiarch -q -batch -ex 'p ticks' g core");
    assert!(
        shown.contains("g.c:4") && shown.ends_with("= 42\n"),
        "{shown}"
    );
}

#[test]
fn a_digest_is_known_beforehand_and_can_be_required() {
    let board = Board::shared();
    let base = board.layout().pool.start;
    let options = |more: &str| {
        format!(
            "--sealed --memory 16M --memory-base {base:#x} --kernel /usr/share/khv/tests/probe \
             --append probe=digest {more}"
        )
    };
    let digests = ["", "--harts 2", RTC].map(|more| {
        let digest = board.sh(&format!("khv digest {}", options(more)));
        board.sh(&format!("khv create 7 {} --digest {digest}", options(more)));
        assert_eq!(board.finish_probe(7), digest);
        digest
    });
    let wrong = format!("khv create 1 {} --digest {}", options(""), digests[1]);
    board.assert_refused(&wrong, &["its digest would be", digests[0].trim()]);
}

#[test]
fn with_the_seal_off_a_guest_has_the_same_machine_and_can_be_stopped_and_dumped() {
    let board = Board::shared();
    let [sealed, open] = ["", "--seal-off"].map(|flag| {
        board.sh("khv destroy 1 2>/dev/null || :");
        board.create_probe(1, &format!("--sealed {flag}"), "spin");
        board.sh("khv show 1 --dts")
    });
    assert_eq!(sealed, open);
    board.sh("khv start 1");
    board.wait_for_log(1, "spinning");
    let log = board.sh("khv stop 1 --force; khv dump 1 core; khv logs 1");
    assert!(log.contains("hart 0 was stopped by force"), "{log}");
}
