//! Offloads between a switch's ports.

use crate::common::*;

const SENDS: [u32; 3] = [
    VIRTIO_NET_F_CSUM,
    VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_HOST_USO,
];

/// The guest that [`offloaded`] frames come from, and the one that they are for.
fn guests(switch: &Switch, accepted: &[u32]) -> ([Daemon; 2], Nic, Nic) {
    let ports = [2, 1].map(|number| switch.numbered_port(number));
    let (sender, receiver) = (
        Nic::start(&ports[0], &SENDS),
        Nic::start(&ports[1], accepted),
    );
    (ports, sender, receiver)
}

fn word(frame: &[u8], at: usize) -> usize {
    u16::from_be_bytes([frame[at], frame[at + 1]]).into()
}

#[test]
fn a_large_frame_crosses_whole_to_a_port_that_accepts_it() {
    let switch = Switch::start("");
    let accepted = [
        VIRTIO_NET_F_MRG_RXBUF,
        VIRTIO_NET_F_GUEST_CSUM,
        VIRTIO_NET_F_GUEST_TSO4,
    ];
    let (_ports, mut sender, mut receiver) = guests(&switch, &accepted);
    receiver.post(64, 1536);
    let bytes = offloaded(true, 9, &pattern(0, 65_000), VIRTIO_NET_HDR_GSO_TCPV4, 1460);
    sender.send_raw(&bytes, &[HEADER as u32, 4096]);
    let received = receiver.receive();
    assert_eq!(received.header[..10], bytes[..10]);
    assert!(received.frame == bytes[HEADER..]);
}

#[test]
fn a_port_that_declined_offloads_gets_finished_segments() {
    const FLAGS: usize = TRANSPORT + 13;
    const CWR: u8 = 0x80;
    const ACK: u8 = 0x10;
    const PSH_AND_FIN: u8 = 0x09;
    let switch = Switch::start("");
    let (_ports, mut sender, mut receiver) = guests(&switch, &[]);
    for (tcp, kind, len) in [
        (true, VIRTIO_NET_HDR_GSO_TCPV4, 65_001),
        (false, VIRTIO_NET_HDR_GSO_UDP_L4, 3000),
        (true, VIRTIO_NET_HDR_GSO_NONE, 999),
        (false, VIRTIO_NET_HDR_GSO_NONE, 0),
    ] {
        let payload = pattern(len, len);
        let mut bytes = offloaded(tcp, 9, &payload, kind, 1000);
        if kind == VIRTIO_NET_HDR_GSO_TCPV4 {
            bytes[HEADER + FLAGS] = CWR | ACK | PSH_AND_FIN;
        }
        sender.send_raw(&bytes, &[]);
        let count = len.div_ceil(1000).max(1);
        for number in 0..count {
            receiver.post(1, 1536);
            let Received { header, frame } = receiver.receive();
            assert_eq!(header[..10], [0; 10]);
            assert!(is_checksummed(&frame) && sum(&frame[14..TRANSPORT]) == 0xffff);
            assert_eq!(
                [word(&frame, 16), word(&frame, 18)],
                [frame.len() - 14, number]
            );
            let data = &frame[TRANSPORT + if tcp { 20 } else { 8 }..];
            assert_eq!(data, &payload[1000 * number..len.min(1000 * number + 1000)]);
            if kind == VIRTIO_NET_HDR_GSO_TCPV4 {
                assert_eq!(word(&frame, TRANSPORT + 6), 1000 * number);
                let first = if number == 0 { CWR } else { 0 };
                let last = if number + 1 == count { PSH_AND_FIN } else { 0 };
                assert_eq!(frame[FLAGS], first | ACK | last);
            } else if !tcp {
                assert_eq!(word(&frame, TRANSPORT + 4), frame.len() - TRANSPORT);
            }
        }
    }
}

#[test]
fn a_header_that_does_not_fit_its_frame_reaches_no_guest_and_none_can_vouch_for_a_checksum() {
    let switch = Switch::start("");
    let accepted = [VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4];
    let (ports, mut sender, mut receiver) = guests(&switch, &accepted);
    receiver.post(4, 4096);
    let sound = offloaded(true, 9, &pattern(0, 100), VIRTIO_NET_HDR_GSO_TCPV4, 50);
    // The kind of segmentation, its size, and the checksum's start and offset.
    for (field, value) in [(1, 3), (4, 0), (6, 200), (8, 200)] {
        let mut bytes = sound.clone();
        bytes[field] = value;
        sender.send_raw(&bytes, &[]);
    }
    let mut vouching = [0; HEADER];
    vouching[0] = VIRTIO_NET_HDR_F_DATA_VALID as u8;
    sender.send_raw(&[&vouching[..], &frame(0, 60)].concat(), &[]);
    let received = receiver.receive();
    assert_eq!((received.header[0], received.frame), (0, frame(0, 60)));
    assert_eq!(ports[0].stats()["tx"]["dropped"], 4);
}
