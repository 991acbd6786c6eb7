//! Named ports, and the control messages that set them up.

use std::io::Write;

use khv_client::control;
use khv_rig::{Buffer, Daemon};

use crate::{Fixture, PROGRAM, expect};

const CONTROL_RECEIVE: usize = 2;
const CONTROL_TRANSMIT: usize = 3;

const DEVICE_READY: u8 = 0;
const PORT_ADD: u8 = 1;
const PORT_READY: u8 = 3;
const CONSOLE_PORT: u8 = 4;
const RESIZE: u8 = 5;
const PORT_OPEN: u8 = 6;
const PORT_NAME: u8 = 7;

fn message(port: u8, event: u8, payload: &[u8]) -> Vec<u8> {
    [&[port, 0, 0, 0, event, 0, 1, 0], payload].concat()
}

impl Fixture {
    fn say(&mut self, port: u8, event: u8) {
        self.send(CONTROL_TRANSMIT, &message(port, event, &[]));
    }

    #[track_caller]
    fn hear(&mut self, port: u8, event: u8, payload: &[u8]) {
        assert_eq!(self.receive(CONTROL_RECEIVE), message(port, event, payload));
    }
}

/// A console and the port `agent`, on queues 4 and 5, set up as Linux does it.
fn with_agent() -> Fixture {
    let mut console = Fixture::start(&["--port", "agent", "--size", "80x24"], 6);
    assert_eq!(console.guest.config(4, 4), [2, 0, 0, 0]);
    console.say(0xff, DEVICE_READY);
    console.hear(0, PORT_ADD, &[]);
    console.hear(1, PORT_ADD, &[]);
    console.say(0, PORT_READY);
    console.say(1, PORT_READY);
    console.hear(0, CONSOLE_PORT, &[]);
    console.hear(0, RESIZE, &[80, 0, 24, 0]);
    console.hear(0, PORT_OPEN, &[]);
    console.hear(1, PORT_OPEN, &[]);
    console.hear(1, PORT_NAME, b"agent");
    console.say(0, PORT_OPEN);
    console
}

#[test]
fn ports_are_apart_and_a_named_one_replays_only_what_nobody_has_read() {
    let mut console = with_agent();
    console.send(5, b"first");
    console.send(1, b"console");
    expect(console.attach("port-agent"), b"first");
    console.wait_for_clients(1, 0);
    console.send(5, b"second");
    expect(console.attach("port-agent"), b"second");
    expect(console.attach("console"), b"console");

    control::set(&console.daemon.socket, &[("size", "100x30")]).unwrap();
    console.hear(0, RESIZE, &[100, 0, 30, 0]);
}

#[test]
fn input_waits_until_the_guest_opens_the_port_and_flows_after_a_kill() {
    let mut console = with_agent();
    let posted = Buffer::writable(console.guest.memory.alloc(64), 64);
    console.guest.rings[4].add(&[posted]);
    console.guest.rings[4].kick();
    console.attach("port-agent").write_all(b"early").unwrap();
    console.daemon.wait_until_idle();
    assert_eq!(console.guest.rings[4].pop(), None);
    console.say(1, PORT_OPEN);
    assert_eq!(console.guest.rings[4].wait().len, 5);

    console.kill_and_restart();
    console.attach("port-agent").write_all(b"late").unwrap();
    assert_eq!(console.receive(4), b"late");
    control::set(&console.daemon.socket, &[("size", "90x25")]).unwrap();
    console.hear(0, RESIZE, &[90, 0, 25, 0]);
}

#[test]
fn a_successor_knows_which_ports_are_closed_and_what_the_driver_is_owed() {
    let mut console = with_agent();
    console.say(1, PORT_READY);
    console.kill_and_restart();
    console.hear(1, PORT_OPEN, &[]);
    console.hear(1, PORT_NAME, b"agent");

    let posted = Buffer::writable(console.guest.memory.alloc(64), 64);
    console.guest.rings[4].add(&[posted]);
    console.guest.rings[4].kick();
    console.attach("port-agent").write_all(b"early").unwrap();
    console.daemon.wait_until_idle();
    assert_eq!(console.guest.rings[4].pop(), None);
    console.say(1, PORT_OPEN);
    assert_eq!(console.guest.rings[4].wait().len, 5);
}

#[test]
fn bad_and_endless_control_messages_leave_the_ports_working() {
    let mut console = with_agent();
    for _ in 0..500 {
        console.send(CONTROL_TRANSMIT, b"short");
        console.say(200, PORT_READY);
        console.say(0, PORT_NAME);
        console.say(1, PORT_READY);
    }
    let small = Buffer::writable(console.guest.memory.alloc(4), 4);
    assert_eq!(console.guest.rings[CONTROL_RECEIVE].request(&[small]), 0);
    console.hear(1, PORT_OPEN, &[]);
    console.hear(1, PORT_NAME, b"agent");
    assert!(console.daemon.output().lines().count() < 300);
    console.send(5, b"alive");
    expect(console.attach("port-agent"), b"alive");
}

#[test]
fn a_driver_that_knows_one_port_only_gets_the_console() {
    let mut console = Fixture::start(&["--port", "agent"], 2);
    console.attach("console").write_all(b"a").unwrap();
    assert_eq!(console.receive(0), b"a");
}

#[test]
fn wrong_flags_are_refused_by_their_cause_and_leave_nothing() {
    let fifteen: String = (0..15).map(|number| format!("--port p{number} ")).collect();
    for (flags, cause) in [
        ("--port ../up", "a port's name"),
        ("--port a --port a", "two ports"),
        ("--port a=absent/a", "no folder"),
        (fifteen.trim(), "14 named ports"),
        ("--backlog 1G", "to 64 MiB"),
        ("--uart", "--uart"),
    ] {
        let mut daemon = Daemon::spawn(PROGRAM, flags.split(' '));
        assert!(!daemon.wait().success());
        assert!(daemon.output().contains(cause), "{flags}");
        assert_eq!(daemon.folder().read_dir().unwrap().count(), 0);
    }
}
