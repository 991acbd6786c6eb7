//! Real frontends, a real Linux driver, and the real passt.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use khv_rig::{DEADLINE, Guest, Qemu, sh, wait_for, wait_until};

use crate::common::*;

/// The guest cannot be downloaded from inside the namespace.
fn with_qemu(test: impl FnOnce()) {
    Qemu::fetch();
    isolated(test);
}

fn machine(daemon: &Daemon, pairs: u32) -> Qemu {
    machine_with(daemon, pairs, "")
}

/// `properties` are further ones of the network card, each after a comma.
fn machine_with(daemon: &Daemon, pairs: u32, properties: &str) -> Qemu {
    Qemu::new()
        .cpus(pairs)
        .vhost_user("socket", &daemon.socket)
        .args([
            "-netdev",
            &format!("vhost-user,id=net,chardev=socket,queues={pairs}"),
        ])
        .device(&format!(
            "virtio-net-pci,netdev=net,romfile=,mq=on,vectors={}{properties}",
            2 * pairs + 2
        ))
        .program("socat")
}

fn start_echo_server(guest: &mut Guest) {
    guest.run(
        "socat -b 65536 -t 60 TCP6-LISTEN:7,fork,reuseaddr,ipv6only=0 EXEC:cat,nofork &
               until netstat -ltn | grep -q ':7 '; do sleep 0.1; done",
    );
}

/// Sends a mebibyte at a time through an echo server while `more` says so, and checks the echo.
fn echo(address: &str, more: impl Fn(usize) -> bool + Send) {
    let mut stream = wait_for("a connection", || TcpStream::connect(address).ok());
    stream.set_read_timeout(Some(3 * DEADLINE)).unwrap();
    let (block, mut back) = (pattern(0, 1 << 20), vec![0; 1 << 20]);
    for _ in (0..).take_while(|&done| more(done)) {
        let mut writer = stream.try_clone().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| writer.write_all(&block).unwrap());
            stream
                .read_exact(&mut back)
                .inspect_err(|_| _ = stream.shutdown(Shutdown::Both))
                .unwrap();
        });
        assert!(back == block, "the echo differs");
    }
}

/// Does `disturb` in the middle of a TCP transfer, which must go on afterwards with nothing lost.
fn under_load<T>(disturb: impl FnOnce() -> T) -> T {
    let (done, blocks) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        scope.spawn(|| {
            echo("192.0.2.2:7", |sent| {
                blocks.store(sent, Relaxed);
                !done.load(Relaxed)
            });
        });
        let progress = || {
            let before = blocks.load(Relaxed);
            wait_until("the transfer to go on", || {
                blocks.load(Relaxed) >= before + 2
            });
        };
        progress();
        let result = disturb();
        progress();
        done.store(true, Relaxed);
        result
    })
}

const ADDRESS_GUEST: &str = "ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up";

#[test]
fn linux_in_qemu_uses_offloads_and_two_pairs_and_survives_kill_9_and_a_reset() {
    with_qemu(|| {
        let mut daemon = Daemon::start("--tap tap0 --queues 2");
        sh("ip address add 192.0.2.1/24 dev tap0
            echo 0 > /proc/sys/net/ipv6/conf/tap0/disable_ipv6
            ip address add 2001:db8::1/64 dev tap0 nodad");
        let mut guest = machine(&daemon, 2).program("ethtool").boot();
        guest.run(ADDRESS_GUEST);
        guest.run("ip address add 2001:db8::2/64 dev eth0");
        start_echo_server(&mut guest);
        assert_eq!(daemon.stats()["active_pairs"], 2);
        for address in ["192.0.2.2:7", "[2001:db8::2]:7"] {
            let before = daemon.stats();
            echo(address, |sent| sent < 8);
            let after = daemon.stats();
            for way in ["rx", "tx"] {
                let [bytes, frames] = ["bytes", "frames"]
                    .map(|it| after[way][it].as_u64().unwrap() - before[way][it].as_u64().unwrap());
                assert!(
                    bytes / frames > 1514,
                    "{way} to {address} was not offloaded: {after}"
                );
            }
        }

        guest.run("ethtool -L eth0 combined 1");
        assert_eq!(daemon.stats()["active_pairs"], 1);
        guest.run("ethtool -L eth0 combined 2");
        for _ in 0..3 {
            under_load(|| daemon.crash_and_restart());
        }
        assert_eq!(daemon.stats()["active_pairs"], 2);

        guest.reset();
        guest.run(ADDRESS_GUEST);
        // A link that has only just come up may still drop a frame.
        guest.run("until ping -c 1 -w 1 192.0.2.1; do :; done");
        guest.run("ping -c 1 -w 60 -s 20000 192.0.2.1");
        assert!(
            !guest.process.output().contains("virtio_net"),
            "the driver complained"
        );
    });
}

#[test]
fn two_linux_guests_and_the_host_talk_through_a_switch_and_survive_its_kill_9() {
    with_qemu(|| {
        let mut switch = Switch::start("--tap up0");
        sh("ip address add 192.0.2.1/24 dev up0");
        let ports = [switch.numbered_port(2), switch.port("")];
        let declines = ",mac=02:00:00:00:00:03,guest_csum=off,guest_tso4=off,guest_tso6=off";
        let machines = [
            machine_with(&ports[0], 2, ",mac=02:00:00:00:00:02"),
            machine_with(&ports[1], 1, declines),
        ];
        let [mut server, mut client] = machines.each_ref().map(Qemu::boot);
        for (guest, number) in [(&mut server, 2), (&mut client, 3)] {
            guest.run(&format!(
                "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set eth0 up
                 ip address add 192.0.2.{number}/24 dev eth0
                 ip address add 2001:db8::{number}/64 dev eth0"
            ));
        }
        start_echo_server(&mut server);
        let echo_between_guests = |client: &mut Guest| {
            for address in ["192.0.2.2", "[2001:db8::2]"] {
                client.run(&format!(
                    "seq 100000 >/tmp/lines
                     socat -b 65536 -t 60 - TCP:{address}:7,retry=60 </tmp/lines | cmp - /tmp/lines"
                ));
            }
        };
        echo_between_guests(&mut client);
        // The server's large frames were cut for the client, whose kernel took every checksum.
        let [to_server, to_client] = ports.each_ref().map(|port| port.stats());
        let mean = |way: &khv_daemon::Value| {
            way["bytes"].as_u64().unwrap() / way["frames"].as_u64().unwrap()
        };
        assert!(to_client["rx"]["frames"].as_u64() > to_server["tx"]["frames"].as_u64());
        assert!(mean(&to_server["rx"]) > 1514, "{to_server}");
        let errors = "awk '/^Tcp: [0-9]/ { print $NF }' /proc/net/snmp";
        assert_eq!(client.run(errors).trim(), "0");

        under_load(|| {
            switch.process.kill();
            switch.start_again();
        });
        echo_between_guests(&mut client);
    });
}

#[test]
fn a_tcp_connection_survives_a_live_migration() {
    with_qemu(|| {
        sh("ip link add br0 up type bridge; ip address add 192.0.2.1/24 dev br0");
        let [from, to] = ["--bridge br0 --rx-rate 4M"; 2].map(Daemon::start);
        let mut guest = machine(&from, 1).boot();
        guest.run(ADDRESS_GUEST);
        start_echo_server(&mut guest);
        let _guest = under_load(|| guest.migrate(&machine(&to, 1)));
        assert!(to.stats()["rx"]["bytes"].as_u64() > Some(1 << 20));
    });
}

#[test]
fn passt_gives_a_guest_an_address_connections_out_and_forwarded_ports() {
    with_qemu(|| {
        add_uplink();
        let mut daemon = Daemon::start(
            "--user --host-loopback --mtu 9000 --passt-arg --tcp-ports=7007:7 --passt-arg --dns=none",
        );
        let mut guest = machine(&daemon, 1).boot();
        let lease = guest.run("ip link set eth0 up; udhcpc -i eth0 -n -q -t 20 -s /bin/true");
        assert!(lease.contains("lease of 192.0.2.2 obtained"), "{lease}");
        guest.run("ip address add 192.0.2.2/24 dev eth0; ip link set eth0 mtu 9000");

        // passt shows the host's loopback at the gateway's address.
        let server = TcpListener::bind("127.0.0.1:4000").unwrap();
        guest.start("seq 200000 | socat -u - TCP:192.0.2.1:4000");
        let expected: String = (1..=200_000).map(|n| format!("{n}\n")).collect();
        server.set_nonblocking(true).unwrap();
        let (stream, _) = wait_for("the guest to connect", || server.accept().ok());
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        assert!(io::read_to_string(stream).unwrap() == expected);
        assert_eq!(guest.finish().0, 0);

        start_echo_server(&mut guest);
        echo("127.0.0.1:7007", |sent| sent < 2);

        daemon.crash_and_restart();
        guest.run("until arping -q -c 1 -w 1 -I eth0 192.0.2.1; do :; done");
        echo("127.0.0.1:7007", |sent| sent < 1);
        daemon.process.kill();
        wait_until("passt to end with its daemon", || {
            sh("ss -Hltn sport 7007").is_empty()
        });
    });
}

#[test]
fn linux_on_passt_uses_a_resolver_on_the_hosts_loopback_and_serves_a_forwarded_port() {
    with_qemu(|| {
        add_uplink();
        set_resolv_conf("nameserver 127.0.0.53");
        let resolver = UdpSocket::bind("127.0.0.53:53").unwrap();
        resolver.set_read_timeout(Some(DEADLINE)).unwrap();
        let daemon = Daemon::start("--user --passt-arg --tcp-ports=127.0.0.1/7007:7");
        let mut guest = machine(&daemon, 2).boot();
        guest.run(
            r#"cat >/tmp/lease <<'END'
#!/bin/sh
[ "$1" = bound ] || exit 0
ip address add $ip/$mask dev eth0; ip route add default via $router; echo $dns >/tmp/dns
END
chmod +x /tmp/lease; ip link set eth0 up; udhcpc -i eth0 -n -q -t 20 -s /tmp/lease"#,
        );

        // socat's socket is connected, and so takes an answer only from the address that it asked.
        guest.start(
            "echo question | socat -t 60 - UDP:$(cat /tmp/dns):53 >/tmp/answer &
             until [ -s /tmp/answer ]; do sleep 0.1; done; cat /tmp/answer",
        );
        let (_, client) = resolver.recv_from(&mut [0; 16]).unwrap();
        resolver.send_to(b"answer", client).unwrap();
        assert_eq!(guest.finish(), (0, "answer".into()));

        start_echo_server(&mut guest);
        echo("127.0.0.1:7007", |sent| sent < 1);
    });
}

#[test]
fn dpdk_virtio_user_returns_every_frame() {
    isolated(|| {
        let daemon = Daemon::start("--tap tap0");
        let host = Sniffer::on("tap0");
        let device = format!("net_virtio_user0,path={}", daemon.socket.display());
        let mut dpdk = testpmd(
            daemon.folder.path(),
            nix::sched::sched_getcpu().unwrap(),
            &[&device],
            "--forward-mode=macswap --no-flush-rx",
        );
        dpdk.wait_for("DPDK to set up its rings", |_| {
            host.send(&frame(0, 60));
            (daemon.stats()["tx"]["frames"] != 0).then_some(())
        });
        let lens: Vec<usize> = (61..=1514).collect();
        for burst in lens.chunks(32) {
            burst.iter().for_each(|&len| host.send(&frame(len, len)));
            for &len in burst {
                let mut back = std::iter::repeat_with(|| host.receive())
                    .find(|back| back.len() != 60)
                    .unwrap();
                back[..12].rotate_left(6);
                assert_eq!(back, frame(len, len));
            }
        }
    });
}
