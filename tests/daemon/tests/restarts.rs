//! What a daemon's death leaves behind.

use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;

use khv_daemon_tests::{SOCKET, Site, draw};
use khv_rig::{Base, Frontend, Options, Process, Protocol};

const PROBE: &str = env!("CARGO_BIN_EXE_probe");

fn tracking(site: &Site) -> Frontend {
    let mut options = Options::default();
    options.protocol |= Protocol::INFLIGHT_SHMFD;
    Frontend::start(site.path(SOCKET), options)
}

/// The colours that a daemon was painted, in order. It ends the daemon, to have all of its output.
fn coats(mut daemon: Process) -> Vec<String> {
    daemon.kill();
    let output = daemon.output();
    assert!(!output.contains("the guest says"), "{output}");
    let colours = output
        .lines()
        .filter_map(|line| line.split_once("painted "));
    colours.map(|(_, colour)| colour.into()).collect()
}

#[test]
fn a_setting_outlives_any_number_of_kills_and_an_action_is_not_repeated() {
    let site = Site::new(PROBE);
    let mut first = site.start(&[]);
    site.set("paint", "red").unwrap();
    let mut guest = tracking(&site);
    site.set("try", "log again").unwrap();
    first.kill();

    for (kept, next) in [("red", "green"), ("green", "blue")] {
        let daemon = site.start(&[]);
        guest.reconnect(site.path(SOCKET), Base::Used);
        draw(&mut guest);
        // As QEMU does when its guest resets the device.
        guest.renew_inflight();
        site.set("paint", next).unwrap();
        assert_eq!(coats(daemon), [kept, next]);
    }
}

#[test]
fn a_value_that_is_set_before_the_frontend_is_back_wins_over_the_kept_one() {
    let site = Site::new(PROBE);
    let mut first = site.start(&[]);
    let mut guest = tracking(&site);
    site.set("paint", "red").unwrap();
    first.kill();

    let second = site.start(&[]);
    site.set("paint", "green").unwrap();
    guest.reconnect(site.path(SOCKET), Base::Used);
    assert_eq!(coats(second), ["green"]);

    let third = site.start(&[]);
    guest.reconnect(site.path(SOCKET), Base::Used);
    assert_eq!(coats(third), ["green"]);
}

#[test]
fn a_frontend_cannot_change_a_running_daemons_settings_through_its_in_flight_area() {
    let site = Site::new(PROBE);
    let mut first = site.start(&[]);
    let guest = tracking(&site);
    let (area, file) = guest.inflight.as_ref().unwrap();
    let mut forged = vec![0; area.mmap_size as usize];
    site.set("paint", "red").unwrap();
    file.read_exact_at(&mut forged, 0).unwrap();
    first.kill();

    let daemon = site.start(&[]);
    let mut guest = tracking(&site);
    let (_, file) = guest.inflight.as_ref().unwrap();
    file.write_all_at(&forged, 0).unwrap();
    guest.reconnect(site.path(SOCKET), Base::Used);
    assert_eq!(coats(daemon), [""; 0]);
}

#[test]
fn a_limit_looser_than_its_flag_is_restored_only_if_the_daemons_own_file_confirms_it() {
    for (value, confirmed, restored) in [
        ("off", true, &["0 coats"][..]),
        ("off", false, &[]),
        ("4", false, &[]),
        ("2", false, &["2 coats"]),
    ] {
        let site = Site::new(PROBE);
        let mut first = site.start(&["--coats", "3"]);
        let mut guest = tracking(&site);
        site.set("paint-coats", value).unwrap();
        assert!(first.terminate().success());
        if !confirmed {
            let _ = std::fs::remove_file(site.path("vhost.sock.ctl.limits"));
        }
        let second = site.start(&["--coats", "3"]);
        guest.reconnect(site.path(SOCKET), Base::Used);
        assert_eq!(coats(second), restored, "{value}");
    }
}

#[test]
fn a_frontend_that_redials_the_moment_its_daemon_is_killed_is_refused() {
    let site = Site::new(PROBE);
    for _ in 0..20 {
        let mut daemon = site.start(&[]);
        let mut stream = UnixStream::connect(site.path(SOCKET)).unwrap();
        let get_features = [1u32, 1, 0].map(u32::to_ne_bytes);
        stream.write_all(get_features.as_flattened()).unwrap();
        stream.read_exact(&mut [0; 20]).unwrap();
        daemon.signal(libc::SIGKILL);
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        assert!(UnixStream::connect(site.path(SOCKET)).is_err());
    }
}

#[test]
fn a_core_dump_leaves_the_guests_memory_out() {
    let site = Site::new(PROBE);
    let daemon = site.start(&[]);
    let mut guest = site.frontend();
    draw(&mut guest);
    let inode = guest.memory.file().metadata().unwrap().ino();
    let maps = std::fs::read_to_string(format!("/proc/{}/smaps", daemon.id())).unwrap();
    let inode = format!(" {inode} ");
    let mappings = maps.split(&inode).skip(1);
    let flags = mappings.filter_map(|rest| rest.lines().find(|line| line.starts_with("VmFlags")));
    let left_out: Vec<_> = flags.map(|flags| flags.contains(" dd")).collect();
    assert_eq!(left_out, [true]);
}
