//! khv-guest's example, a control loop, and what the root cannot do to it once it is sealed.

use khv_board_tests::{Board, Interrupts, RTC};
use serde_json::{Value, json};
use xtask::kernel::Kernel;
use xtask::workspace::Workspace;

const CONTROL_LOOP: &str = "/usr/share/khv/tests/control-loop";

#[test]
fn the_example_runs_as_an_elf_file_and_as_a_flat_one_at_a_fixed_address_and_anywhere() {
    let board = Board::shared();
    let fixed = board.layout().pool.start + (38 << 20);
    for image in ["", ".bin --flat"] {
        for place in [String::new(), format!("--memory-base {fixed:#x}")] {
            board.sh(&format!(
                "khv create 1 --memory 2M {place} {RTC} --kernel {CONTROL_LOOP}{image}"
            ));
            let base = if place.is_empty() {
                board.layout().pool.start
            } else {
                fixed
            };
            // The second start finds memory as the first left it.
            for start in 1..=2 {
                board.sh(&format!(
                    r#"khv start 1; await '[ $(khv logs 1 | grep -c :250,) = {start} ]'
                       khv stop 1; khv wait 1"#
                ));
            }
            let log = board.sh("khv logs 1; khv destroy 1");
            let greeting = format!("control loop at {base:#x}\n");
            assert_eq!(log.matches(&greeting).count(), 2, "{log}");
        }
    }
    board.assert_no_kernel_warning();
}

/// The control loop's latest report in its log, read from outside the board.
fn last_report(board: &Board) -> Value {
    let log = board.read_log(1);
    let mut reports = log.lines().rev().map(serde_json::from_str);
    reports.find_map(Result::ok).unwrap_or_default()
}

fn await_ticks(board: &Board, count: u64) -> Value {
    let ticks = |report: &Value| report["ticks"].as_u64().unwrap_or(0);
    let mut report = last_report(board);
    let wanted = ticks(&report) + count;
    while ticks(&report) < wanted {
        report = khv_rig::wait_for("the next report", || {
            Some(last_report(board)).filter(|next| ticks(next) > ticks(&report))
        });
    }
    report
}

/// Starts the control loop sealed, and shows that it reports over vsock, even to a new daemon.
fn start_the_control_loop(board: &Board, hart: u32, flags: &str) {
    board.sh(&format!(
        "mkdir vsock; khv create 1 --memory 4M --sealed --hart-ids {hart} {RTC} --kernel {CONTROL_LOOP} {flags}"
    ));
    for start in ["khv start 1", ":"] {
        board.sh("! pidof khv-vsock || kill -KILL $(pidof khv-vsock)");
        board.serve(1, "khv-vsock --uds-path vsock/v");
        let report = board.json(&format!(
            r#"{start}; : >reports
               client() {{ echo CONNECT 5000 | socat -t 600 - UNIX-CONNECT:vsock/v >reports; }}
               until client; grep -q ticks reports; do sleep 0.1; done >/dev/null 2>&1 &
               await 'grep -q ticks reports'; grep -m 1 ticks reports"#
        ));
        let times = ["min_ns", "mean_ns", "max_ns"].map(|name| report[name].as_u64().unwrap());
        assert!(times.is_sorted() && times[0] > 0, "{report}");
    }
}

/// Tries all that the root can while it lives, by its tools and from its kernel.
fn intrude(board: &Board, hart: u32) {
    for command in [
        "stop --force 1",
        "destroy 1",
        "resize 1 --harts 1",
        "dump 1 core",
    ] {
        board.assert_refused(&format!("khv {command}"), &["sealed"]);
    }
    // A hart that comes back to the root must be shut out as well.
    board.sh("khv harts --pool 1; khv harts --pool 0");
    let workspace = Workspace::load().unwrap();
    let kernel = Kernel::riscv().unwrap();
    board.copy_in(
        kernel
            .module(&workspace, "tests/board/intruder", "intruder.ko")
            .unwrap(),
    );
    let attempts = board.sh(&format!(
        "insmod intruder.ko guest=1 hart={hart} base={:#x} private_size=0x200000 device=0x101000 reset=0x100000
         dmesg | sed -n 's/.*intruder: \\(.*: \\(done\\|refused\\)\\)$/\\1/p'",
        board.layout().pool.start
    ));
    println!("{attempts}");
    assert_eq!(attempts.lines().count(), 31);
    // These three show that an attempt can succeed.
    let done = attempts.lines().filter_map(|it| it.strip_suffix(": done"));
    assert_eq!(
        Vec::from_iter(done),
        [
            "read the shared memory",
            "print no bytes of the root's",
            "ask for its state"
        ]
    );
    // The loop never clears its software interrupt, so one that had reached it would still show.
    let query = json!({ "command-line": "info registers", "cpu-index": hart });
    let registers = board.monitor("human-monitor-command", query);
    let mut words = registers.as_str().unwrap().split_whitespace();
    let pending = words.find(|word| *word == "mip").and(words.next()).unwrap();
    assert_eq!(u64::from_str_radix(pending, 16).unwrap() & 2, 0);
    board.assert_no_kernel_warning();
}

/// Ends the root with a script that leads to a reset, and gives the loop's report a while later.
fn outlast_the_root(board: &Board, script: &str, last_words: &str) -> Value {
    board.spawn(script);
    khv_rig::wait_until("the root to end", || {
        board.serial_log().contains(last_words)
    });
    // QEMU would have exited on a reset.
    let report = await_ticks(board, 2500);
    println!("{report}");
    assert_eq!(report["rpm"], 3000);
    report
}

#[test]
fn the_root_cannot_touch_the_sealed_control_loop_which_misses_no_tick_through_its_panic() {
    // Time here is a count of instructions, 16 ns each, so the host's load delays no tick.
    let board = Board::builder()
        .harts(3)
        .qemu_args(&["-icount", "shift=4", "-rtc", "clock=vm"])
        .qemu_args(&["-netdev", "hubport,id=unused,hubid=0"])
        .append("panic=1")
        .boot();
    // QEMU then runs the harts in turn, and shares out the time until its next timer. This one, of a
    // filter on a network that leads nowhere, keeps the root's turns well within a tick.
    let timer =
        json!({ "qom-type": "filter-buffer", "id": "turns", "netdev": "unused", "interval": 250 });
    board.monitor("object-add", timer);
    start_the_control_loop(&board, 2, "--append wait=spin");
    intrude(&board, 2);
    let report = outlast_the_root(
        &board,
        "echo c >/proc/sysrq-trigger",
        "Rebooting in 1 seconds",
    );
    assert_eq!(report["missed"], 0, "{report}");
}

#[test]
fn on_a_plain_plic_too_the_sealed_control_loop_keeps_its_device_through_the_roots_reboot() {
    let board = Board::builder().interrupts(Interrupts::Plic).boot();
    board.assert_lends_its_clock();
    start_the_control_loop(&board, 3, "");
    intrude(&board, 3);
    outlast_the_root(&board, "reboot -f", "Restarting system");
}
