//! Every way of meeting a vhost-user frontend, through the example device.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};

use khv_daemon_tests::{SOCKET, Site, draw, pass};
use khv_rig::{Base, DEADLINE, Frontend, Process};

const DICE: &str = env!("CARGO_BIN_EXE_dice");

fn start_over(stream: UnixStream) -> Frontend {
    let mut guest = Frontend::over(stream, Default::default());
    guest.start_rings(Base::Used);
    guest
}

#[test]
fn the_example_rolls_dice_for_one_frontend_after_another_and_leaks_nothing() {
    let site = Site::new(DICE);
    let daemon = site.start(&["--sides", "3"]);
    let descriptors = || {
        std::fs::read_dir(format!("/proc/{}/fd", daemon.id()))
            .unwrap()
            .count()
    };
    daemon.wait_until_idle();
    let before = descriptors();
    for _ in 0..20 {
        let mut rolls = draw(&mut site.frontend());
        rolls.sort();
        rolls.dedup();
        assert_eq!(rolls, [1, 2, 3]);
    }
    khv_rig::wait_until("the descriptors to be closed", || descriptors() == before);
    assert_eq!(daemon.output(), "");
}

#[test]
fn a_frontend_that_talks_nonsense_is_dropped_and_the_next_is_served() {
    let site = Site::new(DICE);
    let mut daemon = site.start(&[]);
    let mut stream = UnixStream::connect(site.path(SOCKET)).unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    daemon.wait_for_output("dropped a frontend");
    draw(&mut site.frontend());
}

#[test]
fn a_stale_socket_is_replaced() {
    let site = Site::new(DICE);
    site.start(&[]).kill();
    assert_eq!(site.files(), [SOCKET, "vhost.sock.ctl"]);
    let _daemon = site.start(&[]);
    draw(&mut site.frontend());
}

#[test]
fn a_live_socket_is_refused_and_its_owner_sees_no_connection() {
    let site = Site::new(DICE);
    let owner = UnixListener::bind(site.path(SOCKET)).unwrap();
    site.assert_refused(
        &mut site.command(["--socket-path", SOCKET]),
        &[SOCKET, "running process"],
    );
    owner.set_nonblocking(true).unwrap();
    assert!(owner.accept().is_err());
}

#[test]
fn a_path_that_cannot_be_a_socket_is_refused_by_its_cause() {
    let site = Site::new(DICE);
    std::fs::write(site.path("disk.img"), "data").unwrap();
    std::os::unix::fs::symlink("disk.img", site.path("link")).unwrap();
    for (path, cause) in [
        ("disk.img", "not a socket"),
        ("link", "not a socket"),
        ("absent/a.sock", "no folder \"absent\""),
        (&"x".repeat(108), "108 bytes"),
    ] {
        site.assert_refused(&mut site.command(["--socket-path", path]), &[path, cause]);
    }
    assert_eq!(std::fs::read(site.path("disk.img")).unwrap(), b"data");
}

#[test]
fn a_daemon_that_exits_leaves_its_successors_socket_alone() {
    let site = Site::new(DICE);
    let mut first = site.start(&[]);
    site.files()
        .iter()
        .for_each(|name| std::fs::remove_file(site.path(name)).unwrap());
    let _second = site.start(&[]);
    assert!(first.terminate().success());
    draw(&mut site.frontend());
}

#[test]
fn a_listening_descriptor_is_served_and_its_path_left_to_its_owner() {
    let site = Site::new(DICE);
    let listener = UnixListener::bind(site.path(SOCKET)).unwrap();
    let mut daemon = Process::spawn(pass(&mut site.command(["--fd=70"]), &listener, 70));
    draw(&mut site.frontend());
    draw(&mut site.frontend());
    assert!(daemon.terminate().success());
    assert_eq!(site.files(), [SOCKET]);
}

#[test]
fn a_connected_descriptor_is_served_until_it_closes() {
    let site = Site::new(DICE);
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut daemon = Process::spawn(pass(&mut site.command(["--fd", "70"]), &theirs, 70));
    draw(&mut start_over(ours));
    assert!(daemon.wait().success());
}

#[test]
fn a_descriptor_that_is_no_such_socket_is_refused() {
    let site = Site::new(DICE);
    let command = || site.command(["--fd", "700"]);
    site.assert_refused(&mut command(), &["700 was not passed"]);
    let datagram = UnixDatagram::unbound().unwrap();
    site.assert_refused(
        pass(&mut command(), &datagram, 700),
        &["not a Unix stream socket"],
    );
}

#[test]
fn a_client_waits_for_its_frontend_and_connects_again_when_that_restarts() {
    let site = Site::new(DICE);
    let mut daemon = site.start(&["--client"]);
    daemon.wait_for_output("waiting for a frontend");
    for _ in 0..2 {
        let listener = UnixListener::bind(site.path(SOCKET)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (stream, _) = daemon.wait_for("a connection", |_| listener.accept().ok());
        draw(&mut start_over(stream));
        std::fs::remove_file(site.path(SOCKET)).unwrap();
    }
    assert!(daemon.terminate().success());
}

#[test]
fn systemd_can_pass_the_socket_and_hears_when_the_daemon_is_ready() {
    let site = Site::new(DICE);
    let listener = UnixListener::bind(site.path(SOCKET)).unwrap();
    let name = site.path("notify").into_os_string().into_string().unwrap();
    for (variable, address) in [
        (name.clone(), SocketAddr::from_pathname(&name)),
        (format!("@{name}"), SocketAddr::from_abstract_name(&name)),
    ] {
        let manager = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        manager.set_read_timeout(Some(DEADLINE)).unwrap();
        let mut command = site.wrapped(
            &["sh", "-c", "LISTEN_PID=$$ LISTEN_FDS=1 exec \"$0\""],
            [""; 0],
        );
        let _daemon = Process::spawn(pass(command.env("NOTIFY_SOCKET", variable), &listener, 3));

        let mut message = [0; 64];
        let length = manager.recv(&mut message).unwrap();
        assert_eq!(&message[..length], b"READY=1");
        khv_client::control::stats(&site.path(SOCKET)).unwrap();
        draw(&mut site.frontend());
    }
}

#[test]
fn sockets_that_were_passed_to_another_process_are_not_taken() {
    let site = Site::new(DICE);
    let mut command = site.command([""; 0]);
    site.assert_refused(
        command.envs([("LISTEN_PID", "1"), ("LISTEN_FDS", "1")]),
        &["--guest N"],
    );
}
