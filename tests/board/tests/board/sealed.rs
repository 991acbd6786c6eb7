//! Sealed guests, and devices that guests own.

use khv_abi::pages::{BLOCK_LOG, LOG_SIZE};
use khv_board_tests::{Board, Interrupts, Kind, test_both_kinds};
use serde_json::{Value, json};
use xtask::kernel::Kernel;
use xtask::workspace::Workspace;

const RTC: &str = "--device /soc/rtc@101000";
const CONTROL_LOOP: &str = "/usr/share/khv/tests/control-loop";

test_both_kinds! {
    an_owned_device_interrupts_its_guest_and_then_works_in_the_root_again,
}

fn use_the_clock(board: &Board) {
    let taken = "awk '/rtc/ { for (i = 2; $i ~ /^[0-9]+$/; i++) n += $i } END { print n }' /proc/interrupts";
    let before = board.sh(taken);
    assert_eq!(
        board.probe(RTC, "alarms,3,5"),
        "alarm 1\nalarm 2\nalarm 3\n"
    );
    // The root's driver has the registers and the interrupt back.
    // busybox cannot ask the driver for an alarm, so one in the past is set behind its back.
    board.sh(
        "cat /sys/class/rtc/rtc0/since_epoch; cd /sys/bus/platform/drivers/goldfish_rtc
         echo 101000.rtc >unbind; devmem 0x10100c 32 0; devmem 0x101008 32 0; echo 101000.rtc >bind",
    );
    board.wait_until(&format!("[ $({taken}) -gt {} ]", before.trim()));
}

fn an_owned_device_interrupts_its_guest_and_then_works_in_the_root_again(kind: Kind) {
    let board = Board::shared().with_guests(kind, "64M");
    use_the_clock(&board);

    board.create_probe(2, RTC, "idle");
    board.sh("test ! -e /sys/class/rtc/rtc0");
    let create = "khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe";
    board.assert_refused(&format!("{create} {RTC}"), &["guest 2 owns it"]);
    assert_eq!(
        board.probe("", "touch,0x101000"),
        "touch 0x101000: causes 5 7 1\n"
    );
    board.assert_no_kernel_warning();
}

#[test]
fn a_device_that_may_do_dma_needs_a_trusted_guest() {
    let board = Board::shared();
    let create = "khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe --device";
    board.assert_refused(&format!("{create} /soc/nothing"), &["no such node"]);
    board.assert_refused(&format!("{create} /soc/virtio_mmio@10001000"), &["DMA"]);
    board.sh(&format!("{create} /soc/virtio_mmio@10001000 --trusted"));
}

#[test]
fn a_sealed_guest_is_measured_served_through_its_shared_memory_and_scrubbed() {
    let board = Board::shared();
    let digest = |scenarios| {
        board.create_probe(1, "--sealed", scenarios);
        board.serve(1, "khv-rng");
        let log = board.sh("khv start 1; khv wait 1; khv logs 1");
        let private = board.read_memory(board.layout().pool.start, 14 << 20);
        assert!(private.iter().all(|&byte| byte == 0));
        let shown = board.json("khv show 1 --json; khv destroy 1");
        let digest = shown["digest"].as_str().unwrap().to_owned();
        assert_eq!(log, format!("ordered\n{digest}\n"));
        digest
    };
    let first = digest("ordered,5 digest");
    assert_eq!(digest("ordered,5 digest"), first);
    assert_ne!(digest("ordered,6 digest"), first);
    board.assert_no_kernel_warning();
}

#[test]
fn a_polled_request_takes_no_trap_whether_or_not_it_is_bounced() {
    let board = Board::shared();
    for (flags, scenario) in [("", "disk"), ("", "polled"), ("--sealed", "polled")] {
        board.sh("rm -f disk.img; truncate -s 64K disk.img");
        board.create_probe(1, flags, &format!("{scenario},1000000,0"));
        board.serve(1, "khv-blk --disk disk.img --poll always");
        board.sh("khv start 1");
        board.wait_for_log(1, "verified");
        let counts = || {
            let stats = board.json("khv stats 1 --json");
            let requests = &stats["slots"][0]["daemon"]["queues"][0]["requests"];
            [requests, &stats["traps"], &stats["interrupts"]].map(|it| it.as_u64().unwrap())
        };
        let before = counts();
        let after = khv_rig::wait_for("200 more requests", || {
            Some(counts()).filter(|now| now[0] >= before[0] + 200)
        });
        let [_, traps, interrupts] = std::array::from_fn(|i| after[i] - before[i]);
        match scenario {
            "polled" => assert_eq!((traps, after[2]), (0, 0)),
            _ => assert!(traps >= 200 && interrupts >= 50, "{traps} {interrupts}"),
        }
        // What it wrote is on the disk; and it checks what it reads, so a wiped disk ends it.
        board.sh(
            "grep -qx '[0-9]\\{7\\}' disk.img
             await 'dd if=/dev/zero of=disk.img bs=64K count=1 conv=notrunc 2>/dev/null; khv list | grep -q crash'
             khv logs 1 | grep -q 'was lost'; khv destroy 1",
        );
    }
}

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
    let log = board.read_memory(board.layout().control.start + BLOCK_LOG, LOG_SIZE as usize);
    let log = String::from_utf8_lossy(&log);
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
    use_the_clock(&board);
    start_the_control_loop(&board, 3, "");
    intrude(&board, 3);
    outlast_the_root(&board, "reboot -f", "Restarting system");
}
