//! Creating, finding and refusing taps.

use std::os::fd::AsRawFd;
use std::process::Command;

use khv_rig::{Process, sh};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::common::*;

fn assert_frames_cross(daemon: &Daemon, interface: &str) {
    let (mut nic, host) = (Nic::start(daemon, &[]), Sniffer::on(interface));
    nic.post(1, 2048);
    nic.send(&frame(1, 60));
    host.send(&host.receive());
    assert_eq!(nic.receive().frame, frame(1, 60));
}

fn mac(daemon: &Daemon) -> Vec<u8> {
    Nic::start(daemon, &[VIRTIO_NET_F_MAC])
        .frontend
        .config(0, 6)
}

#[test]
fn a_missing_tap_is_created_as_asked_and_keeps_its_addresses_over_a_restart() {
    isolated(|| {
        sh("ip link add br0 up type bridge");
        let mut daemon =
            Daemon::start("--tap tap0 --bridge br0 --mtu 9000 --mac 52-54-00-AB-CD-EF");
        let config = Nic::start(&daemon, &[VIRTIO_NET_F_MTU])
            .frontend
            .config(0, 12);
        assert_eq!(
            config,
            [0x52, 0x54, 0, 0xab, 0xcd, 0xef, 1, 0, 1, 0, 0x28, 0x23]
        );
        sh("ip address add 192.0.2.1/24 dev tap0");
        daemon.crash_and_restart();
        assert_eq!(attribute("tap0", "mtu"), "9000");
        assert_eq!(
            attribute("tap0", "master/ifindex"),
            attribute("br0", "ifindex")
        );
        assert!(sh("ip address show tap0").contains("192.0.2.1"));
    });
}

#[test]
fn the_default_address_is_the_same_on_every_start_and_differs_between_devices() {
    isolated(|| {
        sh("ip link add br0 up type bridge");
        let mut first = Daemon::start("--bridge br0");
        let before = mac(&first);
        assert_eq!(before[0] & 3, 2, "local and unicast");
        assert_ne!(mac(&Daemon::start("--bridge br0")), before);
        first.crash_and_restart();
        assert_eq!(mac(&first), before);
    });
}

#[test]
fn a_bridge_alone_joins_guests_by_temporary_taps_with_its_mtu() {
    isolated(|| {
        sh("ip link add br0 mtu 4000 up type bridge mcast_snooping 0");
        let daemons = ["--bridge br0"; 2].map(Daemon::start);
        let [mut one, mut two] = daemons.each_ref().map(|daemon| Nic::start(daemon, &[]));
        two.post(1, 4096);
        one.send(&frame(1, 4014));
        assert_eq!(two.receive().frame, frame(1, 4014));
        assert_eq!(sh("ls /sys/class/net/br0/brif"), "khv0\nkhv1\n");
        drop(daemons);
        assert_eq!(sh("ls /sys/class/net/br0/brif"), "");
    });
}

#[test]
fn a_tap_that_is_ready_needs_no_privilege_and_a_missing_one_says_what_to_do() {
    isolated(|| {
        sh("ip tuntap add tap0 mode tap user 0; ip link set tap0 up");
        fn powerless(command: &mut Command) -> &mut Command {
            let mut wrapped = Command::new("setpriv");
            wrapped
                .arg("--bounding-set=-all")
                .arg(command.get_program())
                .args(command.get_args());
            *command = wrapped;
            command
        }
        let daemon = Daemon::start_with("--tap tap0", powerless);
        assert_frames_cross(&daemon, "tap0");

        let mut refused = Process::spawn(powerless(&mut khv_net(
            &daemon.folder.path().join("2"),
            "--tap tap1",
        )));
        assert!(!refused.wait().success());
        assert!(refused.output().contains("ip tuntap add"));
    });
}

/// Linux lets anyone open a tap whose owner is -1.
#[test]
fn a_tap_that_is_created_is_reserved_for_its_user_and_one_that_is_found_keeps_its_owner() {
    isolated(|| {
        sh("ip link add br0 up type bridge; ip tuntap add found mode tap");
        let _daemons = ["--tap named", "--bridge br0", "--tap found"].map(Daemon::start);
        assert_eq!(
            ["named", "khv0", "found"].map(|tap| attribute(tap, "owner")),
            ["0", "0", "-1"]
        );
    });
}

#[test]
fn a_tap_with_no_owner_is_reserved_when_it_is_put_into_a_bridge() {
    isolated(|| {
        sh("ip link add br0 up type bridge
            ip tuntap add nobodys mode tap; ip tuntap add groups mode tap group 0");
        for (tap, owner) in [("nobodys", "0"), ("groups", "-1")] {
            drop(Daemon::start(&format!("--tap {tap} --bridge br0")));
            assert_eq!(attribute(tap, "owner"), owner);
        }
    });
}

#[test]
fn a_tap_can_be_passed_as_a_descriptor() {
    isolated(|| {
        let tap = open_tap();
        sh("ip link set tap0 up");
        fcntl(&tap, FcntlArg::F_SETFD(FdFlag::empty())).unwrap();
        let daemon = Daemon::start(&format!("--tap-fd {}", tap.as_raw_fd()));
        assert_frames_cross(&daemon, "tap0");
    });
}

#[test]
fn a_refusal_names_its_cause_and_changes_nothing() {
    isolated(|| {
        let busy = Daemon::start("--tap busy");
        let _asleep = Daemon::start("--tap asleep");
        sh("ip link set asleep down; ip tuntap add single mode tap; ip tuntap add tunnel mode tun");
        sh("ip link add huge type bridge; ip link set huge mtu 65535");
        let before = sh("ip -details link | grep -o '^[0-9]*: [a-z0-9]*\\|mtu [0-9]*\\|,UP'");
        let socket = busy.folder.path().join("other.sock");
        for (arguments, complaint) in [
            ("", "--tap"),
            ("--tap new --bridge none", "there is no bridge none"),
            ("--tap single --mtu 2000 --bridge lo", "lo is not a bridge"),
            ("--tap lo", "lo exists, and is not a tap"),
            ("--tap busy", "busy is in use"),
            ("--tap asleep", "asleep is in use"),
            ("--tap single --queues 2", "multi_queue"),
            ("--tap tunnel", "mode tap"),
            ("--tap sixteen-bytes-xx", "1 to 15 bytes"),
            ("--tap a/b", "cannot be an interface's name"),
            ("--tap new --mtu 20", "an MTU of 20"),
            ("--tap new --queues 0", "--queues"),
            ("--tap new --mac 01:00:00:00:00:01", "multicast"),
            ("--tap new --rx-rate fast", "fast"),
            ("--tap new --user", "cannot be used with"),
            ("--tap new --host-loopback", "cannot be used with"),
            ("--tap new --bridge huge", "more than a tap can have"),
            ("--tap-fd 99", "descriptor 99"),
            ("--tap-fd 1", "for queue pair 0 as a tap"),
            ("--user --passt-arg --no-such-flag", "no-such-flag"),
            ("--user", "passt has failed"),
        ] {
            let mut refused = Process::spawn(&mut khv_net(&socket, arguments));
            assert!(!refused.wait().success(), "{arguments}");
            assert!(refused.output().contains(complaint), "{arguments}");
            assert!(!socket.exists(), "{arguments}");
        }
        assert!(
            !Process::spawn(&mut khv_net(&busy.socket, "--tap new"))
                .wait()
                .success()
        );
        assert_eq!(
            sh("ip -details link | grep -o '^[0-9]*: [a-z0-9]*\\|mtu [0-9]*\\|,UP'"),
            before
        );
    });
}

#[test]
fn the_sandbox_takes_away_the_privilege_that_made_the_tap() {
    isolated(|| {
        for (sandbox, confined) in [("on", true), ("off", false)] {
            let daemon = Daemon::start(&format!("--tap tap0 --sandbox {sandbox}"));
            assert_frames_cross(&daemon, "tap0");
            let status = sh(&format!("cat /proc/{}/status", daemon.process.id()));
            assert_eq!(status.contains("CapPrm:\t0000000000000000"), confined);
        }
    });
}
