//! What passes from one frontend to the next, and from one daemon to the next.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use khv_rig::{Base, Buffer, Options, Protocol, sh, wait_until};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::*;

/// Frames go out of `interface` under one frontend, and between it and the next.
fn assert_no_old_frames(daemon: &Daemon, interface: &str) {
    let host = Sniffer::on(interface);
    let first = Nic::start(daemon, &[]);
    (0..50).for_each(|seed| host.send(&frame(seed, 60)));
    drop(first);
    (50..100).for_each(|seed| host.send(&frame(seed, 1514)));

    let mut next = Nic::start(daemon, &[]);
    next.post(1, 2048);
    host.send(&frame(100, 100));
    assert_eq!(next.receive().frame, frame(100, 100));
    assert_eq!(daemon.stats()["rx"]["dropped"], 100);
}

#[test]
fn a_tap_gives_the_next_frontend_no_old_frames() {
    isolated(|| assert_no_old_frames(&Daemon::start("--tap tap0"), "tap0"));
}

/// Only the machine's root may make the node by which a macvtap is opened.
#[test]
fn a_macvtap_gives_its_address_to_the_guest_and_no_old_frames_to_the_next() {
    isolated(|| {
        sh("ip link add lower up type veth peer far; ip link set far up
            ip link add link lower mac0 address 02:00:00:00:00:01 mtu 1500 up type macvtap
            mount -t tmpfs tmpfs /mnt
            mknod /mnt/mac0 c $(cat /sys/class/net/mac0/macvtap/*/dev | tr : ' ')");
        let queue = File::options().read(true).write(true).open("/mnt/mac0");
        let queue = queue.unwrap();
        fcntl(&queue, FcntlArg::F_SETFD(FdFlag::empty())).unwrap();
        let daemon = Daemon::start(&format!("--tap-fd {}", queue.as_raw_fd()));
        assert_eq!(daemon.stats()["mac"], "02:00:00:00:00:01");
        assert_no_old_frames(&daemon, "far");
    });
}

#[test]
fn tap_opens_a_macvtap_by_its_name_for_one_daemon_at_a_time() {
    isolated(|| {
        sh("ip link add lower up type veth peer far; ip link set far up
            ip link add link lower mac0 address 02:00:00:00:00:02 type macvtap
            mount -t tmpfs tmpfs /dev; mknod /dev/null c 1 3");
        let refusal = |arguments| {
            let folder = tempfile::tempdir().unwrap();
            let output = khv_net(&folder.path().join("net.sock"), arguments).output();
            String::from_utf8(output.unwrap().stderr).unwrap()
        };
        let missing = refusal("--tap mac0");
        sh(missing.split('`').nth(1).expect(&missing));
        let other = refusal("--tap mac0 --mac 02:00:00:00:00:03");
        assert!(
            other.contains("takes frames for 02:00:00:00:00:02"),
            "{other}"
        );

        let mut daemon = Daemon::start("--tap mac0 --mtu 1400");
        daemon.crash_and_restart();
        assert!(refusal("--tap mac0").contains("the macvtap mac0 is in use"));
        assert_eq!(daemon.stats()["mac"], "02:00:00:00:00:02");
        assert_eq!(attribute("mac0", "mtu"), "1400");
        let (mut nic, lan) = (Nic::start(&daemon, &[]), Sniffer::on("far"));
        nic.post(2, 2048);
        nic.send(&frame(0, 60));
        assert_eq!(lan.receive(), frame(0, 60));
        // Its own address, and a group such as IPv6 finds neighbours by.
        for destination in [[2, 0, 0, 0, 0, 2], [0x33, 0x33, 0xff, 0, 0, 2]] {
            let answer = [&destination[..], &[2, 0, 0, 0, 0, 1], &frame(1, 60)[12..]].concat();
            lan.send(&answer);
            assert_eq!(nic.receive().frame, answer);
        }
    });
}

#[test]
fn frames_that_met_a_link_that_was_down_do_not_arrive_when_it_comes_up() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0");
        let (mut nic, host) = (Nic::start(&daemon, &[]), Sniffer::on("tap0"));
        daemon.set("link", "down").unwrap();
        host.send(&frame(1, 60));
        daemon.set("link", "up").unwrap();
        nic.post(1, 2048);
        host.send(&frame(2, 60));
        assert_eq!(nic.receive().frame, frame(2, 60));
    });
}

#[test]
fn a_link_that_is_down_and_the_limits_outlive_kill_9_and_no_frame_slips_through() {
    isolated(|| {
        let mut daemon = Daemon::start("--tap tap0 --rx-packet-rate 5k");
        let options = Options {
            queues: 2,
            protocol: Options::default().protocol | Protocol::INFLIGHT_SHMFD,
            ..Options::default()
        };
        let (mut nic, host) = (Nic::with_options(&daemon, options), Sniffer::on("tap0"));
        nic.post(1, 2048);
        for (name, value) in [
            ("link", "down"),
            ("tx-rate", "1M"),
            ("rx-packet-rate", "off"),
        ] {
            daemon.set(name, value).unwrap();
        }

        // A frame waits each way when the rings resume.
        daemon.crash_and_restart();
        let bytes = [vec![0; HEADER], frame(1, 60)].concat();
        let buffer = Buffer::readable(nic.frontend.memory.alloc_with(&bytes), bytes.len() as u32);
        nic.frontend.rings[1].add(&[buffer]);
        nic.frontend.rings[1].publish();
        let rings = std::mem::take(&mut nic.frontend.rings);
        nic.frontend.reconnect(&daemon.socket, Base::Used);
        host.send(&frame(2, 60));
        nic.frontend.rings = rings;
        nic.frontend.start_rings(Base::Used);
        nic.frontend.rings[1].wait();
        wait_until("both frames to be dropped", || {
            let stats = daemon.stats();
            stats["rx"]["dropped"] == 1 && stats["tx"]["dropped"] == 1
        });
        let stats = daemon.stats();
        assert_eq!(stats["link"], "down");
        assert_eq!(stats["tx"]["rate"], 1 << 20);
        assert_eq!(stats["rx"]["packet_rate"], 0);

        daemon.set("link", "up").unwrap();
        nic.send(&frame(3, 60));
        host.send(&host.receive());
        assert_eq!(nic.receive().frame, frame(3, 60));
    });
}

/// cloud-hypervisor redials at once, and gives up if that call is taken and then reset.
#[test]
fn a_killed_daemon_stops_listening_before_its_frontend_sees_it_go() {
    isolated(|| {
        for _ in 0..5 {
            let mut daemon = Daemon::start("--tap tap0");
            let mut frontend = UnixStream::connect(&daemon.socket).unwrap();
            let get_features = [1, 1, 0].map(u32::to_ne_bytes);
            frontend.write_all(get_features.as_flattened()).unwrap();
            frontend.read_exact(&mut [0; 20]).unwrap();
            kill(Pid::from_raw(daemon.process.id() as i32), Signal::SIGKILL).unwrap();
            assert_eq!(frontend.read(&mut [0]).unwrap(), 0);
            assert!(UnixStream::connect(&daemon.socket).is_err());
            daemon.process.wait();
        }
    });
}
