//! `khv run`, `khv check` and `khv console`.

use khv_board_tests::{Board, Kind, test_both_kinds};

test_both_kinds! {
    a_reboot_or_a_crash_restarts_ends_or_keeps_the_guest_by_its_policy,
}

const PROBE: &str = "kernel = '/usr/share/khv/tests/probe'\nmemory = '16M'\n";

/// Runs a command in the background. Its output goes to `run.log`, and at its end its status to
/// `run.status`. Gives its process ID.
fn launch(board: &Board, command: &str) -> String {
    board.sh(&format!(
        "rm -f run.*
         (set +e; {command} >run.log 2>&1 & echo $! >run.pid; wait $!; echo $? >run.status) &
         await test -s run.pid; cat run.pid"
    ))
}

/// Waits for the command's end, and gives its status and output.
fn outcome(board: &Board) -> (i32, String) {
    let status = board.sh("await test -s run.status; cat run.status");
    (status.trim().parse().unwrap(), board.sh("cat run.log"))
}

#[test]
fn a_kernel_and_a_disk_need_no_file_and_piped_input_reaches_the_shell() {
    let board = Board::shared();
    let empty = board.inventory();
    board.sh("copy-rootfs disk.img; mkfifo keys");
    launch(
        &board,
        "khv run --kernel /usr/share/khv/Image --disk disk.img <>keys",
    );
    board.wait_until("grep -q 'guest# ' run.log");
    board.sh("echo 'echo sum $((6 * 7)); grep vda /proc/mounts; poweroff' >keys");

    let (status, log) = outcome(&board);
    let expected = ["Linux version", "sum 42", "/dev/vda / ext4 rw"];
    assert!(
        status == 0 && expected.iter().all(|text| log.contains(text)),
        "{status}: {log}"
    );
    assert_eq!(board.inventory(), empty);
}

#[test]
fn a_killed_daemon_is_restarted_in_its_slot_and_a_signal_cleans_up() {
    let board = Board::shared();
    let empty = board.inventory();
    board.write(
        "web.toml",
        format!("{PROBE}disk = ['b.img', 'a.img']\nrng = true\n"),
    );
    board.sh("truncate -s 1M a.img b.img");
    let run = launch(&board, "khv run web.toml");
    board.wait_until("grep -q idle run.log");

    let slot = || board.json("khv show web --json")["slots"][0].clone();
    for _ in 0..3 {
        let pid = slot()["pid"].clone();
        board.sh(&format!("kill -KILL {pid}"));
        board.wait_until(&format!(
            "khv show web | grep '^0 .*ready' | grep -qv ' {pid} '"
        ));
    }
    assert_eq!(slot()["identity"], "blk:/work/b.img");
    board.sh("khv check web.toml; mkdir copy; cp web.toml copy; ln a.img b.img copy");
    board.assert_refused(
        "khv check copy/web.toml",
        &["already named web", "b.img is also used by guest 1"],
    );

    board.sh(&format!("kill -INT {run}"));
    let (status, log) = outcome(&board);
    assert!(
        status == 0 && log.matches("starting it again").count() == 3 && !log.contains("by force"),
        "{log}"
    );
    assert_eq!(board.inventory(), empty);
    board.sh("khv check web.toml; ! pidof khv-blk khv-rng khv-console");
}

#[test]
fn a_second_signal_forces_the_guest() {
    let board = Board::shared();
    board.write(
        "web.toml",
        format!("{PROBE}append = 'probe=idle probe=spin'\nstop_timeout = '1h'"),
    );
    let run = launch(&board, "khv run web.toml");
    for seen in ["idle", "spinning"] {
        board.sh(&format!("await 'grep -q {seen} run.log'; kill {run}"));
    }
    assert_eq!(outcome(&board).0, 0);
    assert_eq!(board.sh("khv list --json"), "[]\n");
}

fn a_reboot_or_a_crash_restarts_ends_or_keeps_the_guest_by_its_policy(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    let empty = board.inventory();
    let run = format!("khv run web.toml {}", kind.flags());
    for (event, status) in [("reboot", 3), ("crash", 4)] {
        let file = |policy| {
            let scenario = format!("append = 'probe=ordered,1 probe={event}'");
            board.write(
                "web.toml",
                format!("{PROBE}{scenario}\non_{event} = '{policy}'\nrng = true\nconsole = false"),
            );
        };
        file("restart");
        launch(&board, &run);
        board.sh("await '[ $(grep -c ordered run.log) -ge 3 ]'; khv destroy web");
        assert_eq!(outcome(&board).0, 5);

        file("stop");
        assert_eq!(board.try_sh(&run).status, status);
        assert_eq!(board.inventory(), empty);

        file("keep");
        assert_eq!(board.try_sh(&run).status, status);
        assert_eq!(board.state("web"), event);
        board.sh("khv dump web - | tail -c 131072 | grep -qa probe=ordered; khv destroy web");
    }
}

#[test]
fn a_guest_outlives_a_killed_supervisor_and_destroy_takes_everything_back() {
    let board = Board::shared();
    let empty = board.inventory();
    board.write("web.toml", format!("{PROBE}rng = true"));
    let run = launch(&board, "khv run web.toml");
    board.sh(&format!("await 'grep -q idle run.log'; kill -KILL {run}"));
    outcome(&board);
    assert_eq!(board.state("web"), "running");
    board.sh("pidof khv-rng; khv destroy web; await '! pidof khv-rng khv-console'");
    assert_eq!(board.inventory(), empty);
}

#[test]
fn a_daemon_that_cannot_start_or_a_board_with_no_room_leaves_nothing_behind() {
    let board = Board::shared();
    // `khv check` does not see a lock that no guest's daemon holds.
    board.sh("truncate -s 1M a.img; khv-blk --socket-path s --disk a.img & await test -S s.ctl");
    board.write(
        "web.toml",
        format!("{PROBE}disk = {{ path = 'a.img', lock_timeout = '10ms' }}"),
    );
    board.assert_refused(
        "khv run web.toml",
        &["khv-blk: ", "the daemon of disk /work/a.img has ended"],
    );

    board.create_probe(1, "--hart-ids 2", "idle");
    board.write(
        "big.toml",
        PROBE.replace("16M", "2G") + "number = 1\nhart_ids = [2, 9]",
    );
    let phrases = [
        "guest 1 exists",
        "asks for 2 GiB",
        "hart 2 is in use by guest 1",
        "hart 9 does not exist",
    ];
    board.assert_refused("khv check big.toml", &phrases);
    board.assert_refused("khv run big.toml", &phrases);
}

#[test]
fn the_console_takes_a_pipe_or_a_terminal_and_a_device_can_join_a_running_guest() {
    let board = Board::shared();
    board.sh(
        "cd /usr/share/khv; khv create 1 --kernel Image --initrd initrd.img --append quiet
         khv-console --guest 1 &
         khv start 1
         await 'khv stats 1 | grep -q \"output_bytes  *[1-9]\"'",
    );
    board.sh(
        "{ echo 'echo sum $((6 * 7))'; await 'grep -q \"sum 42\" piped'; } | khv console 1 --linger 0 >piped
         grep 'sum 42' piped",
    );

    board.sh("echo -n 'a late disk' >disk.img; mkfifo keys
         khv-blk --guest 1 --disk disk.img &
         await 'khv list | grep -q block$'
         echo 'stty rows 31 cols 97; stty -g; khv console 1; echo status $?; stty -g' >session
         socat - EXEC:'sh session',pty,setsid,ctty,stderr <>keys >screen &
         await 'grep -q Ctrl-] screen'");
    for (keys, shown) in [
        (
            "khv-rescan; head -c 11 /dev/vda; stty size\\n",
            "a late disk31 97",
        ),
        ("sh -c 'echo sle''eping; exec cat'\\n", "sleeping"),
        ("\\003", "^C"),
        ("echo al''ive\\n", "alive"),
        ("\\035", "status 0"),
    ] {
        board.sh(&format!(
            "printf \"{keys}\" >keys; await \"grep -qF '{shown}' screen\" || ! cat screen"
        ));
    }
    board.wait_until("[ $(grep -cF \"$(head -n 1 screen)\" screen) = 2 ]");
    assert_eq!(board.state(1), "running");
}
