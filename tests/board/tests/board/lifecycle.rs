//! Creating, starting, stopping and destroying guests, and what is refused on the way.

use std::process::Command;

use khv_board_tests::{Board, Kind, test_both_kinds};

test_both_kinds! {
    a_broken_image_is_never_listed_as_running_and_the_second_start_works,
    a_guest_that_powers_off_reboots_or_crashes_takes_down_only_itself,
    stop_asks_first_and_forces_a_guest_that_does_not_listen,
    of_commands_that_run_at_once_one_wins,
    a_command_that_is_killed_at_any_ioctl_leaves_nothing_stranded,
}

const PROBE: &str = "/usr/share/khv/tests/probe";
const IMAGE: &str = "/usr/share/khv/Image";

#[test]
fn an_unpatched_firmware_and_a_missing_module_are_named_with_their_remedies() {
    let board = Board::builder().stock_firmware().boot();
    for (change, cause, remedy) in [
        (
            "true",
            "the firmware has no KHV extension",
            "KHV's build of OpenSBI",
        ),
        ("rmmod khv", "the khv module is not loaded", "modprobe khv"),
    ] {
        board.sh(change);
        for command in [&format!("khv create 1 --kernel {PROBE}"), "khv doctor"] {
            let output = board.try_sh(&format!("{command} 2>&1"));
            let explained = output.stdout.contains(cause) && output.stdout.contains(remedy);
            assert!(output.status == 1 && explained, "{output:?}");
        }
        assert_eq!(board.sh("nproc; test ! -e /dev/khv1"), "4\n");
    }
}

#[test]
fn an_unknown_guest_or_one_that_exists_is_refused() {
    let board = Board::shared();
    board.create_probe(2, "--name web", "idle");
    for command in [
        "start 1",
        "stop 1",
        "destroy 1",
        "logs 1",
        "stats 1",
        "console 1",
    ] {
        board.assert_refused(
            &format!("khv {command}"),
            &["there is no guest 1", "guest 2 (web)"],
        );
    }
    board.assert_refused("khv wait db", &["there is no guest db"]);
    board.assert_refused(
        &format!("khv create 2 --kernel {PROBE}"),
        &["guest 2 (web) exists"],
    );
    board.assert_refused(
        &format!("khv create web --kernel {PROBE}"),
        &["already named web"],
    );
    board.assert_refused("khv console web", &["khv-console --guest 2"]);
}

#[test]
fn when_memory_or_harts_run_out_the_error_says_which_and_destroying_a_guest_helps() {
    let board = Board::shared();
    let empty = board.inventory();
    let create = |id, memory| format!("khv create {id} --memory {memory} --kernel {PROBE}");
    board.assert_refused(
        &create(1, "64G"),
        &["asks for 64 GiB", "the pool has 1 GiB"],
    );
    board.sh(&create(1, "768M"));
    board.assert_refused(
        &create(2, "512M"),
        &["512 MiB", "is 256 MiB", "guest 1 holds 768 MiB"],
    );
    board.sh(&format!("khv destroy 1; {}", create(2, "512M")));

    board.sh(&format!("{}; {}", create(1, "2M"), create(3, "2M")));
    board.assert_refused(
        &create(4, "2M"),
        &["asks for 1 hart", "guest 3 holds 1 hart"],
    );
    board.sh(&format!("khv destroy 3; {}", create(4, "2M")));
    board.sh("khv destroy 1; khv destroy 2; khv destroy 4");
    assert_eq!(board.inventory(), empty);
}

#[test]
fn a_start_waits_for_a_daemon_that_the_shell_has_only_just_forked() {
    let board = Board::shared();
    // On one CPU, and with several programs to go through, the daemon loses the race.
    for launcher in ["", "env env env", "timeout 100 env"] {
        board.create_probe(1, "--name dice", "ordered,2");
        let log = board.sh(&format!(
            "taskset 1 sh -c '{launcher} khv-rng --guest dice & khv start 1'
             khv wait 1; khv logs 1; khv destroy 1; ! pidof khv-rng"
        ));
        assert_eq!(log, "ordered\n", "with {launcher:?}");
    }
}

fn a_broken_image_is_never_listed_as_running_and_the_second_start_works(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    // Zeros are illegal instructions.
    board.write("kernel", [0; 4096]);
    let create = format!("khv create 1 {} --memory 16M --kernel kernel", kind.flags());
    board.sh(&format!("{create} --flat; khv start 1"));
    assert_eq!(
        (board.try_sh("khv wait 1").status, &*board.state(1)),
        (4, "crash")
    );
    board.sh(&format!(
        "khv destroy 1; cp {PROBE} kernel
         {create} --append probe=ordered,2"
    ));
    let daemon = board.serve(1, "khv-rng");

    for run in 1..=2 {
        board.sh(&format!("head -c 2000 {PROBE} >kernel"));
        board.assert_refused("khv start 1", &["/work/kernel", "cut short"]);
        board.sh(&format!("cp {PROBE} kernel; cd /; khv start 1; khv wait 1"));
        assert_eq!(board.sh("khv logs 1"), "ordered\n".repeat(run));
    }
    assert_eq!(board.json("khv show 1 --json")["slots"][0]["pid"], daemon);
}

fn a_guest_that_powers_off_reboots_or_crashes_takes_down_only_itself(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    board.create_probe(2, "", "idle");
    assert_eq!(board.try_sh("khv wait 2").status, 6);
    board.sh("khv start 2");
    board.assert_refused("khv start 2", &["already running"]);
    for (scenario, status, state) in [
        ("off", 0, "power-off"),
        ("reboot", 3, "reboot"),
        ("crash", 4, "crash"),
    ] {
        board.create_probe(1, "", scenario);
        assert_eq!(board.try_sh("khv start 1; khv wait 1").status, status);
        assert_eq!([board.state(1), board.state(2)], [state, "running"]);
        board.sh("khv destroy 1");
    }
    assert_eq!(board.try_sh("khv wait 2 --timeout 0.1").status, 124);
}

fn stop_asks_first_and_forces_a_guest_that_does_not_listen(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    board.create_probe(1, "", "idle");
    board.create_probe(2, "", "spin");
    board.create_probe(3, "", "idle spin");
    for (id, ready, flags, says, state) in [
        (1, "idle", "", "", "power-off"),
        (2, "spinning", "--timeout 1h", "does not listen", "forced"),
        (3, "idle", "--timeout 3", "within 3 s", "forced"),
    ] {
        board.sh(&format!("khv start {id}"));
        board.wait_for_log(id, ready);
        let said = board.sh(&format!("khv stop {id} {flags} 2>&1; khv stop {id}"));
        assert!(
            said.contains(says) && said.is_empty() == says.is_empty(),
            "{said}"
        );
        assert_eq!(board.state(id), state);
    }
}

#[test]
fn a_kernel_is_unpacked_or_refused_by_name() {
    let board = Board::shared();
    board.sh(&format!(
        "gzip <{PROBE} >probe.gz; head -c 3000000 {IMAGE} >short"
    ));
    board.sh("khv create 1 --memory 2M --kernel probe.gz --append probe=off");
    board.finish_probe(1);

    board.sh(&format!(
        "cp {PROBE} x86; printf '>' | dd of=x86 bs=1 seek=18 conv=notrunc"
    ));
    board.assert_refused("khv create 1 --kernel x86", &["an ELF file for x86"]);
    board.assert_refused(
        "khv create 1 --kernel short",
        &["the kernel short", "cut short"],
    );
    board.assert_refused(
        &format!("khv create 1 --memory 16M --kernel {IMAGE}"),
        &[IMAGE, "only 16 MiB"],
    );
    board.assert_refused(
        &format!("khv create 1 --kernel {IMAGE} --initrd none"),
        &["the initrd none"],
    );
}

#[test]
fn gdb_opens_the_core_of_a_crashed_guest() {
    let board = Board::shared();
    board.create_probe(1, "--memory 2M", "crash");
    board.try_sh("khv start 1; khv wait 1");
    let base = board.json("khv show 1 --json")["memory_base"]
        .as_u64()
        .unwrap();
    let text = board.sh("khv dump 1 core; khv dump 1 - | cmp - core; gzip <core | base64");
    board.assert_refused("khv dump 1 core", &["File exists"]);

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("text"), text).unwrap();
    let script = format!(
        "base64 -d text | gunzip >core && gdb-multiarch -batch -nx -c core -ex 'p/x $a7' \
         -ex 'p $pc > {base:#x}' -ex 'find {base:#x}, +0x200000, \"probe=crash\"'"
    );
    let output = Command::new("sh")
        .args(["-c", &script])
        .current_dir(&folder)
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    // The guest's last act was to call the reset extension.
    let expected = ["$1 = 0x53525354", "$2 = 1", "1 pattern found"];
    assert!(
        expected.iter().all(|line| said.contains(line)),
        "{output:?}"
    );
}

fn of_commands_that_run_at_once_one_wins(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    let empty = board.inventory();
    let winners = |command: &str| {
        let race = format!("for n in 1 2 3; do {{ {command} && echo won; }} & done; wait");
        board.try_sh(&race).stdout.matches("won").count()
    };
    for number in ["$n", "1"] {
        let create = format!(
            "khv create {number} {} --name web --memory 16M --kernel {PROBE}",
            kind.flags()
        );
        assert_eq!(winners(&create), 1);
        assert_eq!(winners("khv start web"), 1);
        assert_eq!(board.json("khv show web --json")["starts"], 1);
        assert_eq!(winners("khv stop --force web"), 3);
        board.sh("khv start web");
        board.try_sh("khv logs -f web & khv wait web & khv top -n 3 -d 0.1 & khv stop web & khv destroy web; wait");
        assert_eq!(board.inventory(), empty);
        assert_eq!(board.sh("ls /run/khv/names"), "");
    }
    board.assert_no_kernel_warning();
}

fn a_command_that_is_killed_at_any_ioctl_leaves_nothing_stranded(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    let empty = board.inventory();
    let create = format!(
        "khv create 1 {} --name web --memory 16M --kernel {PROBE} --append probe=ordered,1",
        kind.flags()
    );
    let serve = "khv-rng --guest web &";
    // Kills the command as it enters its first ioctl, then its second, until it has no more.
    let at_each_ioctl = |command: &str, check: &dyn Fn(bool)| {
        let finishes = |nth: &u32| {
            let strace = format!(
                "strace -o /dev/null -e trace=ioctl -e inject=ioctl:signal=KILL:when={nth}"
            );
            let output = board.try_sh(&format!("{strace} {command}"));
            assert!(output.status == 0 || output.status == 137, "{output:?}");
            check(output.status == 0);
            output.status == 0
        };
        assert!((1..30).find(finishes).unwrap() > 3);
    };

    at_each_ioctl(&create, &|finished| {
        if !finished {
            assert_eq!(board.inventory(), empty);
        }
    });
    board.sh(serve);
    at_each_ioctl("khv start web", &|finished| {
        let start = if finished { "" } else { "khv start web;" };
        board.sh(&format!("{start} khv wait web"));
    });
    at_each_ioctl("khv destroy web", &|_| {
        if board.try_sh("khv show 1").status == 0 {
            board.sh("test -L /run/khv/names/web; khv destroy web");
        }
        assert_eq!(board.inventory(), empty);
        board.sh(&create);
    });
    board.assert_no_kernel_warning();
}

#[test]
fn stats_begin_with_the_totals_and_survive_a_stuck_or_dead_daemon() {
    let board = Board::shared();
    board.create_probe(1, "", "ordered,3");
    let daemon = board.serve(1, "khv-rng");
    let text = board.sh("khv start 1; khv wait 1; khv set 1 rng rate=2M; khv stats 1 --json");
    let keys: Vec<_> = text.split('"').skip(1).step_by(2).take(4).collect();
    assert_eq!(keys, ["traps", "doorbells", "interrupts", "sync_accesses"]);
    let slot = || board.json("khv stats 1 --json")["slots"][0].clone();
    assert_eq!(
        [&slot()["notifies"], &slot()["daemon"]["device"]["rate"]],
        [6, 2 << 20]
    );
    let top = board.sh("khv top -n 1 -d 0.1");
    assert!(
        top.contains("reserved for guest 1") && top.contains(" rng "),
        "{top}"
    );

    board.sh(&format!("kill -STOP {daemon}"));
    assert!(
        slot()["daemon_error"]
            .as_str()
            .unwrap()
            .contains("does not answer")
    );
    board.sh(&format!(
        "kill -KILL {daemon}; await 'khv list | grep -q \"rng(no-daemon)\"'"
    ));
    assert_eq!(
        (&slot()["notifies"], slot()["daemon"].is_null()),
        (&6.into(), true)
    );
}

#[test]
fn a_cluster_refuses_what_it_cannot_back_and_returns_all_its_memory() {
    let board = Board::shared();
    let empty = board.inventory();
    let create = |flags| format!("khv create 2 --cluster pen --kernel {PROBE} {flags}");
    board.assert_refused(&create(""), &["there is no cluster pen"]);
    board.assert_refused(
        "khv cluster create pen --memory 2G",
        &["2 GiB", "only 1 GiB"],
    );
    board.sh("khv cluster create pen --memory 64M");
    board.assert_refused("khv cluster create pen --memory 2M", &["it exists"]);
    board.assert_refused(&create("--memory 128M"), &["needs 128 MiB"]);

    board.sh(&create("--memory 128M --min-memory 16M --append probe=off"));
    board.sh("khv start 2; khv wait 2");
    board.assert_refused("khv cluster destroy pen", &["guest 2 lives in it"]);
    board.assert_refused("khv balloon 2 32M", &["khv-balloon --guest 2"]);
    let backing = || board.json("khv show 2 --json")["backing"].clone();
    let before = backing();
    assert_eq!(before["minimum"], 16 << 20);
    board.sh("khv dump 2 core; tail -c 131072 core | grep -qa probe=off");
    assert_eq!(backing(), before, "the dump took frames");
    assert!(board.total(2, "exits") > 0);
    board.sh("khv destroy 2; khv cluster destroy pen");
    assert_eq!(board.inventory(), empty);
}
