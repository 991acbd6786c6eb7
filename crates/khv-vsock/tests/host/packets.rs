//! Descriptor layouts, and packets that break the rules.

use std::io::Write;

use khv_rig::{Buffer, DEADLINE};

use crate::common::*;

#[test]
fn a_packet_is_accepted_however_it_is_cut_into_descriptors() {
    let (host, mut guest) = start(&[]);
    let (server, id) = host.be_called(&mut guest, STREAM);
    let bytes = pattern(32_769);
    let tiny: Vec<_> = (1..1024).collect();
    for cuts in [&[HEADER, HEADER + 32_768][..], &[], &[10, 50], &tiny] {
        guest.driver.reap(0);
        // With some bytes to spare, which are not payload.
        let packet = [
            &guest.data(id, bytes.len(), 0).bytes()[..],
            &bytes,
            b"spare",
        ]
        .concat();
        let frontend = &mut guest.driver.frontend;
        let whole = Buffer::readable(frontend.memory.alloc_with(&packet), packet.len() as u32);
        frontend.rings[TX].add_indirect(&whole.split(cuts));
        frontend.rings[TX].kick();
        assert_eq!(frontend.rings[TX].wait().len, 0);
        assert!(read_exactly(&server, bytes.len()) == bytes, "{cuts:?}");
    }
}

#[test]
fn a_batch_of_more_pieces_than_one_system_call_takes_is_delivered() {
    let (host, mut guest) = start(&[]);
    let (server, id) = host.be_called(&mut guest, STREAM);
    guest.driver.reap(0);
    let (bytes, cuts) = (pattern(1000), (HEADER..HEADER + 1000).collect::<Vec<_>>());
    for _ in 0..3 {
        let packet = [&guest.data(id, bytes.len(), 0).bytes()[..], &bytes].concat();
        let frontend = &mut guest.driver.frontend;
        let whole = Buffer::readable(frontend.memory.alloc_with(&packet), packet.len() as u32);
        frontend.rings[TX].add_indirect(&whole.split(&cuts));
    }
    guest.driver.frontend.rings[TX].kick();
    assert!(read_exactly(&server, 3000) == bytes.repeat(3));
}

#[test]
fn data_waits_for_receive_buffers_of_any_layout() {
    let host = Host::start(&[]);
    let mut guest = Guest::new(Driver::bare(&host.path("vhost"), 2, 0), CID);
    let listener = host.listen(STREAM, 80, 1);
    guest.request(STREAM, HOST, 80);
    let (mut server, bytes) = (accept(&listener), pattern(3000));
    server.write_all(&bytes).unwrap();
    host.daemon.wait_until_idle();

    let frontend = &mut guest.driver.frontend;
    let buffer = Buffer::writable(frontend.memory.alloc(1044), 1044);
    assert_eq!(frontend.rings[RX].request(&[buffer]), HEADER);
    for (cuts, expected) in [&[HEADER][..], &[], &[7, 45, 500]]
        .iter()
        .zip(bytes.chunks(1000))
    {
        assert_eq!(frontend.rings[RX].request(&buffer.split(cuts)), 1044);
        assert_eq!(
            frontend.memory.read_vec(buffer.address + 44, 1000),
            expected
        );
    }

    frontend.rings[RX].add(&[Buffer::writable(buffer.address, 43)]);
    frontend.rings[RX].kick();
    server.write_all(b"x").unwrap();
    assert!(frontend.rings[RX].wait_error(DEADLINE));
    host.daemon.wait_until_idle();
}

#[test]
fn a_packet_that_breaks_the_rules_resets_its_connection_and_keeps_earlier_bytes() {
    let (host, mut guest) = start(&["--buffer-size", "4K"]);
    let payload = Buffer::readable(guest.driver.frontend.memory.alloc(8192), 8192);
    let rules: [(u16, u16, u32, &[Buffer]); 6] = [
        (RW, STREAM, 4096 - 4 + 1, &[payload]),
        (RW, STREAM, 1, &[]),
        (RW, SEQPACKET, 1, &[payload]),
        (RESPONSE, STREAM, 0, &[]),
        (0, STREAM, 0, &[]),
        (99, STREAM, 0, &[]),
    ];
    for (op, kind, len, buffers) in rules {
        let (server, id) = host.be_called(&mut guest, STREAM);
        let good = guest.data(id, 4, 0);
        guest.driver.queue(good, &[payload]);
        guest.driver.send(
            Packet {
                op,
                kind,
                len,
                ..good
            },
            buffers,
        );
        guest.until(|guest| guest[id].reset);
        assert_eq!(read_to_end(&server), [0; 4], "{op}");
    }
    assert_works(&host, &mut guest);
}

#[test]
fn stray_packets_get_a_reset_and_forged_or_short_ones_nothing() {
    let (host, mut guest) = start(&[]);
    let listener = host.listen(STREAM, 80, 1);
    let request = Packet {
        src_cid: CID,
        dst_cid: HOST,
        dst_port: 80,
        kind: STREAM,
        op: REQUEST,
        ..Packet::default()
    };
    let answered = [Packet { kind: 9, ..request }, Packet { op: RW, ..request }];
    let ignored = [
        Packet { op: RST, ..request },
        Packet {
            src_cid: 4,
            ..request
        },
    ];
    let frontend = &mut guest.driver.frontend;
    let short = Buffer::readable(frontend.memory.alloc_with(&request.bytes()), HEADER - 1);
    frontend.rings[TX].request(&[short]);
    for packet in answered.into_iter().chain(ignored) {
        guest.driver.send(packet, &[]);
    }
    guest.sync();

    let reset = |packet: Packet| Packet {
        buf_alloc: 0,
        ..packet.reply(RST)
    };
    assert_eq!(guest.strays, answered.map(reset));
    assert_eq!(host.stat("bad_packets"), 2);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn answers_to_a_guest_that_takes_none_are_bounded_and_none_is_lost() {
    const KEPT: usize = 4096;
    let host = Host::start(&[]);
    let mut guest = Guest::new(Driver::bare(&host.path("vhost"), 2, 0), CID);
    let stray = Packet {
        src_cid: CID,
        op: RW,
        ..Packet::default()
    };
    for _ in 0..KEPT + 100 {
        guest.driver.send(stray, &[]);
    }
    guest.driver.reap(100);
    host.daemon.wait_until_idle();
    assert_eq!(
        usize::from(guest.driver.frontend.rings[TX].used_index()),
        KEPT
    );
    guest.driver.fill();
    guest.until(|guest| guest.strays.len() == KEPT + 100);
}
