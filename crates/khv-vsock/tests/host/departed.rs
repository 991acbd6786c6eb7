//! Callers that leave while the guest answers nothing.

use std::io::Write;
use std::net::Shutdown;

use crate::common::*;

const TWO_PLACES: &[&str] = &["--max-connections", "2"];

#[test]
fn callers_that_give_up_on_a_hung_guest_hold_no_place() {
    let (host, mut guest) = start(TWO_PLACES);
    // More than the guest has receive buffers, so that it hears of the first and not of the last.
    for number in 0..100 {
        let client = host.dial([STREAM, SEQPACKET][number % 2], "CONNECT 9\n");
        host.wait_for_stat("connections", 1);
        drop(client);
        host.wait_for_stat("connections", 0);
    }
    assert_eq!((host.stat("departed"), host.stat("refusals")), (0, 0));

    guest.sync();
    let heard = guest.forget_requests();
    let called_off = guest.strays.iter().filter(|packet| packet.op == RST);
    assert!((1..100).contains(&heard) && called_off.count() == heard);
    assert_works(&host, &mut guest);
}

#[test]
fn callers_that_left_before_the_guest_was_up_keep_nobody_out() {
    let host = Host::start(TWO_PLACES);
    (0..20).for_each(|_| drop(host.dial(STREAM, "CONNECT 9\n")));
    let client = host.dial(STREAM, "CONNECT 52\n");
    assert_eq!(host.finish_call(&mut host.guest(CID), &client).0, 52);
}

#[test]
fn callers_that_left_data_hold_no_place_and_are_all_heard() {
    let (host, mut guest) = start(TWO_PLACES);
    for number in 0..20 {
        let client = host.dial(STREAM, &format!("CONNECT 9\nnote {number}"));
        if number % 2 == 0 {
            host.wait_for_stat("connections", 1);
        }
        drop(client);
        host.wait_for_stat("departed", number + 1);
    }
    assert_eq!(host.stat("connections"), 0);
    for number in 0..20 {
        let id = guest.answer(RESPONSE);
        guest.until(|guest| guest[id].far_shut == NO_SEND | NO_RECEIVE);
        assert_eq!(guest[id].unread, format!("note {number}").as_bytes());
    }
    host.wait_for_stat("departed", 0);
}

#[test]
fn a_caller_that_only_shut_down_sending_waits_for_the_guest() {
    let (host, mut guest) = start(&[]);
    let client = host.dial(STREAM, "CONNECT 9\n");
    client.shutdown(Shutdown::Write).unwrap();
    host.daemon.wait_until_idle();
    let id = host.finish_call(&mut guest, &client);
    guest.write(id, b"answer");
    assert_eq!(read_exactly(&client, 6), b"answer");
}

#[test]
fn open_connections_that_are_closed_while_the_guest_has_no_buffer_hold_no_place() {
    let (host, mut guest) = start(TWO_PLACES);
    guest.window = u32::MAX;
    let (quiet, quiet_id) = host.call(&mut guest, STREAM);
    let (mut loud, loud_id) = host.call(&mut guest, STREAM);
    // A little more than the guest's buffers take.
    let bytes = pattern(128 * 4096 + 10_000);
    loud.write_all(&bytes).unwrap();
    host.daemon.wait_until_idle();
    drop((quiet, loud));
    host.wait_for_stat("connections", 0);
    assert_eq!(host.stat("departed"), 1);

    let ended = |guest: &Guest, id: Id| guest[id].far_shut == NO_SEND | NO_RECEIVE;
    guest.until(|guest| ended(guest, quiet_id) && ended(guest, loud_id));
    assert!(guest[loud_id].unread == bytes);
}

#[test]
fn calls_that_a_hung_peer_never_answers_give_way_to_new_ones() {
    let (host, mut guest) = start(&["--max-connections", "2", "--peer", "4=v_4"]);
    let (_hung, _listener) = (host.listen(STREAM, 4, 5), host.listen(STREAM, 80, 5));
    let calls = [(); 2].map(|()| guest.request(STREAM, 4, 80));
    khv_rig::wait_for("a place", || guest.connect(STREAM, HOST, 80));
    assert_eq!(calls.map(|id| guest[id].reset), [true, false]);
}
