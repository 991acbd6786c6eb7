//! Where a switch sends frames, and what one port cannot do to another.

use std::os::fd::AsRawFd;

use khv_rig::{Base, Buffer, wait_until};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::common::*;

const EVERYONE: u8 = 0xff;

/// A frame between the addresses that end in these numbers.
pub fn between(from: u8, to: u8, seed: usize, len: usize) -> Vec<u8> {
    let mut frame = frame(seed, len);
    (frame[5], frame[11]) = (to, from);
    if to == EVERYONE {
        frame[..6].fill(0xff);
    }
    frame
}

/// A driver that has posted some buffers.
pub fn listening(port: &Daemon) -> Nic {
    let mut nic = Nic::start(port, &[]);
    nic.post(16, 2048);
    nic
}

/// Sends a frame, which must be the next that `receiver` gets.
#[track_caller]
pub fn assert_crosses(sender: &mut Nic, receiver: &mut Nic, frame: &[u8]) {
    sender.send(frame);
    assert_eq!(receiver.receive().frame, frame);
}

#[test]
fn frames_cross_whole_and_in_order_however_their_buffers_are_cut() {
    let switch = Switch::start("");
    let ports = [1, 2].map(|number| switch.numbered_port(number));
    let mut sender = Nic::start(&ports[0], &[]);
    let mut receiver = Nic::start(&ports[1], &[VIRTIO_NET_F_MRG_RXBUF]);
    for len in (14..200).chain([1514, 9000, 30_000]) {
        let frame = between(1, 2, len, len);
        let bytes = [&[0; HEADER], &frame[..]].concat();
        let room = 20 + len / 3;
        // Half the frames find their buffers, and half must wait for them.
        if len % 2 == 0 {
            sender.send_raw(&bytes, &[5, 17]);
        }
        for _ in 0..bytes.len().div_ceil(room) {
            receiver.post_to(0, room as u32, &[3, 15]);
        }
        if len % 2 == 1 {
            sender.send_raw(&bytes, &[13]);
        }
        assert_eq!(receiver.receive().frame, frame);
    }
    let [from, to] = ports.each_ref().map(Daemon::stats);
    assert_eq!([&from["tx"]["frames"], &to["rx"]["frames"]], [189, 189]);
    assert_eq!(from["tx"]["bytes"], to["rx"]["bytes"]);
    switch.process.wait_until_idle();
}

#[test]
fn a_port_gets_only_its_own_frames_and_broadcasts() {
    let switch = Switch::start("");
    let ports = [1, 2, 3].map(|number| switch.numbered_port(number));
    let [mut one, mut two, mut three] = ports.each_ref().map(listening);
    assert_crosses(&mut one, &mut two, &between(1, 2, 0, 60));
    let mut pause = between(1, 0, 0, 60);
    pause[..6].copy_from_slice(&[1, 0x80, 0xc2, 0, 0, 1]);
    for frame in [between(1, 9, 0, 60), between(1, 1, 0, 60), pause] {
        one.send(&frame);
    }
    let broadcast = between(1, EVERYONE, 1, 60);
    assert_crosses(&mut one, &mut two, &broadcast);
    assert_eq!(three.receive().frame, broadcast);
    assert_crosses(&mut three, &mut one, &between(3, 1, 2, 60));
}

#[test]
fn a_port_cannot_send_from_another_address_than_its_own() {
    let switch = Switch::start("");
    let ports = [1, 2, 3].map(|number| switch.numbered_port(number));
    let [mut forger, mut victim, mut third] = ports.each_ref().map(listening);
    for source in [2, 9] {
        forger.send(&between(source, 3, 0, 60));
    }
    assert_crosses(&mut forger, &mut third, &between(1, 3, 1, 60));
    assert_crosses(&mut third, &mut victim, &between(3, 2, 2, 60));
    let stats = ports[0].stats();
    assert_eq!([&stats["forged"], &stats["tx"]["dropped"]], [2, 2]);
    assert!(switch.process.output().contains("02:00:00:00:00:02"));
}

#[test]
fn a_checksum_cannot_be_made_to_change_a_frames_source() {
    let switch = Switch::start("");
    let ports = [1, 2].map(|number| switch.numbered_port(number));
    let [mut forger, mut receiver] = ports.each_ref().map(listening);
    let header = [
        VIRTIO_NET_HDR_F_NEEDS_CSUM as u8,
        0,
        0,
        0,
        0,
        0,
        10,
        0,
        0,
        0,
        0,
        0,
    ];
    forger.send_raw(&[&header[..], &between(1, 2, 0, 60)].concat(), &[]);
    assert_crosses(&mut forger, &mut receiver, &between(1, 2, 1, 60));
}

#[test]
fn a_port_with_no_mac_keeps_its_guests_first_address_until_the_frontend_leaves() {
    let switch = Switch::start("");
    let ports = [switch.port(""), switch.port(""), switch.numbered_port(3)];
    let [mut first, mut second, mut third] = ports.each_ref().map(listening);
    // Until a port has spoken, any unknown address could be its guest's.
    assert_crosses(&mut third, &mut first, &between(3, 1, 0, 60));
    second.receive();
    assert_crosses(&mut first, &mut third, &between(1, 3, 1, 60));
    first.send(&between(7, 3, 2, 60));
    second.send(&between(1, 3, 3, 60));
    second.send(&between(3, EVERYONE, 3, 60));
    assert_crosses(&mut first, &mut third, &between(1, 3, 4, 60));

    let known = switch.stats()["addresses"].take();
    first.frontend.disconnect();
    wait_until("the address to be free", || {
        switch.stats()["addresses"] != known
    });
    assert_crosses(&mut second, &mut third, &between(1, 3, 5, 60));
    assert_crosses(&mut third, &mut second, &between(3, 1, 6, 60));
}

#[test]
fn any_mac_allows_every_address_but_another_ports_even_one_that_joins_later() {
    let switch = Switch::start("");
    let ports = [switch.port("--any-mac"), switch.numbered_port(2)];
    let [mut bridge, mut plain] = ports.each_ref().map(listening);
    bridge.send(&between(2, EVERYONE, 0, 60));
    for address in [7, 8] {
        assert_crosses(&mut bridge, &mut plain, &between(address, 2, 1, 60));
        assert_crosses(&mut plain, &mut bridge, &between(2, address, 2, 60));
    }
    let late = switch.numbered_port(7);
    let mut owner = listening(&late);
    bridge.send(&between(7, 2, 3, 60));
    assert_crosses(&mut plain, &mut owner, &between(2, 7, 4, 60));
    assert_crosses(&mut owner, &mut plain, &between(7, 2, 5, 60));
}

#[test]
fn a_port_with_no_buffers_holds_up_no_other_and_gets_the_frames_that_could_wait() {
    let switch = Switch::start("");
    let ports = [1, 2, 3].map(|number| switch.numbered_port(number));
    let [mut sender, mut healthy] = [&ports[0], &ports[1]].map(listening);
    let mut stalled = Nic::start(&ports[2], &[]);
    for seed in 0..1200 {
        sender.send(&between(1, 3, seed, 60));
    }
    assert_crosses(&mut sender, &mut healthy, &between(1, EVERYONE, 0, 60));
    assert_eq!(ports[2].stats()["rx"]["dropped"], 201);
    switch.process.wait_until_idle();
    for seed in 0..1000 {
        stalled.post(1, 128);
        assert_eq!(stalled.receive().frame, between(1, 3, seed, 60));
    }
    stalled.post(1, 128);
    assert_crosses(&mut sender, &mut stalled, &between(1, 3, 1, 61));
}

/// Takes `O_NONBLOCK` off the receive queue's call descriptor, and fills that.
fn block_interrupts(nic: &Nic) {
    let call = &nic.frontend.rings[0].call_fd;
    let _ = call.read();
    // SAFETY: `call` outlives this function.
    let fd = unsafe { std::os::fd::BorrowedFd::borrow_raw(call.as_raw_fd()) };
    fcntl(fd, FcntlArg::F_SETFL(OFlag::empty())).unwrap();
    call.write(u64::MAX - 1).unwrap();
}

#[test]
fn a_frontend_whose_interrupt_blocks_holds_up_no_other_port() {
    let switch = Switch::start("");
    let ports = [1, 2, 3].map(|number| switch.numbered_port(number));
    let [mut sender, mut healthy] = [&ports[0], &ports[1]].map(listening);
    let options = khv_rig::Options {
        queues: 2,
        ..Default::default()
    };
    let mut stuck = Nic::connect(&ports[2], options);
    block_interrupts(&stuck);
    stuck.frontend.start_rings(Base::Used);
    stuck.post(4, 2048);
    switch.process.wait_until_idle();

    sender.send(&between(1, 3, 0, 60));
    assert_crosses(&mut sender, &mut healthy, &between(1, 2, 1, 60));
}

#[test]
fn a_sender_is_freed_from_an_interrupt_that_begins_to_block_whether_its_frontend_talks_or_leaves() {
    let switch = Switch::start("");
    let ports = [1, 2, 3].map(|number| switch.numbered_port(number));
    let [mut sender, mut healthy] = [&ports[0], &ports[1]].map(listening);
    for leaves in [true, false] {
        let mut stuck = listening(&ports[2]);
        stuck.frontend.rings[0].enable_interrupts();
        switch.process.wait_until_idle();
        block_interrupts(&stuck);
        std::thread::scope(|scope| {
            let sending = scope.spawn(|| sender.send(&between(1, 3, 0, 60)));
            khv_rig::wait_until("the frame", || stuck.frontend.rings[0].used_index() == 1);
            let stuck = (!leaves).then_some(stuck);
            khv_rig::wait_until("the sender to be freed", || {
                stuck.iter().for_each(|it| it.frontend.sync());
                sending.is_finished()
            });
        });
        assert_crosses(&mut sender, &mut healthy, &between(1, 2, 1, 60));
    }
}

#[test]
fn a_receive_ring_that_is_malformed_fails_alone() {
    let switch = Switch::start("");
    let ports = [1, 2, 3].map(|number| switch.numbered_port(number));
    let [mut sender, mut healthy] = [&ports[0], &ports[1]].map(listening);
    let mut broken = Nic::start(&ports[2], &[]);
    let ring = &mut broken.frontend.rings[0];
    ring.add(&[Buffer::writable(1 << 60, 2048)]);
    ring.kick();
    assert_crosses(&mut sender, &mut healthy, &between(1, EVERYONE, 0, 60));
    assert!(ring.wait_error(khv_rig::DEADLINE));
    assert_crosses(&mut sender, &mut healthy, &between(1, EVERYONE, 1, 60));
    switch.process.wait_until_idle();
}

#[test]
fn a_ports_link_limit_and_mtu_hold_for_what_senders_put_in_its_ring() {
    let switch = Switch::start("");
    let limited = switch.port("--mac 02:00:00:00:00:02 --mtu 100");
    let free = switch.numbered_port(1);
    let [mut sender, mut receiver] = [&free, &limited].map(listening);
    sender.send(&between(1, 2, 0, 123));
    assert_crosses(&mut sender, &mut receiver, &between(1, 2, 1, 122));

    limited.set("link", "down").unwrap();
    sender.send(&between(1, 2, 2, 60));
    receiver.send(&between(2, 1, 3, 60));
    limited.set("link", "up").unwrap();
    assert_crosses(&mut sender, &mut receiver, &between(1, 2, 4, 60));
    assert_crosses(&mut receiver, &mut sender, &between(2, 1, 5, 60));

    // The first frame leaves a debt of a minute.
    limited.set("rx-rate", "1").unwrap();
    assert_crosses(&mut sender, &mut receiver, &between(1, 2, 6, 60));
    sender.send(&between(1, 2, 7, 60));
    assert!(receiver.frontend.rings[0].pop().is_none());
    limited.set("rx-rate", "off").unwrap();
    assert_eq!(receiver.receive().frame, between(1, 2, 7, 60));
}

#[test]
fn the_uplink_joins_ports_to_the_host_which_cannot_forge_their_addresses() {
    isolated(|| {
        let switch = Switch::start("--tap up0");
        let ports = [1, 2].map(|number| switch.numbered_port(number));
        let ([mut one, mut two], host) = (ports.each_ref().map(listening), Sniffer::on("up0"));
        assert_crosses(&mut one, &mut two, &between(1, 2, 0, 60));
        one.send(&between(1, 9, 1, 1514));
        assert_eq!(host.receive(), between(1, 9, 1, 1514));
        host.send(&between(1, 2, 2, 60));
        host.send(&between(9, 2, 3, 1514));
        assert_eq!(two.receive().frame, between(9, 2, 3, 1514));
        assert_eq!(switch.stats()["uplink"]["forged"], 1);

        khv_rig::sh("ip link delete up0");
        assert_crosses(&mut two, &mut one, &between(2, EVERYONE, 4, 60));
        switch.process.wait_until_idle();
    });
}
