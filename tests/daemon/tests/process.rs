//! Flags, signals and logs.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use khv_client::sys::{CapabilitySet, capabilities};
use khv_daemon_tests::{SOCKET, Site, draw, thread_status};
use khv_rig::{Process, wait_until};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde_json::{Value, json};

const PROBE: &str = env!("CARGO_BIN_EXE_probe");

fn may(capability: CapabilitySet) -> bool {
    capabilities(None).unwrap().effective.contains(capability)
}

#[test]
fn print_capabilities_ignores_every_other_flag() {
    let site = Site::new(PROBE);
    let output = site
        .command([
            "--socket-path",
            SOCKET,
            "--nonsense",
            "--print-capabilities",
        ])
        .output()
        .unwrap();
    assert!(output.status.success());
    let printed: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(printed, json!({ "type": "rng", "features": ["a-feature"] }));
    assert!(site.files().is_empty());
}

#[test]
fn a_wrong_flag_is_refused_by_name_and_leaves_nothing() {
    let site = Site::new(PROBE);
    for (flags, phrase) in [
        ("--guest 17", "from 1 to 16"),
        ("--guest no-such-guest-of-ours", "khv list"),
        ("--guest 1 --socket-path s", "cannot be used with"),
        ("--socket-path s --slot 1", "--slot"),
        ("--socket-path s --cpu 1023", "CPU 1023"),
        ("--socket-path s --cpu 3-1", "runs backwards"),
        ("--socket-path s --rt-priority 100", "from 1 to 99"),
        ("--socket-path s --poll 50", "no unit"),
        ("--socket-path s --control absent/c", "no folder"),
    ] {
        site.assert_refused(&mut site.command(flags.split(' ')), &[phrase]);
    }
}

#[test]
fn each_ending_signal_ends_a_serving_daemon_cleanly() {
    let site = Site::new(PROBE);
    for (signal, flags) in [
        (libc::SIGTERM, &[][..]),
        (libc::SIGINT, &[]),
        (libc::SIGTERM, &["--poll"]),
    ] {
        let mut daemon = site.start(flags);
        let mut guest = site.frontend();
        draw(&mut guest);
        daemon.signal(signal);
        assert_eq!(daemon.wait().code(), Some(0));
        assert_eq!((site.files(), daemon.output()), Default::default());
    }
}

#[test]
fn a_frontend_that_stalls_in_mid_message_does_not_hold_up_the_exit() {
    let site = Site::new(PROBE);
    let mut daemon = site.start(&[]);
    let mut stream = std::os::unix::net::UnixStream::connect(site.path(SOCKET)).unwrap();
    std::io::Write::write_all(&mut stream, &[1, 0, 0]).unwrap();
    daemon.wait_until_idle();
    assert_eq!(daemon.terminate().code(), Some(0));
}

#[test]
fn a_daemon_that_is_stopped_and_continued_serves_on() {
    let site = Site::new(PROBE);
    let mut daemon = site.start(&[]);
    let mut guest = site.frontend();
    daemon.signal(libc::SIGSTOP);
    wait_until("the stop", || {
        thread_status(&daemon, "State")
            .iter()
            .all(|(_, state)| state.starts_with('T'))
    });
    daemon.signal(libc::SIGCONT);
    draw(&mut guest);
    assert!(daemon.terminate().success());
}

#[test]
fn a_write_past_the_file_size_limit_fails_and_the_daemon_lives() {
    let site = Site::new(PROBE);
    let flags = ["--socket-path", SOCKET, "--sandbox", "off"];
    let mut daemon = Process::spawn(&mut site.wrapped(&["prlimit", "--fsize=1"], flags));
    daemon.wait_for_socket(site.path(SOCKET));
    let error = site.set("try", "write file").unwrap_err();
    assert!(error.contains("File too large"), "{error}");
}

#[test]
fn a_panic_is_reported_and_ends_the_daemon_with_no_socket_left() {
    let site = Site::new(PROBE);
    let mut command = site.wrapped(&["prlimit", "--core=0"], ["--socket-path", SOCKET]);
    let mut daemon = Process::spawn(command.env("RUST_BACKTRACE", "1"));
    daemon.wait_for_socket(site.path(SOCKET));
    site.set("try", "panic on purpose").unwrap_err();
    assert_eq!(daemon.wait().signal(), Some(libc::SIGABRT));
    assert!(daemon.output().contains("on purpose"));
    assert!(site.files().is_empty());
}

#[test]
fn only_workers_are_pinned() {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let allowed: Vec<_> = (0..CpuSet::count())
        .filter(|&cpu| allowed.is_set(cpu).unwrap())
        .collect();
    let cpu = allowed.last().unwrap().to_string();
    let site = Site::new(PROBE);
    let daemon = site.start(&["--cpu", &cpu]);
    let mut guest = site.frontend();
    draw(&mut guest);
    let threads = thread_status(&daemon, "Cpus_allowed_list");
    let pinned = threads.iter().filter(|(_, cpus)| *cpus == cpu).count();
    assert_eq!(
        pinned,
        if allowed.len() > 1 { 1 } else { threads.len() },
        "{threads:?}"
    );
}

#[test]
fn a_real_time_priority_reaches_the_worker_or_is_refused_at_the_start() {
    let site = Site::new(PROBE);
    let flags = ["--socket-path", SOCKET, "--rt-priority", "7"];
    let mut unprivileged = site.wrapped(&["prlimit", "--rtprio=0", "unshare", "--user"], flags);
    site.assert_refused(&mut unprivileged, &["priority 7", "CAP_SYS_NICE"]);

    if may(CapabilitySet::SYS_NICE) {
        let daemon = site.start(&flags[2..]);
        let mut guest = site.frontend();
        draw(&mut guest);
        let policies = khv_rig::sh(&format!("chrt --all-tasks --pid {}", daemon.id()));
        assert_eq!(policies.matches("SCHED_FIFO").count(), 1, "{policies}");
        assert!(policies.contains("priority: 7"), "{policies}");
    }
}

#[test]
fn locked_memory_includes_the_guests_or_is_refused_at_the_start() {
    let site = Site::new(PROBE);
    let flags = ["--socket-path", SOCKET, "--lock-memory"];
    let mut unprivileged = site.wrapped(&["prlimit", "--memlock=4096", "unshare", "--user"], flags);
    site.assert_refused(&mut unprivileged, &["lock memory", "ulimit -l"]);

    if may(CapabilitySet::IPC_LOCK) {
        let daemon = site.start(&flags[2..]);
        let mut guest = site.frontend();
        draw(&mut guest);
        let locked = &thread_status(&daemon, "RssShmem")[0].1;
        let kib: u64 = locked.trim_end_matches(" kB").parse().unwrap();
        assert!(kib << 10 >= guest.memory.size(), "{locked}");
    }
}

#[test]
fn a_worker_sleeps_unless_it_is_told_to_poll_always() {
    let site = Site::new(PROBE);
    for flags in [&[][..], &["--poll", "off"], &["--poll=2ms"], &["--poll"]] {
        let daemon = site.start(flags);
        let mut guest = site.frontend();
        draw(&mut guest);
        match flags {
            ["--poll"] => wait_until("the worker to spin", || daemon.cpu_time().as_millis() > 300),
            _ => daemon.wait_until_idle(),
        }
    }
}

#[test]
fn a_flood_of_log_lines_is_cut_short_counted_and_escaped() {
    let site = Site::new(PROBE);
    let mut daemon = site.start(&[]);
    daemon.wait_for("a count of what was left out", |daemon| {
        site.set("try", "log \x1b[2J\nprobe: forged").unwrap();
        daemon
            .output()
            .contains("more like this were left out")
            .then_some(())
    });
    let output = daemon.output();
    assert!(output.lines().count() < 100, "{output}");
    let escaped = r"probe: warning: the guest says \u{1b}[2J\nprobe: forged";
    assert!(
        output.lines().all(|line| line.starts_with(escaped)),
        "{output}"
    );
}

#[test]
fn the_log_level_can_change_while_the_daemon_runs() {
    let site = Site::new(PROBE);
    let daemon = site.start(&["--log-level", "error"]);
    site.set("try", "log quiet").unwrap();
    assert_eq!(daemon.output(), "");
    site.set("log-level", "debug").unwrap();
    site.set("try", "debug loud").unwrap();
    assert_eq!(
        daemon.output().matches("probe: debug: loud\n").count(),
        1000
    );
}

#[test]
fn a_log_that_nobody_reads_does_not_stall_the_daemon() {
    let site = Site::new(PROBE);
    let mut command = site.command(["--socket-path", SOCKET, "--log-level", "debug"]);
    let mut daemon = command.stderr(Stdio::piped()).spawn().unwrap();
    let megabyte = format!("debug {}", "x".repeat(1000));
    let logged = khv_rig::poll_for(khv_rig::DEADLINE, || site.set("try", &megabyte).ok());
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    assert!(logged.is_some());
}
