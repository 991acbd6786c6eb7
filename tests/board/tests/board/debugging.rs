//! Pausing guests, dumping running ones, and Debian's gdb-multiarch on the host.

use std::path::Path;

use khv_board_tests::{Board, Kind, test_both_kinds};
use serde_json::json;
use tempfile::TempDir;
use xtask::command::{Run, tool};
use xtask::workspace::Workspace;

test_both_kinds!(
    gdb_breaks_in_a_two_hart_guest_steps_reads_a_variable_and_detaches,
    the_death_of_gdb_or_khv_takes_the_breakpoints_out,
    a_guest_that_waits_is_at_its_first_instruction_and_a_running_one_is_dumped_with_registers,
);

/// A board whose second serial port leads to a socket on the host, for gdb.
fn board(kind: Kind) -> Board {
    let port = [
        "-chardev",
        "null,id=gdb",
        "-device",
        "virtio-serial-pci,id=extra,addr=0x10",
    ];
    let device = [
        "-device",
        "virtserialport,bus=extra.0,chardev=gdb,name=gdb,nr=2",
    ];
    Board::builder()
        .qemu_args(&port)
        .qemu_args(&device)
        .shared()
        .with_guests(kind, "300M")
}

fn debuggee() -> std::path::PathBuf {
    let built = xtask::cross::test_guests(&Workspace::load().unwrap()).unwrap();
    built
        .into_iter()
        .find(|it| it.ends_with("debuggee"))
        .unwrap()
}

fn start_debuggee(board: &Board, kind: Kind, flags: &str) {
    board.sh(&format!(
        "khv create 1 --harts 2 --memory 4M --watchdog 20s {} --kernel /usr/share/khv/tests/debuggee
         khv start 1 {flags}",
        kind.flags()
    ));
}

/// Runs `khv gdb 1`, and gdb with these commands. Gives what gdb has printed.
fn gdb(board: &Board, program: Option<&Path>, commands: &[&str]) -> String {
    let folder = TempDir::new().unwrap();
    let socket = folder.path().join("gdb");
    let address = json!({ "type": "unix", "data": { "path": socket } });
    let backend =
        json!({ "type": "socket", "data": { "addr": address, "server": true, "wait": false } });
    board.monitor("chardev-change", json!({ "id": "gdb", "backend": backend }));
    // The port reads as ended until gdb has connected.
    board.sh("rm -f ended; (khv gdb 1 2>said; echo $? >ended) &
         await 'test -S /run/khv/debuggers/1.sock'
         port=/dev/$(basename $(dirname $(grep -lx gdb /sys/class/virtio-ports/*/name)))
         socat $port,ignoreeof UNIX-CONNECT:/run/khv/debuggers/1.sock 2>/dev/null &");
    let mut gdb = tool("timeout");
    gdb.args(["200", "gdb-multiarch", "--batch", "--nx"])
        .args(program);
    let connect = format!("target remote {}", socket.display());
    for command in ["set remotetimeout 100", &connect].iter().chain(commands) {
        gdb.args(["-ex", command]);
    }
    let output = gdb.output().unwrap();
    board.sh("killall socat || true; await 'test -s ended'; grep -qx 0 ended || ! cat said");
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    parts
        .iter()
        .fold(text, |rest, part| match rest.split_once(part) {
            Some((_, rest)) => rest,
            None => panic!("{part:?} is missing from:\n{text}"),
        });
}

fn await_counting(board: &Board) {
    board.sh("await 'khv logs 1 | grep -q count'; last() { khv logs 1 | tail -n 1; }
              before=$(last); until [ \"$(last)\" != \"$before\" ]; do :; done; last | grep -q ^count");
}

fn gdb_breaks_in_a_two_hart_guest_steps_reads_a_variable_and_detaches(kind: Kind) {
    let board = board(kind);
    start_debuggee(&board, kind, "");
    await_counting(&board);
    let said = gdb(
        &board,
        Some(&debuggee()),
        &[
            "set language c",
            "info threads",
            "break *count",
            "continue",
            "print $a0 == *(long *)&COUNT",
            "print $fa0.double",
            "set $before = $a0",
            "stepi",
            "stepi",
            "print $pc - (long)&count == 6 && $a0 == $before + 1",
            "set $a0 = 1000000",
            "continue",
            "print *(long *)&COUNT",
            "print $satp != 0",
            "print *(long *)0",
            "delete",
            // Ctrl-C.
            "shell (sleep 1; kill -INT $PPID) &",
            "continue",
            "detach",
        ],
    );
    assert_in_order(
        &said,
        &[
            "(hart 0)",
            "(hart 1)",
            "Thread 2 hit Breakpoint 1",
            "$1 = 1",
            "$2 = 2.5",
            "$3 = 1",
            "Thread 2 hit Breakpoint 1",
            "$4 = 1000000",
            "$5 = 1",
            "SIGINT",
            "detached",
            "Cannot access memory at address 0x0",
        ],
    );
    await_counting(&board);
    assert!(board.sh("khv logs 1 | tail -n 1").starts_with("count 100"));
}

fn the_death_of_gdb_or_khv_takes_the_breakpoints_out(kind: Kind) {
    let board = Board::shared().with_guests(kind, "64M");
    start_debuggee(&board, kind, "");
    await_counting(&board);
    let symbols = tool("riscv64-linux-gnu-nm")
        .arg(debuggee())
        .capture()
        .unwrap();
    let offset = symbols
        .lines()
        .find_map(|it| it.strip_suffix(" T count"))
        .unwrap();
    let base = board.json("khv show 1 --json")["memory_base"]
        .as_u64()
        .unwrap();
    let address = base + u64::from_str_radix(offset, 16).unwrap();
    let packet = |text: &str| format!("+${text}#{:02x}", text.bytes().fold(0u8, u8::wrapping_add));
    // Only hart 0 goes on, so the breakpoint stays in memory, with hart 1 about to meet it.
    board.write(
        "packets",
        packet(&format!("Z0,{address:x},2")) + &packet("vCont;c:1"),
    );
    for victim in ["$khv", "$gdb"] {
        board.sh(&format!(
            "khv gdb 1 2>/dev/null & khv=$!; await 'test -S /run/khv/debuggers/1.sock'
             socat OPEN:packets,ignoreeof!!CREATE:answers UNIX-CONNECT:/run/khv/debuggers/1.sock & gdb=$!
             await 'grep -q OK answers'; lines=$(khv logs 1 | wc -l)
             until [ $(khv logs 1 | wc -l) -gt $((lines + 2)) ]; do :; done
             ! khv resume 1 2>refused; grep -q debugger refused
             kill -KILL {victim}; wait $khv || true; rm answers"
        ));
        await_counting(&board);
    }
    board.assert_no_kernel_warning();
}

fn a_guest_that_waits_is_at_its_first_instruction_and_a_running_one_is_dumped_with_registers(
    kind: Kind,
) {
    let board = Board::shared().with_guests(kind, "64M");
    let read_core = |commands: &[&str]| {
        let folder = TempDir::new().unwrap();
        let text = board.sh("rm -f core; khv dump 1 core; gzip -1 <core | base64");
        std::fs::write(folder.path().join("text"), text).unwrap();
        let mut shell = tool("sh");
        shell.args([
            "-c",
            "base64 -d text | gunzip >core && exec gdb-multiarch --batch --nx \"$@\"",
            "sh",
        ]);
        shell
            .arg(debuggee())
            .arg("core")
            .args(commands.iter().flat_map(|it| ["-ex", it]));
        shell.current_dir(&folder).capture().unwrap()
    };
    start_debuggee(&board, kind, "--wait");
    assert_in_order(
        &read_core(&["info symbol $pc", "print $ra"]),
        &["_start in section", " 0x0"],
    );
    assert_in_order(&board.sh("khv logs 1; khv list"), &["GUEST", " paused "]);
    board.sh("khv resume 1");
    await_counting(&board);
    let threads = read_core(&["thread apply all -ascending info symbol $pc"]);
    assert_in_order(
        &threads,
        &[
            "Thread 1",
            "in section .text",
            "Thread 2",
            "in section .text",
        ],
    );
    await_counting(&board);

    board.sh(
        "khv pause 1; khv pause 1; khv dump 1 - >one; khv dump 1 - | cmp - one; khv stop 1 --force",
    );
    board.assert_refused("khv pause 1", &["was stopped by force"]);
    board.sh("khv start 1");
    assert_eq!(board.json("khv show 1 --json")["paused"], false);
}

#[test]
fn gdb_follows_a_c_program_from_its_first_instruction_line_by_line_with_the_targets_own_step() {
    let board = board(Kind::BareMetal);
    let kit = crate::c_kit::build(&board, "pong", &["PROGRAM=pong"]);
    board.sh(
        "khv run --wait --no-console --number 1 --memory 2M --kernel pong 2>/dev/null &
              await 'khv list | grep -q paused'",
    );
    let commands = [
        "info symbol $pc",
        "set osabi none",
        "break khv_find_channel",
        "continue",
        "step",
        "backtrace",
        "up",
        "finish",
        "print answered",
        "continue",
    ];
    let said = gdb(&board, Some(&kit.path().join("pong")), &commands);
    assert_in_order(
        &said,
        &[
            "_start in section",
            "\"link\")",
            "#0  nth_property",
            "Value returned is $1 = false",
            "$2 = 0",
            "SIGABRT",
        ],
    );
}

#[test]
fn a_paused_linux_guest_with_two_harts_goes_on_and_powers_off_when_it_is_asked_to() {
    let board = Board::shared();
    let guest = board.guest(1).harts(2).start("echo up; sleep 1000");
    board.sh("until khv logs 1 | grep -q '^up'; do khv pause 1; khv resume 1; sleep 0.5; done");
    assert_eq!(board.sh("khv pause 1; khv stop 1 2>&1; khv wait 1"), "");
    guest.destroy();
}

#[test]
fn a_sealed_guest_is_neither_paused_nor_debugged() {
    let board = Board::shared();
    board.create_probe(1, "--sealed", "idle");
    board.assert_refused("khv start 1 --wait", &["sealed"]);
    board.sh("khv start 1");
    for command in ["pause", "resume", "gdb"] {
        board.assert_refused(&format!("khv {command} 1"), &["sealed", "--seal-off"]);
    }
    board.wait_for_log(1, "idle");
    board.sh("khv stop 1; khv wait 1");
}
