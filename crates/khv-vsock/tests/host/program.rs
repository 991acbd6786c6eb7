//! The command line, the sandbox and the exit.

use khv_rig::Process;

use crate::common::*;

#[test]
fn bad_flags_are_refused_by_value_and_leave_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let long = format!("--uds-path {}", "p".repeat(97));
    for (flags, complaint) in [
        ("--uds-path v --guest-cid 2", "CID 2 is reserved"),
        (
            "--uds-path v --guest-cid 4294967295",
            "CID 4294967295 is reserved",
        ),
        ("--uds-path v --peer 3=w", "peer 3 has this guest's own CID"),
        (
            "--uds-path v --peer 4=w --peer 4=x",
            "peer 4 is given twice",
        ),
        ("--uds-path v --peer 4", "as in 4="),
        ("--uds-path v --peer 4=gone/w", "no folder \"gone\""),
        ("--uds-path v --buffer-size 1G", "1 GiB is out of range"),
        ("--uds-path v --max-connections 0", "0 connections"),
        ("--uds-path vhost", "a running process has a socket there"),
        (&long, "has 97 bytes"),
    ] {
        let mut command = command(folder.path());
        let mut daemon = Process::spawn(
            command
                .args(["--socket-path", "vhost"])
                .args(flags.split(' ')),
        );
        assert!(!daemon.wait().success());
        assert!(daemon.output().contains(complaint), "{flags}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn the_daemon_gives_its_cid_idles_in_a_sandbox_and_leaves_no_socket() {
    let mut host = Host::start(&["--guest-cid", "77"]);
    let mut guest = host.guest(77);
    assert_eq!(guest.driver.frontend.config(0, 8), 77u64.to_le_bytes());
    assert_works(&host, &mut guest);
    host.daemon.wait_until_idle();
    let status = std::fs::read_to_string(format!("/proc/{}/status", host.daemon.id())).unwrap();
    assert!(status.contains("Seccomp:\t2") && status.contains("CapEff:\t0000000000000000"));

    assert!(host.daemon.terminate().success());
    assert_eq!(host.folder.path().read_dir().unwrap().count(), 0);
}
