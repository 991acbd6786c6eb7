//! Queue pairs, link status and rate limits.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use khv_rig::{DEADLINE, sh, wait_until};

use crate::common::*;

/// Sends 60 flows to the guest, and says which of its three pairs got any. None may be lost.
fn pairs_reached(nic: &mut Nic) -> [bool; 3] {
    for ring in [0, 2, 4] {
        while nic.frontend.rings[ring].outstanding() < 60 {
            nic.post_to(ring, 2048, &[]);
        }
    }
    let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
    (1..=60).for_each(|port| _ = socket.send_to(b"flow", ("192.0.2.2", port)).unwrap());
    let mut counts = [0; 3];
    wait_until("every flow to arrive", || {
        for (pair, count) in counts.iter_mut().enumerate() {
            *count += std::iter::from_fn(|| nic.frontend.rings[2 * pair].pop()).count();
        }
        counts.iter().sum::<usize>() == 60
    });
    counts.map(|count| count != 0)
}

#[test]
fn frames_go_only_to_the_pairs_that_the_control_queue_asks_for() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0 --queues 3");
        address_tap();
        let mut nic = Nic::with_queues(&daemon, &[VIRTIO_NET_F_MQ, VIRTIO_NET_F_CTRL_VQ], 7);
        assert_eq!(nic.frontend.config(8, 2), [3, 0]);
        let ask = |nic: &mut Nic, data: &[u8]| {
            nic.command(VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, data)
        };
        assert_eq!(pairs_reached(&mut nic), [true, false, false]);
        assert!(ask(&mut nic, &[3, 0]));
        assert_eq!(pairs_reached(&mut nic), [true, true, true]);
        assert!(ask(&mut nic, &[2, 0]));
        for bad in [&[0, 0][..], &[4, 0], &[1, 1], &[1]] {
            assert!(!ask(&mut nic, bad));
        }
        assert!(!nic.command(200, 0, &[]));
        assert_eq!(pairs_reached(&mut nic), [true, true, false]);
    });
}

#[test]
fn frames_go_only_to_the_pairs_that_the_frontend_enables() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0 --queues 3");
        address_tap();
        let mut nic = Nic::with_queues(&daemon, &[VIRTIO_NET_F_MQ], 6);
        assert_eq!(pairs_reached(&mut nic), [true, true, true]);
        nic.frontend.enable_ring(2, false);
        assert_eq!(pairs_reached(&mut nic), [true, false, true]);
    });
}

#[test]
fn a_driver_without_multi_queue_finds_the_control_queue_after_its_one_pair() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0 --queues 3");
        let mut nic = Nic::with_queues(
            &daemon,
            &[VIRTIO_NET_F_CTRL_VQ, VIRTIO_NET_F_GUEST_ANNOUNCE],
            3,
        );
        assert!(nic.command(VIRTIO_NET_CTRL_ANNOUNCE, VIRTIO_NET_CTRL_ANNOUNCE_ACK, &[]));
        assert!(!nic.command(VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, &[2, 0]));
        assert_eq!(daemon.stats()["active_pairs"], 1);
    });
}

#[test]
fn the_guest_hears_of_every_change_of_its_link() {
    isolated(|| {
        let mut daemon = Daemon::start("--tap tap0");
        let mut nic = Nic::start(&daemon, &[VIRTIO_NET_F_STATUS]);
        nic.post(1, 2048);
        let expect = |nic: &mut Nic, status: u8| {
            assert!(nic.frontend.wait_config_change(DEADLINE));
            assert_eq!(nic.frontend.config(6, 2), [status, 0]);
        };
        assert_eq!(nic.frontend.config(6, 2), [1, 0]);
        sh("ip link set tap0 down");
        expect(&mut nic, 0);
        nic.send(&frame(1, 60));
        sh("ip link set tap0 up");
        expect(&mut nic, 1);

        let host = Sniffer::on("tap0");
        daemon.set("link", "down").unwrap();
        expect(&mut nic, 0);
        nic.send(&frame(2, 60));
        host.send(&frame(3, 60));
        wait_until("the frame to be dropped", || {
            daemon.stats()["rx"]["dropped"] == 1
        });
        assert!(daemon.set("link", "sideways").is_err());
        daemon.set("link", "up").unwrap();
        expect(&mut nic, 1);
        nic.send(&frame(4, 60));
        assert_eq!(host.receive(), frame(4, 60));

        sh("ip link delete tap0");
        expect(&mut nic, 0);
        daemon.process.wait_for_output("tap0 is gone");
        nic.send(&frame(5, 60));
        daemon.process.wait_until_idle();
        assert_eq!(daemon.stats()["tx"]["dropped"], 3);
    });
}

#[test]
fn each_limit_delays_frames_and_loses_none() {
    isolated(|| {
        let limits = [
            ("rx-rate", "100K"),
            ("tx-rate", "100K"),
            ("rx-packet-rate", "100"),
            ("tx-packet-rate", "100"),
        ];
        for (limit, rate) in limits {
            let daemon = Daemon::start(&format!("--tap tap0 --{limit} {rate}"));
            let (mut nic, host) = (Nic::start(&daemon, &[]), Sniffer::on("tap0"));
            nic.post(42, 2048);
            // A hundred frames a second, after a burst of ten. A busy machine only takes longer.
            let start = Instant::now();
            for seed in 0..42 {
                nic.send(&frame(seed, 1024));
                host.send(&host.receive());
                assert_eq!(nic.receive().frame, frame(seed, 1024));
            }
            assert!(start.elapsed() > Duration::from_millis(300), "{limit}");
        }
    });
}

#[test]
fn a_frame_that_waits_for_a_limit_moves_when_the_limit_is_lifted() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0");
        let (mut nic, host) = (Nic::start(&daemon, &[]), Sniffer::on("tap0"));
        nic.post(2, 2048);
        // The first frame leaves a debt of 25 minutes.
        daemon.set("rx-rate", "1").unwrap();
        (0..2).for_each(|seed| host.send(&frame(seed, 1500)));
        assert_eq!(nic.receive().frame, frame(0, 1500));
        assert_eq!(daemon.stats()["rx"]["frames"], 1);
        daemon.set("rx-rate", "off").unwrap();
        assert_eq!(nic.receive().frame, frame(1, 1500));
    });
}
