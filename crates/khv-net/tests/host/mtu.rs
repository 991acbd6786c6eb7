//! The network's own MTU reaches the guest, and a guest changes nobody else's.

use std::os::fd::AsRawFd;

use khv_rig::{Frontend, Options, sh, wait_until};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::common::*;

fn mtu(frontend: &mut Frontend) -> u16 {
    u16::from_le_bytes(frontend.config(10, 2).try_into().unwrap())
}

/// The MTU that a new driver is told.
fn told(daemon: &Daemon) -> u16 {
    mtu(&mut Nic::start(daemon, &[VIRTIO_NET_F_MTU]).frontend)
}

#[test]
fn the_guest_is_told_the_mtu_of_its_tap_or_of_a_narrower_bridge() {
    isolated(|| {
        sh(
            "ip link add narrow up type bridge; ip link set narrow mtu 1400
            for tap in own joining member; do ip tuntap add $tap mode tap user 0; done
            ip link set own mtu 9000; ip link set member master narrow",
        );
        let inherited = open_tap();
        fcntl(&inherited, FcntlArg::F_SETFD(FdFlag::empty())).unwrap();
        sh("ip link set tap0 mtu 4000 up");
        for (arguments, expected) in [
            ("--tap new", 1500),
            ("--tap own", 9000),
            ("--bridge narrow", 1400),
            ("--tap joining --bridge narrow", 1400),
            ("--tap member", 1400),
            (&format!("--tap-fd {}", inherited.as_raw_fd()), 4000),
        ] {
            assert_eq!(told(&Daemon::start(arguments)), expected, "{arguments}");
        }
    });
}

#[test]
fn a_change_of_the_taps_mtu_reaches_the_next_driver_and_not_the_present_one() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0");
        let host = Sniffer::on("tap0");
        let bits = [VIRTIO_NET_F_MTU, VIRTIO_NET_F_MRG_RXBUF];
        let mut nic = Nic::start(&daemon, &bits);
        nic.post(8, 2048);
        sh("ip link set tap0 mtu 9000");
        host.send(&frame(1, 9014));
        host.send(&frame(2, 1514));
        assert_eq!(nic.receive().frame, frame(2, 1514));
        assert_eq!(mtu(&mut nic.frontend), 1500);
        drop(nic);

        let mut nic = Nic::start(&daemon, &bits);
        nic.post(8, 2048);
        host.send(&frame(1, 9014));
        assert_eq!(nic.receive().frame, frame(1, 9014));
        assert_eq!(mtu(&mut nic.frontend), 9000);
    });
}

#[test]
fn passt_promises_no_mtu_unless_one_is_given() {
    isolated(|| {
        add_uplink();
        let offered =
            Frontend::connect(&Daemon::start("--user").socket, Options::default()).offered;
        assert_eq!(offered & features(&[VIRTIO_NET_F_MTU]), 0);
        assert_eq!(told(&Daemon::start("--user --mtu 1280")), 1280);
    });
}

#[test]
fn joining_a_bridge_never_lowers_its_mtu() {
    isolated(|| {
        sh("ip link add br0 up type bridge
            ip link add wire mtu 9000 master br0 type veth peer far
            ip tuntap add found mode tap; ip tuntap add other mode tap");
        for (arguments, expected) in [
            ("--bridge br0", 9000),
            ("--tap found --bridge br0", 9000),
            ("--tap found --mtu 1500", 1500),
            ("--tap other --bridge br0 --mtu 1500", 1500),
            ("--bridge br0 --mtu 1400", 1400),
        ] {
            let daemon = Daemon::start(arguments);
            assert_eq!(attribute("br0", "mtu"), "9000", "{arguments}");
            assert_eq!(told(&daemon), expected, "{arguments}");
        }
    });
}

#[test]
fn a_full_packet_under_two_vlan_tags_crosses_a_bridge_to_the_guest() {
    isolated(|| {
        sh("ip link add br0 up type bridge mcast_snooping 0
            ip link add wire mtu 1508 up master br0 type veth peer far mtu 1508
            ip link set far up");
        let far = Sniffer::on("far");
        let mut tagged = frame(1, 1514);
        tagged.splice(12..12, [0x88, 0xa8, 0, 100, 0x81, 0, 0, 7]);
        for mtu in ["--mtu 1500", ""] {
            let daemon = Daemon::start(&format!("--tap tap0 --bridge br0 {mtu}"));
            let mut nic = Nic::start(&daemon, &[VIRTIO_NET_F_MTU, VIRTIO_NET_F_MRG_RXBUF]);
            nic.post(2, 1526);
            wait_until("the bridge to forward", || {
                ["tap0", "wire"].map(|port| attribute(port, "brport/state")) == ["3"; 2]
            });
            far.send(&tagged);
            assert_eq!(nic.receive().frame, tagged);
        }
    });
}
