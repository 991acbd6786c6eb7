//! Attaching to port 0.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::OpenOptionsExt;

use khv_client::control;
use khv_rig::{Buffer, DEADLINE};
use nix::libc;

use crate::{Fixture, expect, numbered};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

#[test]
fn every_client_sees_the_history_and_what_follows_and_can_type() {
    let mut console = Fixture::start(&[], 2);
    console.send(TRANSMIT, b"login: ");
    expect(console.attach("console"), b"login: ");

    let mut clients = [console.attach("console"), console.attach("console")];
    console.send(TRANSMIT, b"\0\xff\r\n");
    for client in &mut clients {
        expect(&mut *client, b"login: \0\xff\r\n");
        client.write_all(b"root\x03").unwrap();
        assert_eq!(console.receive(RECEIVE), b"root\x03");
    }
    drop(clients);
    console.wait_for_clients(0, 0);
    console.daemon.wait_until_idle();
}

#[test]
fn a_mebibyte_with_nobody_attached_is_consumed_and_its_end_replayed() {
    let mut console = Fixture::start(&["--backlog", "64 KiB"], 2);
    let text = numbered(1 << 20);
    // In small writes, then in one that is larger than the backlog.
    for size in [1000, 1 << 20] {
        text.chunks(size)
            .for_each(|chunk| console.send(TRANSMIT, chunk));
        let client = console.attach("console");
        expect(&client, &text[text.len() - (64 << 10)..]);
        console.send(TRANSMIT, b"live");
        expect(&client, b"live");
    }
    assert_eq!(console.figure(0, "output_bytes"), (2 << 20) + 8);
}

#[test]
fn input_waits_for_a_buffer_and_outlasts_its_sender() {
    let mut console = Fixture::start(&[], 2);
    let text = numbered(100_000);
    console.attach("console").write_all(&text).unwrap();
    console.daemon.wait_until_idle();

    let mut received = Vec::new();
    while received.len() < text.len() {
        received.extend(console.receive(RECEIVE));
    }
    assert!(received == text);
    console.wait_for_clients(0, 0);
}

#[test]
fn a_client_that_has_finished_typing_still_sees_the_answer() {
    let mut console = Fixture::start(&[], 2);
    let mut client = console.attach("console");
    client.write_all(b"ls\n").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(console.receive(RECEIVE), b"ls\n");
    console.daemon.wait_until_idle();
    console.send(TRANSMIT, b"bin\n");
    expect(client, b"bin\n");
}

#[test]
fn a_client_that_does_not_read_holds_up_nobody_and_its_loss_is_counted() {
    let mut console = Fixture::start(&["--backlog", "64K"], 2);
    let (mut deaf, keen) = (console.attach("console"), console.attach("console"));
    console.wait_for_clients(0, 2);
    let text = numbered(2 << 20);
    for chunk in text.chunks(32 << 10) {
        console.send(TRANSMIT, chunk);
        expect(&keen, chunk);
    }
    console.daemon.wait_until_idle();

    let (mut seen, mut chunk) = (Vec::new(), [0; 4096]);
    while !seen.ends_with(&text[text.len() - 8..]) {
        let count = deaf.read(&mut chunk).unwrap();
        assert_ne!(count, 0);
        seen.extend(&chunk[..count]);
    }
    assert_eq!(console.figure(0, "missed_bytes"), text.len() - seen.len());
}

#[test]
fn the_seventeenth_client_is_told_why_it_is_refused() {
    let console = Fixture::start(&[], 2);
    let _attached: Vec<_> = (0..16).map(|_| console.attach("console")).collect();
    expect(
        console.attach("console"),
        b"khv-console: 16 clients are attached",
    );
}

#[test]
fn clients_that_left_while_the_guest_took_no_input_lock_nobody_out() {
    let mut console = Fixture::start(&[], 2);
    console.send(TRANSMIT, b"hung");
    let text = numbered(20_000);
    console.attach("console").write_all(&text).unwrap();
    console.daemon.wait_until_idle();
    (0..20).for_each(|_| expect(console.attach("console"), b"hung"));

    let mut received = Vec::new();
    while received.len() < text.len() {
        received.extend(console.receive(RECEIVE));
    }
    assert!(received == text);
}

#[test]
fn cursor_queries_are_passed_on_live_but_not_replayed() {
    let mut console = Fixture::start(&[], 2);
    // Seven bytes, so that some query straddles any power of two.
    console.send(TRANSMIT, &b"~# \x1b[6n".repeat(20_000));
    let client = console.attach("console");
    expect(&client, &b"~# ".repeat(20_000));
    console.send(TRANSMIT, b"\x1b[6n");
    expect(&client, b"\x1b[6n");
}

#[test]
fn the_window_size_is_announced_at_each_start_of_the_driver_and_each_change() {
    let mut console = Fixture::start(&["--size", "80x24"], 2);
    let start_driver = |console: &mut Fixture| {
        let buffer = Buffer::writable(console.guest.memory.alloc(64), 64);
        console.guest.rings[RECEIVE].add(&[buffer]);
        console.guest.rings[RECEIVE].kick();
        assert!(console.guest.wait_config_change(DEADLINE));
    };
    start_driver(&mut console);
    assert_eq!(console.guest.config(0, 4), [80, 0, 24, 0]);

    control::set(&console.daemon.socket, &[("size", "300x50")]).unwrap();
    assert!(console.guest.wait_config_change(DEADLINE));
    assert!(control::set(&console.daemon.socket, &[("size", "wide")]).is_err());

    console.guest.reboot();
    start_driver(&mut console);
    assert_eq!(console.guest.config(0, 4), [44, 1, 50, 0]);
}

#[test]
fn a_pseudo_terminal_carries_bytes_and_its_size_and_can_be_opened_again() {
    let mut console = Fixture::start(&["--pty"], 2);
    let link = console.daemon.socket.with_added_extension("console.pty");
    for columns in [100, 132] {
        console.send(TRANSMIT, b"$ \n");
        let mut options = File::options();
        let mut terminal = options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NOCTTY)
            .open(&link)
            .unwrap();
        expect(&terminal, b"$ \n");
        khv_rig::sh(&format!("stty -F {link:?} cols {columns} rows 40"));
        terminal.write_all(b"\x03\r").unwrap();
        assert_eq!(console.receive(RECEIVE), b"\x03\r");
        assert_eq!(console.guest.config(0, 4), [columns, 0, 40, 0]);
        drop(terminal);
        console.daemon.wait_until_idle();
    }
    console.kill_and_restart();
    assert!(console.daemon.terminate().success());
    assert_eq!(link.parent().unwrap().read_dir().unwrap().count(), 0);
}

#[test]
fn after_a_kill_waiting_output_is_taken_and_posted_buffers_are_filled() {
    let mut console = Fixture::start(&[], 2);
    let posted = console.guest.memory.alloc(64);
    console.guest.rings[RECEIVE].add(&[Buffer::writable(posted, 64)]);
    console.guest.rings[RECEIVE].kick();
    console.send(TRANSMIT, b"before");
    console.daemon.kill();
    let meanwhile = Buffer::readable(console.guest.memory.alloc_with(b"meanwhile"), 9);
    console.guest.rings[TRANSMIT].add(&[meanwhile]);
    console.guest.rings[TRANSMIT].kick();

    console.kill_and_restart();
    let mut client = console.attach("console");
    expect(&client, b"meanwhile");
    client.write_all(b"y").unwrap();
    assert_eq!(console.guest.rings[RECEIVE].wait().len, 1);
    assert_eq!(console.guest.memory.read_vec(posted, 1), b"y");
}

#[test]
fn senders_that_left_hold_no_place_and_all_their_input_arrives_in_order() {
    let mut console = Fixture::start(&[], 2);
    let text = numbered(400_000);
    for piece in text.chunks(10_000) {
        console.attach("console").write_all(piece).unwrap();
    }
    console.wait_for_figure(0, "waiting_input_bytes", text.len());
    console.wait_for_clients(0, 0);
    assert!(console.receive_all(RECEIVE, text.len()) == text);
}

#[test]
fn a_client_gets_the_last_output_of_a_daemon_that_exits() {
    let mut console = Fixture::start(&["--backlog", "1M"], 2);
    let mut client = console.attach("console");
    // More than a socket holds by default, and less than it can be made to.
    let text = numbered(300_000);
    console.send(TRANSMIT, &text);
    assert!(console.daemon.terminate().success());
    let mut seen = Vec::new();
    client.read_to_end(&mut seen).unwrap();
    assert!(seen == text, "{} bytes", seen.len());
}

#[test]
fn what_was_typed_for_one_frontend_does_not_reach_the_next() {
    let mut console = Fixture::start(&[], 2);
    console.attach("console").write_all(b"password").unwrap();
    console.wait_for_figure(0, "waiting_input_bytes", 8);
    console.guest.disconnect();
    console.guest = Fixture::frontend(&console.daemon, 2);
    console.attach("console").write_all(b"hello").unwrap();
    assert_eq!(console.receive(RECEIVE), b"hello");
}

#[test]
fn a_size_that_was_set_outlives_the_daemon() {
    let mut console = Fixture::start(&["--size", "80x24"], 2);
    control::set(&console.daemon.socket, &[("size", "132x43")]).unwrap();
    console.kill_and_restart();
    assert_eq!(console.guest.config(0, 4), [132, 0, 43, 0]);
}
