//! Frames cross whole and in order, however the guest lays out its buffers.

use std::cell::RefCell;

use khv_rig::{Base, Buffer, DEADLINE, Frontend, Options, feature, wait_until};
use proptest::collection::vec;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::common::*;

const MERGE: u32 = VIRTIO_NET_F_MRG_RXBUF;

fn start(arguments: &str, bits: &[u32]) -> (Daemon, Nic, Sniffer) {
    let daemon = Daemon::start(&format!("--tap tap0 {arguments}"));
    let nic = Nic::start(&daemon, bits);
    (daemon, nic, Sniffer::on("tap0"))
}

#[test]
fn with_no_buffers_frames_wait_without_spinning_and_flow_on_the_next_kick() {
    isolated(|| {
        let (daemon, mut nic, host) = start("", &[MERGE]);
        (0..200).for_each(|seed| host.send(&frame(seed, 1514)));
        for half in [0..100, 100..200] {
            daemon.process.wait_until_idle();
            nic.post(100, 2048);
            half.for_each(|seed| assert_eq!(nic.receive().frame, frame(seed, 1514)));
        }
        assert_eq!(daemon.stats()["rx"]["dropped"], 0);
    });
}

#[test]
fn the_header_may_have_a_descriptor_of_its_own_and_num_buffers_is_one() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0");
        let host = Sniffer::on("tap0");
        for bits in [&[][..], &[MERGE]] {
            let mut nic = Nic::start(&daemon, bits);
            for cuts in [&[12][..], &[5, 11, 13], &[10, 10, 40]] {
                nic.post_to(0, 1526, cuts);
                host.send(&frame(1, 1514));
                let received = nic.receive();
                assert_eq!(received.header, [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]);
                assert_eq!(received.frame, frame(1, 1514));

                nic.send_raw(&[vec![0; HEADER], frame(2, 60)].concat(), cuts);
                assert_eq!(host.receive(), frame(2, 60));
            }
        }
    });
}

#[test]
fn a_frame_waits_whole_until_there_are_enough_buffers_to_merge() {
    isolated(|| {
        let (daemon, mut nic, host) = start("--mtu 9000", &[MERGE]);
        nic.post(2, 1000);
        host.send(&frame(1, 9014));
        host.send(&frame(2, 60));
        daemon.process.wait_until_idle();
        assert_eq!(nic.frontend.rings[0].pop(), None);

        nic.post(9, 1000);
        let received = nic.receive();
        assert_eq!((received.buffers(), received.frame), (10, frame(1, 9014)));
        assert_eq!(nic.receive().frame, frame(2, 60));
    });
}

#[test]
fn a_frame_that_can_never_fit_is_dropped_and_not_cut_short() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0 --mtu 9000");
        let host = Sniffer::on("tap0");
        for (dropped, bits, count, len) in [(1, &[][..], 1, 1526), (2, &[MERGE], 256, 16)] {
            let mut nic = Nic::start(&daemon, bits);
            nic.post(count, len);
            host.send(&frame(1, 9014));
            host.send(&frame(2, 1514));
            assert_eq!(nic.receive().frame, frame(2, 1514));
            wait_until("the drop to be counted", || {
                daemon.stats()["rx"]["dropped"] == dropped
            });
        }
    });
}

#[test]
fn a_reboot_forgets_a_frame_that_was_half_delivered() {
    isolated(|| {
        let (daemon, mut nic, host) = start("", &[MERGE]);
        nic.post(1, 100);
        host.send(&frame(1, 1514));
        wait_until("the frame to leave the tap", || {
            attribute("tap0", "statistics/tx_packets") == "1"
        });
        nic.frontend.reboot();
        nic.post(2, 2048);
        host.send(&frame(2, 1514));
        assert_eq!(nic.receive().frame, frame(2, 1514));
        assert_eq!(daemon.stats()["rx"]["dropped"], 1);
    });
}

#[test]
fn any_frames_cross_any_buffers_intact() {
    isolated(|| {
        let (_daemon, nic, host) = start("--mtu 9000", &[MERGE]);
        // The model is the lengths of the buffers that the device holds.
        let state = RefCell::new((nic, std::collections::VecDeque::new()));
        let config = Config {
            cases: 100,
            rng_seed: RngSeed::Fixed(1),
            max_shrink_iters: 0,
            failure_persistence: None,
            ..Config::default()
        };
        let cases = (
            vec(14..=9014_usize, 1..8),
            vec((100..3000_u32, 0..100_u32), 1..6),
        );
        let run = TestRunner::new(config).run(&cases, |(lens, buffers)| {
            let (nic, posted) = &mut *state.borrow_mut();
            let mut buffers = buffers.iter().cycle();
            lens.iter().for_each(|&len| host.send(&frame(len, len)));
            for &len in &lens {
                while posted.iter().sum::<usize>() < HEADER + len {
                    let &(size, cut) = buffers.next().unwrap();
                    nic.post_to(0, size, &[cut]);
                    posted.push_back(size as usize);
                }
                let received = nic.receive();
                assert_eq!(received.frame, frame(len, len));
                let taken: Vec<_> = posted.drain(..usize::from(received.buffers())).collect();
                assert!(taken[..taken.len() - 1].iter().sum::<usize>() < HEADER + len);

                let cut = buffers.next().unwrap().1.min(len as u32);
                nic.send_raw(&[vec![0; HEADER], received.frame].concat(), &[cut]);
                assert_eq!(host.receive(), frame(len, len));
            }
            Ok(())
        });
        run.unwrap();
    });
}

#[test]
fn a_legacy_driver_gets_the_short_header() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0");
        let host = Sniffer::on("tap0");
        let options = Options {
            features: feature::PROTOCOL_FEATURES,
            queues: 2,
            ..Options::default()
        };
        let mut guest = Frontend::start(&daemon.socket, options);
        let bytes = [vec![0; 10], frame(1, 60)].concat();
        let [sent, received] = [guest.memory.alloc_with(&bytes), guest.memory.alloc(70)];
        guest.rings[1].request(&[Buffer::readable(sent, 70)]);
        host.send(&host.receive());
        assert_eq!(
            guest.rings[0].request(&[Buffer::writable(received, 70)]),
            70
        );
        assert_eq!(guest.memory.read_vec(received, 70), bytes);
    });
}

#[test]
fn bad_frames_from_the_guest_are_dropped_and_the_next_one_passes() {
    isolated(|| {
        let (daemon, mut nic, host) = start("", &[VIRTIO_NET_F_CSUM]);
        let mut wild_checksum = offloaded(false, 9, b"x", VIRTIO_NET_HDR_GSO_NONE, 0);
        wild_checksum[6..8].fill(0xff);
        let unknown_offload = offloaded(false, 9, b"x", 77, 100);
        for bad in [
            vec![],
            vec![0; 5],
            vec![0; HEADER + 13],
            vec![0; 1 << 20],
            wild_checksum,
            unknown_offload,
        ] {
            nic.send_raw(&bad, &[]);
        }
        nic.send(&frame(1, 60));
        assert_eq!(host.receive(), frame(1, 60));
        assert_eq!(daemon.stats()["tx"]["dropped"], 6);
    });
}

#[test]
fn a_malformed_receive_ring_fails_alone() {
    isolated(|| {
        let (daemon, mut nic, host) = start("", &[MERGE]);
        nic.post(1, 100);
        let outside = Buffer::writable(nic.frontend.memory.end(), 2048);
        nic.frontend.rings[0].add(&[outside]);
        nic.frontend.rings[0].kick();
        (0..3).for_each(|seed| host.send(&frame(seed, 1514)));
        assert!(nic.frontend.rings[0].wait_error(DEADLINE));

        nic.send(&frame(4, 60));
        assert_eq!(host.receive(), frame(4, 60));
        daemon.process.wait_until_idle();
        assert_eq!(nic.frontend.rings[0].pop(), None);
    });
}

#[test]
fn after_kill_9_the_same_buffers_carry_frames_again() {
    isolated(|| {
        let (mut daemon, mut nic, host) = start("", &[MERGE]);
        nic.post(20, 2048);
        for seed in 0..20 {
            if seed % 5 == 4 {
                daemon.crash_and_restart();
                nic.frontend.reconnect(&daemon.socket, Base::Available);
            }
            nic.send(&frame(seed, 100));
            host.send(&host.receive());
            assert_eq!(nic.receive().frame, frame(seed, 100));
        }
    });
}

#[test]
fn received_frames_are_in_the_dirty_log() {
    isolated(|| {
        let (_daemon, mut nic, host) = start("--mtu 9000", &[]);
        let buffer = nic.frontend.memory.alloc(3 * 4096);
        nic.frontend.start_dirty_log();
        host.send(&frame(1, 9014));
        nic.frontend.rings[0].request(&[Buffer::writable(buffer, 3 * 4096)]);
        assert!((0..3).all(|page| nic.frontend.is_dirty(buffer + 4096 * page)));
    });
}

#[test]
fn frames_longer_than_all_that_a_driver_keeps_posted_do_not_block_those_behind_them() {
    isolated(|| {
        let (daemon, mut nic, host) = start("--mtu 9000", &[MERGE]);
        nic.post(4, 1526);
        // Were each to wait its turn, they would outlast the test's deadline.
        for round in 0..3 {
            (0..40).for_each(|seed| host.send(&frame(seed, 9014)));
            host.send(&frame(round, 100));
            assert_eq!(nic.receive().frame, frame(round, 100));
            nic.post(1, 1526);
        }
        wait_until("the drops to be counted", || {
            daemon.stats()["rx"]["dropped"] == 120
        });

        // One that blocks nothing goes on waiting.
        host.send(&frame(1, 9014));
        daemon.process.wait_until_idle();
        nic.post(2, 1526);
        assert_eq!(nic.receive().frame, frame(1, 9014));
    });
}
