//! Each attempt is made twice: it works under `--sandbox off`, so the sandbox is what stops it.

use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixListener};

use khv_daemon_tests::{SOCKET, Site, draw, thread_status};
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, listen, socket,
};

const PROBE: &str = env!("CARGO_BIN_EXE_probe");

/// Whether Landlock's ABI is at least `version`.
fn has_landlock(version: libc::c_long) -> bool {
    // SAFETY: with this flag the call only reports the version.
    version <= unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1) }
}

#[track_caller]
fn assert_works_unconfined(site: &Site, flags: &[&str], attempt: &str) {
    let _daemon = site.start(&[flags, &["--sandbox", "off"]].concat());
    assert_eq!(site.set("try", attempt), Ok(()), "{attempt}");
}

#[track_caller]
fn assert_fatal(site: &Site, flags: &[&str], attempt: &str) {
    let mut daemon = site.start(flags);
    assert!(site.set("try", attempt).is_err(), "{attempt}");
    assert_eq!(daemon.wait().code(), Some(128 + libc::SIGSYS), "{attempt}");
    assert!(
        daemon
            .output()
            .contains("probe: the sandbox refused system call")
    );
    assert!(!site.path("vhost.sock.ctl").exists());
    assert_works_unconfined(site, flags, attempt);
}

#[track_caller]
fn assert_fails(site: &Site, flags: &[&str], attempt: &str, errno: i32) {
    let daemon = site.start(flags);
    let error = site.set("try", attempt).expect_err(attempt);
    assert!(
        error.ends_with(&format!("(os error {errno})")),
        "{attempt}: {error}"
    );
    drop(daemon);
    assert_works_unconfined(site, flags, attempt);
}

#[test]
fn every_thread_is_filtered_and_has_no_capabilities() {
    let site = Site::new(PROBE);
    let daemon = site.start(&[]);
    let mut guest = site.frontend();
    draw(&mut guest);
    let none = "0000000000000000";
    for (field, wanted) in [
        ("Seccomp", "2"),
        ("NoNewPrivs", "1"),
        ("CapPrm", none),
        ("CapEff", none),
    ] {
        let threads = thread_status(&daemon, field);
        assert!(
            threads.len() >= 3 && threads.iter().all(|(_, value)| value == wanted),
            "{threads:?}"
        );
    }
}

#[test]
fn no_file_can_be_opened_or_removed() {
    let site = Site::new(PROBE);
    std::fs::write(site.path("disk.img"), "data").unwrap();
    assert_fails(&site, &[], "read disk.img", libc::ENOSYS);
    assert_fails(&site, &[], "write disk.img", libc::ENOSYS);
    assert_fatal(&site, &[], "remove disk.img");
}

#[test]
fn no_process_can_be_started_or_signalled_and_no_code_made() {
    let site = Site::new(PROBE);
    let signal = format!("signal {}", std::process::id());
    for attempt in [
        "fork",
        "exec absent",
        &signal,
        "map-code",
        "make-code",
        "ioctl",
    ] {
        assert_fatal(&site, &[], attempt);
    }
}

#[test]
fn no_socket_can_be_reached_or_made() {
    let site = Site::new(PROBE);
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let _stream = UnixListener::bind(site.path("stream.sock")).unwrap();
    let _datagram = UnixDatagram::bind(site.path("datagram.sock")).unwrap();
    let (kind, flags) = (SockType::SeqPacket, SockFlag::empty());
    let seqpacket = socket(AddressFamily::Unix, kind, flags, None).unwrap();
    let address = UnixAddr::new(&site.path("seqpacket.sock")).unwrap();
    bind(seqpacket.as_raw_fd(), &address).unwrap();
    listen(&seqpacket, Backlog::new(1).unwrap()).unwrap();

    assert_fatal(&site, &[], &format!("tcp {}", tcp.local_addr().unwrap()));
    for kind in ["stream", "datagram", "seqpacket", "listen"] {
        assert_fatal(&site, &[], &format!("{kind} {kind}.sock"));
    }
}

#[test]
fn a_client_reaches_its_frontend_and_no_other_socket() {
    let site = Site::new(PROBE);
    let _other = UnixListener::bind(site.path("other.sock")).unwrap();
    assert!(!site.path(SOCKET).exists());
    assert_fatal(&site, &["--client"], "stream other.sock");
}

#[test]
fn a_dialer_reaches_its_paths_and_no_other_socket_of_their_folder() {
    let (site, flags) = (Site::new(PROBE), ["--dial", "v"]);
    let names = ["v", "v_4294967295", "v_7", "v_x", "other.sock"];
    let _sockets = names.map(|name| UnixListener::bind(site.path(name)).unwrap());
    let daemon = site.start(&flags);
    for (index, name) in names.iter().enumerate() {
        let reached = site.set("try", &format!("dial {name}")).is_ok();
        assert_eq!(reached, index < 3, "{name}");
    }
    drop(daemon);
    assert_fatal(&site, &flags, "stream other.sock");
}

#[test]
fn a_ring_can_be_enabled_but_not_made_or_changed() {
    const REGISTER_PERSONALITY: &str = "register 9";
    const ENABLE_RINGS: &str = "register 12";

    let site = Site::new(PROBE);
    assert_fails(&site, &["--io-uring"], "ring", libc::ENOSYS);
    assert_fatal(&site, &["--io-uring"], REGISTER_PERSONALITY);
    let _daemon = site.start(&["--io-uring"]);
    assert_eq!(site.set("try", ENABLE_RINGS), Ok(()));
}

#[test]
fn landlock_stops_what_seccomp_is_told_to_allow_as_far_as_the_kernel_has_it() {
    let (site, elsewhere) = (Site::new(PROBE), tempfile::tempdir().unwrap());
    let file = elsewhere.path().join("file");
    std::fs::write(&file, "data").unwrap();
    std::fs::create_dir(site.path("allowed")).unwrap();
    let _sockets =
        ["allowed/a.sock", "b.sock"].map(|name| UnixListener::bind(site.path(name)).unwrap());
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let calls = [
        libc::SYS_openat,
        libc::SYS_unlinkat,
        libc::SYS_socket,
        libc::SYS_kill,
    ];
    let calls = calls.map(|number| number.to_string()).join(",");
    let flags = ["--allow", &calls, "--connect-under", "allowed"];

    for (version, attempt, errno) in [
        (1, format!("read {}", file.display()), libc::EACCES),
        (
            1,
            format!("write {}", site.path("new").display()),
            libc::EACCES,
        ),
        (1, format!("remove {}", file.display()), libc::EACCES),
        (
            4,
            format!("tcp {}", tcp.local_addr().unwrap()),
            libc::EACCES,
        ),
        (6, format!("signal {}", std::process::id()), libc::EPERM),
        (9, "stream b.sock".into(), libc::EACCES),
    ] {
        if has_landlock(version) {
            assert_fails(&site, &flags, &attempt, errno);
        } else {
            // An older kernel must not keep the daemon from running.
            let _daemon = site.start(&flags);
            assert_eq!(site.set("try", &attempt), Ok(()));
        }
    }
    let _daemon = site.start(&flags);
    assert_eq!(site.set("try", "stream allowed/a.sock"), Ok(()));
}
