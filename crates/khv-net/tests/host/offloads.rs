//! Checksums and segmentation are left undone only for a side that asked for that.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use khv_rig::{DEADLINE, sh, wait_until};
use nix::libc;

use crate::common::*;

const PORT: u16 = 4000;
const SEGMENT: usize = 1400;
const RECEIVE: [u32; 6] = [
    VIRTIO_NET_F_MRG_RXBUF,
    VIRTIO_NET_F_GUEST_CSUM,
    VIRTIO_NET_F_GUEST_USO4,
    VIRTIO_NET_F_GUEST_USO6,
    VIRTIO_NET_F_CTRL_VQ,
    VIRTIO_NET_F_CTRL_GUEST_OFFLOADS,
];

/// The daemon, and a socket of the host's that sends the guest large datagrams to be segmented.
fn start() -> (Daemon, UdpSocket) {
    let daemon = Daemon::start("--tap tap0");
    address_tap();
    let socket = UdpSocket::bind(("192.0.2.1", PORT)).unwrap();
    socket.connect(("192.0.2.2", PORT)).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    let size = SEGMENT as libc::c_int;
    // SAFETY: the option is one `int`.
    let set = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            (&raw const size).cast(),
            4,
        )
    };
    assert_eq!(set, 0);
    (daemon, socket)
}

fn expect_segments(nic: &mut Nic, payload: &[u8]) {
    for segment in payload.chunks(SEGMENT) {
        let Received { header, frame } = nic.receive();
        assert_eq!(header[..2], [0, 0]);
        assert!(frame.len() <= 1514 && is_checksummed(&frame));
        assert_eq!(&frame[TRANSPORT + 8..], segment);
    }
}

fn expect_whole(nic: &mut Nic, payload: &[u8]) {
    let Received { header, frame } = nic.receive();
    assert_eq!(
        header[..2],
        [
            VIRTIO_NET_HDR_F_NEEDS_CSUM as u8,
            VIRTIO_NET_HDR_GSO_UDP_L4 as u8
        ]
    );
    assert_eq!(header[4..6], (SEGMENT as u16).to_le_bytes());
    assert_eq!(&frame[TRANSPORT + 8..], payload);
}

#[test]
fn a_guest_that_declines_offloads_gets_only_whole_checksummed_frames_within_the_mtu() {
    isolated(|| {
        let (daemon, socket) = start();
        // An earlier driver took offloads, and left such a frame in the tap.
        let earlier = Nic::start(&daemon, &RECEIVE);
        socket.send(&pattern(1, 20_000)).unwrap();
        drop(earlier);

        let mut nic = Nic::start(&daemon, &[VIRTIO_NET_F_MRG_RXBUF]);
        nic.post(64, 4096);
        socket.send(&pattern(2, 20_000)).unwrap();
        expect_segments(&mut nic, &pattern(2, 20_000));
        wait_until("the drop to be counted", || {
            daemon.stats()["rx"]["dropped"] == 1
        });
    });
}

#[test]
fn a_guest_gets_nothing_longer_than_the_mtu_that_it_was_told() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0 --mtu 1000");
        let mut nic = Nic::start(&daemon, &[VIRTIO_NET_F_MTU]);
        sh("ip link set tap0 mtu 1500");
        nic.post(2, 2048);
        let host = Sniffer::on("tap0");
        host.send(&frame(1, 1514));
        host.send(&frame(2, 1014));
        assert_eq!(nic.receive().frame, frame(2, 1014));
    });
}

#[test]
fn the_control_queue_switches_receive_offloads() {
    isolated(|| {
        let (daemon, socket) = start();
        let mut nic = Nic::with_queues(&daemon, &RECEIVE, 3);
        let switch = |nic: &mut Nic, bits: &[u32]| {
            let offloads = features(bits).to_le_bytes();
            nic.command(
                VIRTIO_NET_CTRL_GUEST_OFFLOADS,
                VIRTIO_NET_CTRL_GUEST_OFFLOADS_SET,
                &offloads,
            )
        };
        let payload = pattern(1, 60_000);
        nic.post(200, 1536);
        socket.send(&payload).unwrap();
        expect_whole(&mut nic, &payload);

        assert!(switch(&mut nic, &[]));
        assert!(
            !switch(
                &mut nic,
                &[VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4]
            ),
            "not negotiated"
        );
        socket.send(&payload).unwrap();
        expect_segments(&mut nic, &payload);

        assert!(switch(&mut nic, &RECEIVE[1..4]));
        socket.send(&payload).unwrap();
        expect_whole(&mut nic, &payload);
    });
}

#[test]
fn the_host_segments_and_checksums_for_the_guest() {
    isolated(|| {
        let (daemon, socket) = start();
        let mut nic = Nic::start(
            &daemon,
            &[
                VIRTIO_NET_F_CSUM,
                VIRTIO_NET_F_HOST_USO,
                VIRTIO_NET_F_HOST_TSO4,
            ],
        );
        let payload = pattern(1, 30_000);
        nic.send_raw(
            &offloaded(false, PORT, &payload, VIRTIO_NET_HDR_GSO_UDP_L4, 1000),
            &[12, 4096],
        );
        for segment in payload.chunks(1000) {
            let mut datagram = [0; 2000];
            let len = socket.recv(&mut datagram).unwrap();
            assert_eq!(&datagram[..len], segment);
        }

        let host = Sniffer::on("tap0");
        let longest = offloaded(
            true,
            PORT,
            &pattern(2, 65535 - 40),
            VIRTIO_NET_HDR_GSO_TCPV4,
            1460,
        );
        nic.send_raw(&longest, &[]);
        assert_eq!(host.receive(), longest[HEADER..]);
    });
}
