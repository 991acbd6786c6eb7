//! A named port loses nothing.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;

use khv_rig::{Buffer, DEADLINE, Daemon};
use nix::libc;

use crate::{Fixture, PROGRAM, expect, numbered};

/// The queues of the port `a`, and the transmit queue of `b`.
const RECEIVE: usize = 4;
const TRANSMIT: usize = 5;
const OTHER_TRANSMIT: usize = 7;
/// As much as Linux puts in a slot's ring, in buffers of its size.
const RING_FULL: usize = 2 << 20;
const BUFFER: usize = 32 << 10;

fn start(flags: &[&str]) -> Fixture {
    Fixture::start(&[&["--port", "a", "--port", "b"], flags].concat(), 8)
}

impl Fixture {
    /// Queues a ring full of output without waiting, as Linux does, and returns it once the daemon
    /// has taken what it will.
    fn flood(&mut self) -> Vec<u8> {
        let text = numbered(RING_FULL);
        for piece in text.chunks(BUFFER) {
            let buffer = Buffer::readable(self.guest.memory.alloc_with(piece), BUFFER as u32);
            self.guest.rings[TRANSMIT].add(&[buffer]);
        }
        self.guest.rings[TRANSMIT].kick();
        self.daemon.wait_until_idle();
        text
    }

    /// A client of `a` that the daemon has accepted.
    fn reader(&self) -> UnixStream {
        let attached = self.figure(1, "attached").as_u64().unwrap() as usize;
        let client = self.attach("port-a");
        self.wait_for_clients(1, attached + 1);
        client
    }
}

fn read_to_end(mut client: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    client.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn the_guest_waits_for_an_absent_reader_on_that_port_alone() {
    let mut console = start(&[]);
    let text = console.flood();
    let taken = usize::from(console.guest.rings[TRANSMIT].used_index());
    assert_eq!(taken * BUFFER, 256 << 10);

    console.send(OTHER_TRANSMIT, b"other");
    expect(console.attach("port-b"), b"other");
    console.send(1, b"console");
    expect(console.attach("console"), b"console");
    console.attach("port-a").write_all(b"input").unwrap();
    assert_eq!(console.receive(RECEIVE), b"input");

    expect(console.attach("port-a"), &text);
    console.wait_for_figure(1, "backlog_bytes", 0);
    assert!(console.daemon.terminate().success());
    assert_eq!(console.daemon.folder().read_dir().unwrap().count(), 0);
}

#[test]
fn the_slowest_reader_sets_the_pace_until_it_leaves() {
    let mut console = start(&[]);
    let (keen, slow, deaf) = (console.reader(), console.reader(), console.reader());
    let text = console.flood();
    let (first, rest) = text.split_at(256 << 10);
    expect(&keen, first);
    expect(&slow, first);
    console.daemon.wait_until_idle();
    assert_eq!(console.figure(1, "output_bytes"), first.len());

    drop(deaf);
    std::thread::scope(|scope| {
        scope.spawn(|| expect(&keen, rest));
        expect(&slow, rest);
    });
    assert_eq!(console.figure(1, "missed_bytes"), 0);
}

#[test]
fn what_a_client_leaves_unread_goes_to_the_next() {
    let mut console = start(&[]);
    let deaf = console.reader();
    let text = console.flood();
    drop(deaf);

    // This one leaves in the middle of the third piece, which is then sent again.
    let partial = console.attach("port-a");
    expect(&partial, &text[..40_000]);
    drop(partial);
    expect(console.attach("port-a"), &text[32 << 10..]);
}

#[test]
fn a_buffer_larger_than_the_backlog_arrives_whole_and_one_beyond_the_limit_is_named() {
    let mut console = start(&["--backlog", "4K"]);
    let text = numbered(1 << 20);
    console.send(TRANSMIT, &text);
    expect(console.attach("port-a"), &text);

    let huge = Buffer::readable(console.guest.memory.alloc(17 << 20), 17 << 20);
    console.guest.rings[TRANSMIT].add(&[huge]);
    console.guest.rings[TRANSMIT].kick();
    assert!(console.guest.rings[TRANSMIT].wait_error(DEADLINE));
    console.daemon.wait_for_output("17825792 bytes");
}

#[test]
fn what_is_in_the_ring_when_the_guest_stops_still_arrives() {
    let endings: [fn(&mut Fixture); 2] = [
        |console| console.guest.reboot(),
        |console| console.guest.disconnect(),
    ];
    for end in endings {
        let mut console = start(&[]);
        let mut text = console.flood();
        // The daemon has stopped looking at the ring by now.
        let last = Buffer::readable(console.guest.memory.alloc_with(b"bye"), 3);
        console.guest.rings[TRANSMIT].add(&[last]);
        console.guest.rings[TRANSMIT].kick();
        text.extend(b"bye");
        end(&mut console);
        console.wait_for_figure(1, "backlog_bytes", text.len());
        expect(console.attach("port-a"), &text);
    }
}

#[test]
fn a_daemon_that_exits_serves_its_slow_reader_to_the_end() {
    let mut console = start(&["--backlog", "64M"]);
    let client = console.reader();
    // More than the kernel will hold for the reader.
    let text = numbered(1 << 20).repeat(12);
    console.send(TRANSMIT, &text);
    console.daemon.signal(libc::SIGTERM);
    console.daemon.wait_until_idle();
    assert!(read_to_end(client) == text);
    assert!(console.daemon.wait().success());
    assert_eq!(console.daemon.folder().read_dir().unwrap().count(), 0);
}

#[test]
fn bytes_that_wait_in_either_direction_outlive_an_exit_and_a_kill() {
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        let mut console = start(&[]);
        let input = numbered(50_000);
        console.attach("port-a").write_all(&input).unwrap();
        console.wait_for_figure(1, "waiting_input_bytes", input.len());
        console.send(TRANSMIT, b"read already");
        expect(console.attach("port-a"), b"read already");
        console.wait_for_figure(1, "backlog_bytes", 0);
        let output = console.flood();

        console.daemon.signal(signal);
        console.daemon.wait();
        let file = console.daemon.socket.with_added_extension("port-a.to-host");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
        console.kill_and_restart();
        expect(console.attach("port-a"), &output);
        assert!(console.receive_all(RECEIVE, input.len()) == input);
    }
}

#[test]
fn input_that_an_attached_client_had_sent_outlives_an_exit() {
    let mut console = start(&[]);
    let (mut client, input) = (console.reader(), numbered(100_000));
    client.write_all(&input).unwrap();
    assert!(console.daemon.terminate().success());
    console.kill_and_restart();
    assert!(console.receive_all(RECEIVE, input.len()) == input);
}

#[test]
fn a_client_that_only_sends_takes_no_output_along_at_an_exit() {
    let mut console = start(&[]);
    let (mut client, text) = (console.reader(), numbered(100_000));
    console.send(TRANSMIT, &text);
    console.daemon.signal(libc::SIGTERM);
    while client.write_all(b"x").is_ok() {}
    drop(client);
    assert!(console.daemon.wait().success());
    console.kill_and_restart();
    expect(console.attach("port-a"), &text);
}

#[test]
fn a_pseudo_terminal_loses_nothing_and_an_unused_one_takes_nothing() {
    let mut console = start(&["--pty"]);
    let text = console.flood();
    let link = console.daemon.socket.with_added_extension("port-a.pty");
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_NOCTTY);
    expect(options.open(link).unwrap(), &text);

    console.wait_for_figure(1, "backlog_bytes", 0);
    let text = console.flood();
    expect(console.attach("port-a"), &text);
}

#[test]
fn another_file_in_the_place_of_a_ports_own_is_refused_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("a.to-host");
    std::fs::write(&file, "notes").unwrap();
    let port = format!("a={}/a", folder.path().display());
    let mut daemon = Daemon::spawn(PROGRAM, ["--port", &port]);
    assert!(!daemon.wait().success());
    assert!(daemon.output().contains("a.to-host"));
    assert_eq!(std::fs::read(file).unwrap(), b"notes");
}

#[test]
fn a_reader_that_has_stalled_does_not_keep_a_daemon_that_is_told_to_exit() {
    let mut console = start(&["--backlog", "64M"]);
    let client = console.reader();
    let text = numbered(1 << 20).repeat(12);
    console.send(TRANSMIT, &text);
    assert!(console.daemon.terminate().success());
    let first = read_to_end(client);
    assert!(first.len() < text.len() && text.starts_with(&first));

    console.kill_and_restart();
    expect(console.attach("port-a"), &text[first.len()..]);
}
