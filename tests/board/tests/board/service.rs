//! A guest in service: its file is edited, its kernel replaced, and its surroundings fail.

use khv_board_tests::Board;

const PROBE: &str = "kernel = '/usr/share/khv/tests/probe'\nmemory = '16M'\nconsole = false\n";
/// A guest that reboots whenever its power button is pressed.
const REBOOTER: &str = "append = 'probe=idle probe=reboot'\n";

/// Runs `web.toml` with these lines in the background, until the guest logs `word`. The process's
/// ID is in `run.pid`, and its output in `run.log`.
fn run(board: &Board, file: &str, word: &str) {
    board.write("web.toml", file);
    board.sh(&format!(
        "khv run --no-console web.toml >run.log 2>&1 & echo $! >run.pid
         await 'khv logs web 2>/dev/null | grep -q {word}' || ! cat run.log"
    ));
}

fn press_power_button(board: &Board) {
    board.sh("await 'khv logs web | grep -q idle'; khv stop --timeout 1h web >/dev/null 2>&1 &");
}

#[track_caller]
fn await_note(board: &Board, words: &str) {
    board.sh(&format!(
        "await \"grep -q '{words}' run.log\" || ! cat run.log"
    ));
}

#[track_caller]
fn await_start(board: &Board, count: u32) {
    board.sh(&format!(
        "await 'khv show web | grep -q \"^starts  *{count}$\" && khv list | grep -q running' || ! cat run.log"
    ));
}

#[test]
fn a_reload_applies_what_can_change_live_and_names_the_rest() {
    let board = Board::shared();
    board.sh("truncate -s 1M a.img b.img");
    let file = format!("{PROBE}{REBOOTER}[[disk]]\npath = 'a.img'\n");
    run(&board, &file, "idle");
    assert_eq!(
        board.sh("khv check web.toml >/dev/null; khv reload web"),
        "nothing has changed\n"
    );
    let first = board.json("khv show web --json")["slots"][0]["pid"].clone();

    board.write("web.toml", format!("{file}iops = 'fast'\n"));
    board.assert_refused("khv reload web", &["web.toml:7:", "keeps the settings"]);

    let edited = format!("{file}iops = 700\n[[disk]]\npath = 'b.img'\n").replace("16M", "32M");
    board.write("web.toml", edited);
    assert_eq!(
        board.sh("khv reload web"),
        "applied: iops of disk /work/a.img\n\
         applied: the new disk /work/b.img\n\
         waits for the next boot: memory\n"
    );
    let guest = board.json("khv show web --json");
    assert_eq!(guest["slots"][0]["pid"], first);
    assert_eq!(guest["slots"][1]["identity"], "blk:/work/b.img");
    board.sh("khv stats web | grep -q 'iops  *700$'; khv show web | grep -q '^memory.* 16 MiB'");

    press_power_button(&board);
    board
        .wait_until("khv show web 2>&1 | grep -q '^memory.* 32 MiB' && khv list | grep -q running");
    board.sh("khv stats web | grep -q 'iops  *700$'");
    assert_eq!(board.sh("khv reload web"), "nothing has changed\n");
}

#[test]
fn a_reboot_reads_the_file_again_and_keeps_the_old_one_if_the_new_is_wrong() {
    let board = Board::shared();
    let file = format!("{PROBE}{REBOOTER}");
    run(&board, &file, "idle");
    board.write("web.toml", format!("{file}disk = 'none.img'\n"));
    press_power_button(&board);
    await_start(&board, 2);
    await_note(&board, "none.img: No such file");

    board.write(
        "web.toml",
        file.replace("probe=idle", "probe=slots probe=idle") + "rng = true",
    );
    press_power_button(&board);
    await_start(&board, 3);
    board.wait_until("khv logs web | grep -q 'slot 0 device 4'");
}

#[test]
fn a_reboot_survives_memory_that_cannot_be_had_and_a_daemon_that_no_longer_starts() {
    let board = Board::shared();
    board.sh("truncate -s 1M a.img b.img");
    let file = format!("{PROBE}{REBOOTER}disk = 'a.img'\n");
    run(&board, &file, "idle");
    // Only the module finds that this is outside the pool, by when the guest has been destroyed.
    board.write("web.toml", format!("{file}memory_base = '1T'"));
    press_power_button(&board);
    await_note(&board, "the settings that it had");
    board.wait_until("khv list | grep -q running");

    board.sh("rm a.img; kill -KILL $(pidof khv-blk)");
    await_note(&board, "before it was ready");
    press_power_button(&board);
    await_note(&board, "does not start");
    board.write("web.toml", file.replace("a.img", "b.img"));
    board.wait_until("khv list | grep -q running && khv show web | grep -q b.img");
}

#[test]
fn a_live_change_that_the_file_has_dropped_ends_with_the_next_reboot() {
    let board = Board::shared();
    let file = format!("{PROBE}{REBOOTER}[rng]\n");
    run(&board, &file, "idle");
    let rate =
        || board.json("khv stats web --json")["slots"][0]["daemon"]["device"]["rate"].clone();
    board.write("web.toml", format!("{file}rate = 500"));
    board.sh("khv reload web");
    assert_eq!(rate(), 500);
    board.write("web.toml", &file);
    press_power_button(&board);
    await_start(&board, 2);
    assert_eq!(rate(), 1 << 20);
}

#[test]
fn a_kernel_that_is_missing_or_half_copied_at_a_reboot_is_waited_for() {
    let board = Board::shared();
    board.sh("cp /usr/share/khv/tests/probe whole; cp whole kernel; mkfifo rest");
    run(
        &board,
        &(PROBE.replace("/usr/share/khv/tests/probe", "kernel") + REBOOTER),
        "idle",
    );

    board.sh("rm kernel");
    press_power_button(&board);
    await_note(&board, "No such file");
    board.sh("head -c 5000 whole >part; mv part kernel");
    await_note(&board, "cut short");
    // Whole, but its writer still has it open.
    board.sh("cat whole rest >kernel &");
    await_note(&board, "being written");
    assert_eq!(board.state("web"), "reboot");
    board.sh(": >rest");
    await_start(&board, 2);
}

#[test]
fn a_stuck_daemon_costs_a_rebooting_guest_only_time() {
    let board = Board::shared();
    run(&board, &format!("{PROBE}{REBOOTER}rng = true"), "idle");
    let stuck = board.sh("pidof khv-rng");
    board.sh(&format!("kill -STOP {stuck}"));
    press_power_button(&board);
    await_start(&board, 2);
    assert_ne!(board.sh("pidof khv-rng"), stuck);
    assert_eq!(
        board.json("khv show web --json")["slots"][0]["state"],
        "ready"
    );
}

#[test]
fn output_that_nobody_reads_holds_up_neither_a_restart_nor_a_stop() {
    let board = Board::shared();
    let empty = board.inventory();
    board.write(
        "web.toml",
        format!("{PROBE}append = 'probe=tick'\nrng = true\nstop_timeout = 0"),
    );
    // The pipe is full before `khv run` has written a byte.
    board.sh("mkfifo out; exec 3<>out
              head -c 65536 /dev/zero >out
              khv run web.toml </dev/null >out 2>&1 & run=$!
              await 'khv logs web 2>/dev/null | grep -q \"tick 3\"'
              old=$(pidof khv-rng); kill -KILL $old
              await \"khv show web | grep '^0 .*ready' | grep -qv ' $old '\"
              kill $run; await '! [ -e /dev/khv1 ]'; wait $run");
    assert_eq!(board.inventory(), empty);
}

#[test]
fn the_end_of_a_crashed_guests_log_is_printed_before_it_goes() {
    let board = Board::shared();
    board.write("web.toml", format!("{PROBE}append = 'probe=crash'"));
    let output = board.try_sh("khv run --no-console web.toml 2>&1");
    assert_eq!(output.status, 4);
    assert!(output.stdout.contains("crashing as asked"), "{output:?}");
}

#[test]
fn a_hang_up_right_behind_a_terminate_is_one_request() {
    let board = Board::shared();
    board.sh("truncate -s 1M a.img");
    let file = format!(
        "{PROBE}append = 'probe=disk,100,20 probe=idle'\ndisk = 'a.img'\nstop_timeout = '1h'"
    );
    run(&board, &file, "verified");
    board.sh(
        "run=$(cat run.pid); kill -TERM $run; await 'grep -q asking run.log'; kill -HUP $run
              await '! [ -e /dev/khv1 ]'",
    );
    let log = board.sh("cat run.log");
    assert!(
        !log.contains("by force") && !log.contains("killed"),
        "{log}"
    );
    board.sh("grep -q 0000099 a.img");
}

#[test]
fn a_sealed_guest_that_will_not_stop_keeps_its_daemons() {
    let board = Board::shared();
    // It passes over two presses of its button.
    let scenario = "append = 'probe=idle probe=idle probe=idle probe=off'";
    run(
        &board,
        &format!("{PROBE}{scenario}\nsealed = true\nrng = true\nstop_timeout = '1s'"),
        "idle",
    );
    let daemon = board.sh("pidof khv-rng");
    board.sh("kill $(cat run.pid)");
    await_note(&board, "keeps its daemons");
    assert_eq!(board.sh("pidof khv-rng"), daemon);
    assert_eq!(board.state("web"), "running");
    board.sh(
        "await 'khv stop --timeout 1 web 2>/dev/null; ! [ -e /dev/khv1 ]'; await '! pidof khv-rng'",
    );
}

#[test]
fn a_named_guests_addresses_outlast_its_number_and_a_new_disk() {
    let board = Board::shared();
    board.sh("truncate -s 1M a.img; ip link add br0 type bridge");
    let file = format!("{PROBE}append = 'probe=idle'\nnet.bridge = 'br0'\nvsock = 'web.vsock'\n");
    board.write("other.toml", &file);
    let addresses = |file: &str| {
        run(&board, file, "idle");
        let found = board.sh("khv stats web | grep -E '^ *(mac|guest_cid) ' | xargs");
        board.assert_refused("khv check other.toml", &["web.vsock is also used by guest"]);
        board.sh("khv stop web; await \"! [ -d /proc/$(cat run.pid) ]\"");
        found
    };
    let first = addresses(&file);
    assert_eq!(first.split_whitespace().count(), 4, "{first}");
    board.create_probe(1, "", "idle");
    assert_eq!(addresses(&format!("{file}disk = 'a.img'")), first);
}

#[test]
fn a_dump_holds_up_no_stop_and_an_interrupted_one_leaves_no_file() {
    let board = Board::shared();
    board.sh(
        "khv create 1 --memory 256M --kernel /usr/share/khv/tests/probe --append probe=tick
              khv start 1; mkdir out; mkfifo pipe; exec 3<>pipe
              khv dump 1 - >pipe & dump=$!
              head -c 4 pipe | grep -q ELF
              khv stop --force 1
              kill $dump

              khv dump 1 out/core & dump=$!
              until ls -l /proc/$dump/fd | grep -q /out/; do :; done
              kill -KILL $dump; ! wait $dump",
    );
    assert_eq!(board.sh("ls -A out"), "");
}

#[test]
fn start_waits_for_a_daemon_whatever_it_is_called() {
    let board = Board::shared();
    board.create_probe(1, "", "slots");
    board.sh("cp $(command -v khv-rng) entropy
              taskset 1 sh -c 'env ./entropy --guest 1 >/dev/null 2>&1 & khv start 1'
              khv wait 1; khv logs 1 | grep 'slot 0 device 4'");
}

#[test]
fn stats_and_set_reach_a_daemon_by_its_socket_on_a_machine_without_khv() {
    let board = Board::shared();
    board.sh("khv-rng --socket-path rng.sock & await test -S rng.sock.ctl");
    let elsewhere =
        |command: &str| format!("unshare -m sh -ec 'mount -t tmpfs none /dev; {command}'");
    board.sh(&elsewhere("khv set ./rng.sock rate=4K"));
    for path in ["./rng.sock", "/work/rng.sock.ctl"] {
        let stats = board.json(&elsewhere(&format!("khv stats --json {path}")));
        assert_eq!(stats["device"]["rate"], 4096, "{stats}");
    }
    board.assert_refused("khv set ./rng.sock colour=red", &["no setting", "rate"]);
    board.assert_refused("khv stats ./none", &["./none"]);
}
