//! Data, credit and closing on stream connections.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::thread;

use khv_rig::Buffer;
use nix::libc;

use crate::common::*;

#[test]
fn a_guest_that_shuts_down_sending_gets_its_reply() {
    let (host, mut guest) = start(&[]);
    let (mut server, id) = host.be_called(&mut guest, STREAM);
    guest.write(id, b"question");
    guest.control(id, SHUTDOWN, NO_SEND);

    assert_eq!(read_to_end(&server), b"question");
    server.write_all(b"answer").unwrap();
    assert_eq!(guest.read(id, 6), b"answer");
    drop(server);
    guest.until(|guest| guest[id].far_shut == NO_SEND | NO_RECEIVE);
    host.wait_for_stat("connections", 0);
}

#[test]
fn a_host_that_shuts_down_sending_gets_its_reply() {
    let (host, mut guest) = start(&[]);
    let (mut client, id) = host.call(&mut guest, STREAM);
    client.write_all(b"question").unwrap();
    client.shutdown(Shutdown::Write).unwrap();

    guest.until(|guest| guest[id].far_shut != 0);
    assert_eq!(
        (guest[id].far_shut, &guest[id].unread[..]),
        (NO_SEND, &b"question"[..])
    );
    host.daemon.wait_until_idle();
    guest.write(id, b"answer");
    guest.control(id, SHUTDOWN, NO_SEND | NO_RECEIVE);
    assert_eq!(read_to_end(&client), b"answer");
    guest.until(|guest| guest[id].reset);
    host.wait_for_stat("connections", 0);
}

#[test]
fn a_side_that_stops_receiving_stops_the_other_and_can_still_send() {
    let (host, mut guest) = start(&[]);
    let (mut client, id) = host.call(&mut guest, STREAM);
    guest.control(id, SHUTDOWN, NO_RECEIVE);
    guest.write(id, b"still");
    assert_eq!(read_exactly(&client, 5), b"still");
    assert_eq!(
        client.write(b"x").unwrap_err().kind(),
        ErrorKind::BrokenPipe
    );

    let (mut client, id) = host.call(&mut guest, STREAM);
    client.shutdown(Shutdown::Read).unwrap();
    guest.write(id, b"unheard");
    guest.until(|guest| guest[id].far_shut == NO_RECEIVE);
    client.write_all(b"still").unwrap();
    assert_eq!(guest.read(id, 5), b"still");
}

#[test]
fn megabyte_messages_come_back_from_an_echo_server() {
    // The last guest has a smaller buffer than we offer, and so uses only a part of its credit.
    for (buffer, window) in [("256K", WINDOW), ("4K", WINDOW), ("1M", 16 << 10)] {
        let (host, mut guest) = start(&["--buffer-size", buffer]);
        guest.window = window;
        let (server, id) = host.be_called(&mut guest, STREAM);
        let message = pattern(1 << 20);
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..3 {
                    (&server)
                        .write_all(&read_exactly(&server, 1 << 20))
                        .unwrap();
                }
            });
            for _ in 0..3 {
                guest.write(id, &message);
                assert!(guest.read(id, message.len()) == message);
            }
        });
    }
}

#[test]
fn credit_is_returned_to_a_guest_that_has_none_to_give() {
    let (host, mut guest) = start(&[]);
    let (server, id) = host.be_called(&mut guest, STREAM);
    let bytes = pattern(2 << 20);
    thread::scope(|scope| {
        scope.spawn(|| (&server).write_all(&bytes).unwrap());
        guest.until(|guest| guest[id].credit_requests == 1);
        assert_eq!(guest[id].unread.len(), WINDOW as usize);
        host.daemon.wait_until_idle();

        let reader = scope.spawn(|| read_exactly(&server, bytes.len()));
        guest.write(id, &bytes);
        assert!(reader.join().unwrap() == bytes);
        assert_eq!(guest[id].credit_requests, 1);
        assert!(guest.read(id, bytes.len()) == bytes);
    });
}

#[test]
fn both_directions_go_on_after_both_were_full() {
    let (host, mut guest) = start(&[]);
    let (server, id) = host.be_called(&mut guest, STREAM);
    let bytes = pattern(8 << 20);
    thread::scope(|scope| {
        scope.spawn(|| (&server).write_all(&bytes).unwrap());
        guest.until(|guest| guest[id].credit_requests == 1);
        let mut unsent = &bytes[guest.write_until_stalled(id, &bytes, 64 << 10)..];
        host.daemon.wait_until_idle();

        let reader = scope.spawn(|| read_exactly(&server, bytes.len()));
        let mut received = Vec::new();
        while !unsent.is_empty() || received.len() < bytes.len() {
            guest.until(|guest| {
                !guest[id].unread.is_empty() || !unsent.is_empty() && guest[id].credit() != 0
            });
            unsent = &unsent[guest.write_some(id, unsent, 64 << 10)..];
            if let len @ 1.. = guest[id].unread.len() {
                received.append(&mut guest.consume(id, len));
            }
        }
        assert!(received == bytes && reader.join().unwrap() == bytes);
    });
}

#[test]
fn a_request_for_credit_is_answered_with_the_exact_count() {
    let (host, mut guest) = start(&["--buffer-size", "64K"]);
    let (_server, id) = host.be_called(&mut guest, STREAM);
    assert_eq!(guest[id].credit(), 64 << 10);
    guest.write(id, &pattern(1000));
    guest.control(id, CREDIT_REQUEST, 0);
    guest.until(|guest| guest[id].credit_updates == 1);
    assert_eq!(guest[id].credit(), 64 << 10);
}

#[test]
fn the_end_of_a_stream_needs_no_credit() {
    let (host, mut guest) = start(&[]);
    guest.window = 100;
    let (mut server, id) = host.be_called(&mut guest, STREAM);
    server.write_all(&pattern(100)).unwrap();
    guest.until(|guest| guest[id].unread.len() == 100);
    server.shutdown(Shutdown::Write).unwrap();
    guest.until(|guest| guest[id].far_shut == NO_SEND);
}

#[test]
fn a_write_after_the_host_closed_resets_that_connection_alone() {
    let (host, mut guest) = start(&[]);
    let (other, other_id) = host.call(&mut guest, STREAM);
    let (server, id) = host.be_called(&mut guest, STREAM);
    drop(server);
    guest.write(id, b"anyone?");
    guest.until(|guest| guest[id].reset || guest[id].far_shut == NO_SEND | NO_RECEIVE);
    guest.write(id, b"anyone?");
    guest.until(|guest| guest[id].reset);
    guest.write(other_id, b"here");
    assert_eq!(read_exactly(&other, 4), b"here");
}

#[test]
fn what_a_host_wrote_before_closing_abruptly_still_arrives() {
    let (host, mut guest) = start(&[]);
    guest.window = 4096;
    let (mut server, id) = host.be_called(&mut guest, STREAM);
    let bytes = pattern(100_000);
    guest.write(id, b"never read");
    server.write_all(&bytes).unwrap();
    drop(server);
    guest.write(id, b"too late");
    assert!(guest.read(id, bytes.len()) == bytes);
    guest.until(|guest| guest[id].reset);
}

#[test]
fn a_host_that_does_not_read_stalls_its_guest_and_costs_no_copy() {
    let (host, mut guest) = start(&[]);
    let (server, id) = host.be_called(&mut guest, STREAM);
    let bytes = pattern(4 << 20);
    let sent = guest.write_until_stalled(id, &bytes, 64 << 10);
    assert_eq!(host.stat("buffered_bytes"), 0);
    host.daemon.wait_until_idle();
    assert_works(&host, &mut guest);

    assert!(read_exactly(&server, sent) == bytes[..sent]);
    guest.until(|guest| guest[id].credit() != 0);
}

#[test]
fn bytes_that_the_socket_refused_outlast_any_ending() {
    let endings: [fn(&mut Host, &mut Guest, Id); 5] = [
        |_, guest, id| guest.control(id, SHUTDOWN, NO_SEND),
        |_, guest, id| {
            guest.control(id, SHUTDOWN, NO_SEND | NO_RECEIVE);
            guest.until(|guest| guest[id].reset);
        },
        |_, guest, id| guest.control(id, RST, 0),
        |_, guest, _| guest.driver.frontend.disconnect(),
        |host, _, _| host.daemon.signal(libc::SIGTERM),
    ];
    for end in endings {
        let (mut host, mut guest) = start(&["--buffer-size", "16K"]);
        let (server, id) = host.be_called(&mut guest, STREAM);
        // Each small write takes far more of the kernel's queue than of the credit.
        let bytes = pattern(16 << 10);
        for piece in bytes.chunks(64) {
            guest.write(id, piece);
        }
        assert!(host.stat("buffered_bytes") > 0);
        end(&mut host, &mut guest, id);
        assert!(read_to_end(&server) == bytes);
    }
}

#[test]
fn a_backlog_larger_than_any_kernel_queue_outlasts_the_guest() {
    let (host, mut guest) = start(&["--buffer-size", "16M"]);
    guest.window = 16 << 20;
    let (server, id) = host.be_called(&mut guest, STREAM);
    let (piece, mut sent) = (pattern(WINDOW as usize), 0);
    while guest[id].credit() >= piece.len() {
        guest.write(id, &piece);
        sent += 1;
    }
    drop(guest);
    assert_works(&host, &mut host.guest(CID));
    assert!(read_to_end(&server) == piece.repeat(sent));
    host.wait_for_stat("connections", 0);
}

#[test]
#[ignore = "moves 9 GiB"]
fn soak_counters_wrap_in_both_directions() {
    const TOTAL: u64 = (4 << 30) + (256 << 20);
    let (host, mut guest) = start(&[]);
    let (server, id) = host.be_called(&mut guest, STREAM);
    let bytes = pattern(64 << 10);
    let payload = Buffer::readable(guest.driver.frontend.memory.alloc_with(&bytes), 64 << 10);
    thread::scope(|scope| {
        let echo = scope.spawn(|| io::copy(&mut &server, &mut &server).unwrap());
        for _ in 0..TOTAL >> 16 {
            guest.until(|guest| guest[id].credit() >= bytes.len());
            let packet = guest.data(id, bytes.len(), 0);
            guest.driver.send(packet, &[payload]);
            guest.until(|guest| guest[id].unread.len() == bytes.len());
            assert!(guest.consume(id, bytes.len()) == bytes);
        }
        guest.control(id, SHUTDOWN, NO_SEND);
        assert_eq!(echo.join().unwrap(), TOTAL);
    });
}
