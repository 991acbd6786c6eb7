//! Connections that keep the boundaries of messages.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use nix::sys::socket::{setsockopt, sockopt};

use crate::common::*;

const SIZES: [usize; 7] = [1, 4096, 4097, 200_000, 200_000, 256 << 10, 3];

fn read_message(mut socket: &UnixStream) -> Vec<u8> {
    let mut message = vec![0; 1 << 20];
    let len = socket.read(&mut message).unwrap();
    message.truncate(len);
    message
}

fn send_message(mut socket: &UnixStream, message: &[u8]) {
    setsockopt(socket, sockopt::SndBuf, &(200 << 10)).unwrap();
    assert_eq!(socket.write(message).unwrap(), message.len());
}

#[test]
fn messages_keep_their_boundaries_whoever_connects() {
    let (host, mut guest) = start(&[]);
    for (socket, id) in [
        host.call(&mut guest, SEQPACKET),
        host.be_called(&mut guest, SEQPACKET),
    ] {
        thread::scope(|scope| {
            scope.spawn(|| {
                for message in SIZES.map(|_| read_message(&socket)) {
                    send_message(&socket, &message);
                }
            });
            SIZES.iter().for_each(|&len| guest.write(id, &pattern(len)));
            for len in SIZES {
                assert!(guest.read_message(id) == pattern(len), "{len}");
            }
        });
    }
}

#[test]
fn a_message_larger_than_the_buffers_on_offer_arrives_whole() {
    let (host, mut guest) = start(&[]);
    guest.window = 1 << 20;
    let (socket, id) = host.call(&mut guest, SEQPACKET);
    // Together they need more buffers than the ring has, and the guest gives none back yet.
    let messages = [200_000, 200_001, 200_002].map(pattern);
    messages
        .iter()
        .for_each(|message| send_message(&socket, message));
    drop(socket);
    host.daemon.wait_until_idle();
    guest.until(|guest| guest[id].far_shut & NO_SEND != 0);
    assert!([(); 3].map(|()| guest.read_message(id)) == messages);
}

#[test]
fn an_empty_message_is_not_the_end_and_an_abrupt_close_loses_none() {
    let (host, mut guest) = start(&[]);
    guest.window = 3;
    let (socket, id) = host.call(&mut guest, SEQPACKET);
    guest.write(id, b"x");
    for message in ["one", "", "two", "", "", "six"] {
        send_message(&socket, message.as_bytes());
    }
    drop(socket);
    assert_eq!(
        [(); 3].map(|()| guest.read_message(id)),
        [b"one", b"two", b"six"]
    );
    host.wait_for_stat("connections", 0);
}

#[test]
fn small_messages_wait_for_a_slow_reader_on_either_side() {
    let (host, mut guest) = start(&[]);
    let (socket, id) = host.call(&mut guest, SEQPACKET);
    let messages: Vec<_> = (0..2000u16).map(u16::to_le_bytes).collect();
    messages.iter().for_each(|message| guest.write(id, message));
    assert!(host.stat("buffered_bytes") > 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            for message in &messages {
                assert_eq!(read_exactly(&socket, 2), message);
                send_message(&socket, message);
            }
        });
        // Linux would reset the connection at about 450.
        guest.until(|guest| guest[id].credit_requests == 1);
        assert_eq!(guest[id].ends.len(), 256);
        for message in &messages {
            assert_eq!(guest.read_message(id), message);
        }
    });
}

#[test]
fn a_message_that_can_never_fit_resets_its_connection() {
    let (host, mut guest) = start(&["--buffer-size", "4K"]);
    let (socket, id) = host.call(&mut guest, SEQPACKET);
    guest.write_some(id, &pattern(4097), 1000);
    guest.until(|guest| guest[id].reset);
    assert_eq!(read_message(&socket), b"");

    guest.window = 1000;
    let (socket, id) = host.call(&mut guest, SEQPACKET);
    send_message(&socket, &pattern(1001));
    guest.until(|guest| guest[id].reset);
    assert_eq!(guest[id].unread, b"");
}

#[test]
fn a_driver_without_the_feature_gets_no_seqpacket_connection() {
    let host = Host::start(&[]);
    let mut guest = Guest::new(Driver::bare(&host.path("vhost"), 2, 0), CID);
    guest.driver.fill();
    let _listener = host.listen(SEQPACKET, 80, 1);
    assert_eq!(guest.connect(SEQPACKET, HOST, 80), None);
    assert_eq!(read_message(&host.dial(SEQPACKET, "CONNECT 1\n")), b"");
}
