//! Frontends get as many queue pairs as they ask for, or are told why not.

use std::os::fd::AsRawFd;
use std::process::Command;

use khv_rig::{Base, Buffer, Options, Process, Protocol, sh};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::common::*;

fn send_on(nic: &mut Nic, ring: usize, frame: &[u8]) {
    let bytes = [&[0; HEADER], frame].concat();
    let buffer = Buffer::readable(nic.frontend.memory.alloc_with(&bytes), bytes.len() as u32);
    nic.frontend.rings[ring].request(&[buffer]);
}

#[test]
fn any_tap_serves_as_many_pairs_as_the_frontend_starts() {
    isolated(|| {
        sh("ip tuntap add single mode tap user 0; ip tuntap add many mode tap multi_queue user 0");
        let inherited = open_tap();
        fcntl(&inherited, FcntlArg::F_SETFD(FdFlag::empty())).unwrap();
        sh("ip link set tap0 up");
        for (arguments, tap, receiving) in [
            ("--tap new", "new", 4),
            ("--tap many", "many", 4),
            ("--tap single", "single", 1),
            (&format!("--tap-fd {}", inherited.as_raw_fd()), "tap0", 1),
        ] {
            let daemon = Daemon::start(arguments);
            let host = Sniffer::on(tap);
            let mut nic = Nic::with_queues(&daemon, &[VIRTIO_NET_F_MQ], 8);
            assert_eq!(daemon.stats()["active_pairs"], receiving, "{arguments}");
            for pair in 0..4 {
                nic.post_to(2 * pair, 2048, &[]);
                send_on(&mut nic, 2 * pair + 1, &frame(pair, 60));
                assert_eq!(host.receive(), frame(pair, 60), "{arguments}");
            }
            host.send(&frame(9, 60));
            let rings = &mut nic.frontend.rings;
            let used = khv_rig::wait_for("the frame", || {
                (0..receiving).find_map(|pair| rings[2 * pair].pop())
            });
            assert_eq!(used.len as usize, HEADER + 60);
        }
    });
}

#[test]
fn pairs_that_are_not_used_have_no_thread_and_get_no_frames() {
    isolated(|| {
        let threads = ["--tap many", "--tap one --queues 1"].map(|arguments| {
            let daemon = Daemon::start(arguments);
            let _nic = Nic::start(&daemon, &[]);
            assert_eq!(daemon.stats()["active_pairs"], 1);
            sh(&format!("ls /proc/{}/task | wc -l", daemon.process.id()))
        });
        assert_eq!(threads[0], threads[1]);
    });
}

#[test]
fn a_driver_that_goes_by_the_configuration_space_has_one_pair_and_then_the_control_queue() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0");
        let options = Options {
            device_features: features(&[VIRTIO_NET_F_MQ, VIRTIO_NET_F_CTRL_VQ]),
            queues: 3,
            ..Options::default()
        };
        let mut nic = Nic::connect(&daemon, options);
        assert_eq!(nic.frontend.config(8, 2), [1, 0]);
        nic.frontend.start_rings(Base::Used);
        assert!(nic.command(VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, &[1, 0]));
        assert!(!nic.command(VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, &[2, 0]));
    });
}

/// cloud-hypervisor accepts the control queue, serves it itself, and reads no configuration.
#[test]
fn a_frontend_with_a_control_queue_of_its_own_gets_the_pairs_that_it_starts() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0");
        Nic::start(&daemon, &[]).frontend.config(8, 2);
        let options = Options {
            device_features: features(&[VIRTIO_NET_F_MQ, VIRTIO_NET_F_CTRL_VQ]),
            protocol: Options::default().protocol - Protocol::CONFIG,
            queues: 4,
            ..Options::default()
        };
        let mut nic = Nic::with_options(&daemon, options);
        let host = Sniffer::on("tap0");
        send_on(&mut nic, 3, &frame(1, 60));
        assert_eq!(host.receive(), frame(1, 60));
        assert_eq!(daemon.stats()["active_pairs"], 2);
    });
}

#[test]
fn a_disabled_transmit_ring_gives_its_frames_back_unsent() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0 --tx-packet-rate 1");
        let host = Sniffer::on("tap0");
        let mut nic = Nic::with_queues(&daemon, &[VIRTIO_NET_F_MQ], 4);
        (2..4).for_each(|ring| nic.frontend.enable_ring(ring, false));
        // More than the limit would let through before the test's deadline.
        (0..200).for_each(|seed| send_on(&mut nic, 3, &frame(seed, 60)));
        nic.frontend.enable_ring(3, true);
        send_on(&mut nic, 3, &frame(0, 100));
        assert_eq!(host.receive(), frame(0, 100));
        assert_eq!(daemon.stats()["tx"]["dropped"], 200);
    });
}

/// A QEMU that sets its card up, and runs no guest. It exits with 0 if that has worked.
fn paused_qemu(daemon: &Daemon, machine: &str, pairs: u32, card: &str) -> Process {
    let line = format!(
        "qemu-system-x86_64 -S -nodefaults -display none -monitor stdio -smp 4 \
         -M {machine},memory-backend=mem -object memory-backend-memfd,id=mem,size=64M,share=on \
         -chardev socket,id=socket,path=net.sock \
         -netdev vhost-user,id=net,chardev=socket,queues={pairs} -device {card},netdev=net"
    );
    let input = daemon.folder.path().join("monitor");
    std::fs::write(&input, "quit\n").unwrap();
    let mut words = line.split_whitespace();
    Process::spawn(
        Command::new(words.next().unwrap())
            .args(words)
            .current_dir(daemon.folder.path())
            .stdin(std::fs::File::open(input).unwrap()),
    )
}

#[test]
fn qemu_takes_the_default_daemon_with_any_number_of_pairs_on_pci_and_mmio() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0");
        for (machine, pairs, card) in [
            ("q35", 1, "virtio-net-pci,romfile="),
            ("q35", 15, "virtio-net-pci,romfile=,mq=on"),
            ("microvm", 1, "virtio-net-device"),
            ("microvm", 4, "virtio-net-device,mq=on"),
        ] {
            let mut qemu = paused_qemu(&daemon, machine, pairs, card);
            assert!(qemu.wait().success(), "{card}");
        }
        assert_eq!(daemon.process.output(), "");
    });
}

#[test]
fn a_frontend_that_wants_too_many_pairs_is_named_with_the_remedy() {
    isolated(|| {
        for (arguments, pairs, words) in [
            ("--queues 1", 2, "the device has 1; leave out --queues"),
            ("", 16, "the device has 15; --queues goes no higher"),
        ] {
            let mut daemon = Daemon::start(&format!("--tap tap0 {arguments}"));
            let _qemu = paused_qemu(&daemon, "q35", pairs, "virtio-net-pci,romfile=,mq=on");
            let complaint = format!("wants at least {pairs} queue pairs, and {words}");
            daemon.process.wait_for_output(&complaint);
        }
    });
}
