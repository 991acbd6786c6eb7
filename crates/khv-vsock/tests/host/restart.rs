//! After `kill -9`, a reboot or a pause.

use std::io::Write;

use khv_rig::{Base, Buffer};

use crate::common::*;

const EVENTS: usize = 2;

#[test]
fn without_an_event_queue_old_connections_are_reset_when_they_are_used() {
    let (mut host, mut guest) = start(&[]);
    let (client, id) = host.call(&mut guest, STREAM);
    guest.write(id, b"taken");
    host.kill_and_restart();
    assert_eq!(read_to_end(&client), b"taken");

    guest
        .driver
        .frontend
        .reconnect(host.path("vhost"), Base::Used);
    guest.write(id, b"lost");
    guest.until(|guest| guest[id].reset);
    assert_works(&host, &mut guest);
}

#[test]
fn with_an_event_queue_each_successor_reports_one_transport_reset() {
    let mut host = Host::start(&[]);
    let mut guest = Guest::new(Driver::bare(&host.path("vhost"), 3, 0), CID);
    guest.driver.fill();
    let memory = guest.driver.frontend.memory.clone();
    let event = Buffer::writable(memory.alloc(4), 4);
    guest.driver.frontend.rings[EVENTS].add(&[event]);
    guest.driver.frontend.rings[EVENTS].kick();

    for restarts in 0..3 {
        assert_works(&host, &mut guest);
        assert_eq!(guest.driver.frontend.rings[EVENTS].used_index(), restarts);
        memory.store(event.address, u32::MAX);
        host.kill_and_restart();

        guest
            .driver
            .frontend
            .reconnect(host.path("vhost"), Base::Used);
        let events = &mut guest.driver.frontend.rings[EVENTS];
        assert_eq!(
            (events.wait().len, memory.load::<u32>(event.address)),
            (4, 0)
        );
        events.add(&[event]);
        events.kick();
    }
}

#[test]
fn connections_survive_a_pause_and_end_with_the_frontend() {
    let (host, mut guest) = start(&[]);
    let (mut client, id) = host.call(&mut guest, STREAM);
    for ring in [RX, TX] {
        guest.driver.frontend.stop_ring(ring);
    }
    client.write_all(b"meanwhile").unwrap();
    host.daemon.wait_until_idle();
    guest.driver.frontend.start_rings(Base::Used);
    assert_eq!(guest.read(id, 9), b"meanwhile");

    drop(guest);
    assert_eq!(read_to_end(&client), b"");
    assert_works(&host, &mut host.guest(CID));
}

#[test]
fn packets_that_waited_behind_unread_answers_are_delivered_when_the_guest_stops() {
    let (host, mut guest) = start(&[]);
    let (client, id) = host.call(&mut guest, STREAM);
    // Each is answered with a reset, for which the guest soon has no buffer.
    let stray = Packet {
        src_port: 1,
        op: CREDIT_REQUEST,
        ..guest[id].header
    };
    (0..4096 + 150).for_each(|_| guest.driver.send(stray, &[]));
    let memory = guest.driver.frontend.memory.clone();
    let packet = guest.data(id, 3, 0);
    let bytes = Buffer::readable(memory.alloc_with(b"bye"), 3);
    guest.driver.send(packet, &[bytes]);
    host.daemon.wait_until_idle();
    drop(guest);
    assert_eq!(read_to_end(&client), b"bye");
}
