//! Making connections, in Firecracker's way.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;

use crate::common::*;

#[test]
fn a_handshake_may_come_in_any_case_with_any_line_end_and_data_behind_it() {
    let (host, mut guest) = start(&[]);
    for line in ["CONNECT 7\n", "connect 7\r\n", " Connect  7 \n"] {
        let client = host.dial(STREAM, &format!("{line}early\n"));
        let id = host.finish_call(&mut guest, &client);
        assert_eq!((id.0, guest.read(id, 6)), (7, b"early\n".into()));
    }
}

#[test]
fn a_handshake_may_come_a_byte_at_a_time_while_others_are_served() {
    let (host, mut guest) = start(&[]);
    let mut slow = host.dial(STREAM, "");
    for byte in b"CONNECT 4294967294" {
        slow.write_all(&[*byte]).unwrap();
        assert_works(&host, &mut guest);
    }
    host.daemon.wait_until_idle();
    slow.write_all(b"\n").unwrap();
    assert_eq!(host.finish_call(&mut guest, &slow).0, u32::MAX - 1);
}

#[test]
fn a_bad_handshake_is_hung_up_on() {
    let (host, mut guest) = start(&[]);
    let long = "CONNECT".repeat(20);
    let lines = [
        "\n",
        "CONNECT\n",
        "CONNECT -1\n",
        "CONNECT 4294967296\n",
        "GET / é\n",
        &long,
    ];
    for line in lines {
        assert_eq!(read_to_end(&host.dial(STREAM, line)), b"", "{line:?}");
    }
    drop(host.dial(STREAM, "CONNECT 5"));
    host.wait_for_stat("refusals", lines.len() + 1);
    assert_works(&host, &mut guest);
}

#[test]
fn a_client_that_the_guest_refuses_is_hung_up_on() {
    let (host, mut guest) = start(&[]);
    let client = host.dial(STREAM, "CONNECT 9\n");
    guest.answer(RST);
    assert_eq!(read_to_end(&client), b"");
    host.wait_for_stat("connections", 0);
}

#[test]
fn a_client_that_leaves_before_the_guest_is_up_is_still_heard() {
    let host = Host::start(&[]);
    drop(host.dial(STREAM, "CONNECT 9\nnote"));
    let mut guest = host.guest(CID);
    let id = guest.answer(RESPONSE);
    guest.until(|guest| guest[id].far_shut == NO_SEND | NO_RECEIVE);
    assert_eq!(guest[id].unread, b"note");
}

#[test]
fn a_guest_is_refused_where_nobody_listens_or_the_queue_is_full() {
    let (host, mut guest) = start(&[]);
    assert_eq!(guest.connect(STREAM, HOST, 80), None);
    let listener = host.listen(STREAM, 80, 0);
    assert_eq!(guest.connect(SEQPACKET, HOST, 80), None);

    let first = guest.connect(STREAM, HOST, 80).unwrap();
    assert_eq!(guest.connect(STREAM, HOST, 80), None);
    guest.write(first, b"first");
    assert_eq!(read_exactly(&accept(&listener), 5), b"first");
    assert!(guest.connect(STREAM, HOST, 80).is_some());
}

#[test]
fn a_request_on_a_route_in_use_replaces_the_old_connection() {
    let (host, mut guest) = start(&[]);
    let listener = host.listen(STREAM, 80, 2);
    let id = guest.connect(STREAM, HOST, 80).unwrap();
    guest[id].connected = false;
    guest.control(id, REQUEST, 0);
    guest.until(|guest| guest[id].connected);
    guest.write(id, b"new");
    assert_eq!(read_to_end(&accept(&listener)), b"");
    assert_eq!(read_exactly(&accept(&listener), 3), b"new");
}

#[test]
fn a_port_may_be_a_link_to_a_socket_elsewhere_and_one_that_leads_nowhere_is_logged() {
    let (mut host, mut guest) = start(&[]);
    let elsewhere = tempfile::tempdir().unwrap();
    let service = elsewhere.path().join("agent.sock");
    symlink(&service, host.path("v_4294967295")).unwrap();
    assert_eq!(guest.connect(STREAM, HOST, u32::MAX), None);
    host.daemon.wait_for_output("a link that leads nowhere");

    let listener = UnixListener::bind(service).unwrap();
    let id = guest.connect(STREAM, HOST, u32::MAX).unwrap();
    guest.write(id, b"hello");
    assert_eq!(read_exactly(&accept(&listener), 5), b"hello");
}
