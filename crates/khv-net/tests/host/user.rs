//! What a guest on passt can reach. The driver writes its own packets, as a hostile guest would.

use std::io::{ErrorKind, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use khv_rig::{DEADLINE, Process, sh, wait_for, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::*;

const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// The uplink's second addresses, which stand for another machine.
const ELSEWHERE: [&str; 2] = ["192.0.2.9", "2001:db8::9"];
const GATEWAYS: [&str; 2] = ["192.0.2.1", "2001:db8::1"];

/// A host with both families, and this resolv.conf.
fn set_up_host(resolv_conf: &str) {
    add_uplink();
    sh("echo 0 | tee /proc/sys/net/ipv6/conf/lo/disable_ipv6 /proc/sys/net/ipv6/conf/uplink/disable_ipv6
        ip address add 2001:db8::2/64 dev uplink nodad; ip route add default via 2001:db8::1
        ip link add other up type veth peer another; ip link set another up
        echo 0 >/proc/sys/net/ipv6/conf/other/disable_ipv6
        ip address add 192.0.2.9/32 dev other; ip address add 2001:db8::9/128 dev other nodad");
    set_resolv_conf(resolv_conf);
}

fn start(daemon: &Daemon) -> Nic {
    let mut nic = Nic::start(daemon, &[]);
    nic.post(200, 1 << 16);
    nic
}

/// A frame from the guest. passt checks no checksum.
fn packet(to: IpAddr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let len = |header: usize| ((header + payload.len()) as u16).to_be_bytes();
    let header = match to {
        IpAddr::V4(to) => {
            let fields = [0, 0, 0, 0, 64, protocol, 0, 0, 192, 0, 2, 2];
            [&[8, 0, 0x45, 0], &len(20)[..], &fields, &to.octets()].concat()
        }
        IpAddr::V6(to) => {
            let from = std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2).octets();
            let start = [0x86, 0xdd, 0x60, 0, 0, 0];
            [&start, &len(0)[..], &[protocol, 255], &from, &to.octets()].concat()
        }
    };
    [&frame(0, 14)[..12], &header, payload].concat()
}

fn udp(from: u16, to: SocketAddr, data: &[u8]) -> Vec<u8> {
    let header = [from, to.port(), 8 + data.len() as u16, 0].map(u16::to_be_bytes);
    packet(to.ip(), UDP, &[header.as_flattened(), data].concat())
}

fn tcp(from: u16, to: SocketAddr, flags: u8, acknowledged: u32) -> Vec<u8> {
    let ports = [from, to.port()].map(u16::to_be_bytes);
    let numbers = [u32::from(flags != SYN), acknowledged].map(u32::to_be_bytes);
    // The window, the checksum, the urgent pointer, and a maximum segment size of 1400.
    let rest = [0x60, flags, 0xff, 0xff, 0, 0, 0, 0, 2, 4, 5, 0x78];
    let header = [ports.as_flattened(), numbers.as_flattened(), &rest].concat();
    packet(to.ip(), TCP, &header)
}

fn at(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), port)
}

fn receive_until(nic: &mut Nic, wanted: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let mut frames = std::iter::repeat_with(|| nic.receive().frame);
    frames.find(|frame| wanted(frame)).unwrap()
}

/// A service on port 4000 of one address, over TCP and UDP.
struct Service(TcpListener, UdpSocket);

impl Service {
    fn on(address: &str) -> Self {
        let address = at(address, 4000);
        let (tcp, udp) = (TcpListener::bind(address), UdpSocket::bind(address));
        let service = Self(tcp.unwrap(), udp.unwrap());
        service.0.set_nonblocking(true).unwrap();
        service.1.set_nonblocking(true).unwrap();
        service
    }

    fn wait_for_callers(&self) {
        wait_for("a connection", || self.0.accept().ok());
        wait_for("a datagram", || self.1.recv(&mut [0; 16]).ok());
    }

    fn was_left_alone(&self) -> bool {
        let errors = [self.0.accept().err(), self.1.recv(&mut [0; 16]).err()];
        errors.map(|error| error.map(|error| error.kind())) == [Some(ErrorKind::WouldBlock); 2]
    }
}

fn call(nic: &mut Nic, addresses: &[&str]) {
    for (port, address) in (5000..).zip(addresses) {
        nic.send(&tcp(port, at(address, 4000), SYN, 0));
        nic.send(&udp(port, at(address, 4000), b"hello"));
    }
}

#[test]
fn no_address_leads_to_the_hosts_loopback_services() {
    isolated(|| {
        set_up_host("nameserver 127.0.0.1\nnameserver ::1");
        let private = ["127.0.0.1", "127.0.0.53", "::1"].map(Service::on);
        let public = ELSEWHERE.map(Service::on);
        let daemon = Daemon::start("--user");
        let direct = ["127.0.0.1", "127.0.0.53", "0.0.0.0", "::1", "::"];
        let mapped = ["::ffff:127.0.0.1", "::ffff:127.0.0.53", "::ffff:0.0.0.0"];
        let stand_ins = ["169.254.1.1", "fd6b:6876::53"];
        // passt takes a family's packets in order, so those to the other machine come last.
        let all = [&GATEWAYS[..], &direct, &mapped, &stand_ins, &ELSEWHERE].concat();
        let mut nic = start(&daemon);
        call(&mut nic, &all);
        public.iter().for_each(Service::wait_for_callers);
        assert_eq!(private.each_ref().map(Service::was_left_alone), [true; 3]);
        assert_eq!(daemon.stats()["tx"]["dropped"], 16);
    });
}

#[test]
fn host_loopback_shows_them_at_the_gateways_address() {
    isolated(|| {
        set_up_host("");
        let private = ["127.0.0.1", "::1"].map(Service::on);
        let daemon = Daemon::start("--user --host-loopback");
        let mut nic = start(&daemon);
        call(&mut nic, &GATEWAYS);
        private.iter().for_each(Service::wait_for_callers);
    });
}

#[test]
fn a_resolver_on_the_hosts_ipv6_loopback_is_advertised_and_answers() {
    isolated(|| {
        set_up_host("nameserver ::1");
        let resolver = UdpSocket::bind("[::1]:53").unwrap();
        resolver.set_read_timeout(Some(DEADLINE)).unwrap();
        let daemon = Daemon::start("--user");
        let mut nic = start(&daemon);

        let solicitation = [133, 0, 0, 0, 0, 0, 0, 0];
        nic.send(&packet("ff02::2".parse().unwrap(), ICMPV6, &solicitation));
        let advertisement = receive_until(&mut nic, |frame| frame.get(54) == Some(&134));
        let covered = [&advertisement[18..20], &[0, ICMPV6], &advertisement[22..]];
        assert_eq!(sum(&covered.concat()), 0xffff);
        let mut options = &advertisement[70..];
        while options[0] != 25 {
            options = &options[8 * usize::from(options[1])..];
        }
        let server: [u8; 16] = options[8..24].try_into().unwrap();

        nic.send(&udp(5000, (server, 53).into(), b"question"));
        let (_, client) = resolver.recv_from(&mut [0; 16]).unwrap();
        resolver.send_to(b"answer", client).unwrap();
        let answer = receive_until(&mut nic, |frame| frame.ends_with(b"answer"));
        assert_eq!(answer[22..38], server);
    });
}

#[test]
fn passt_gives_the_next_frontend_neither_old_frames_nor_the_old_connections() {
    isolated(|| {
        set_up_host("");
        let Service(listener, socket) = Service::on(ELSEWHERE[0]);
        let service = at(ELSEWHERE[0], 4000);
        let daemon = Daemon::start("--user");

        let mut first = start(&daemon);
        first.send(&tcp(5000, service, SYN, 0));
        let reply = receive_until(&mut first, |frame| frame.get(47) == Some(&(SYN | ACK)));
        let number = u32::from_be_bytes(reply[38..42].try_into().unwrap());
        first.send(&tcp(5000, service, ACK, number.wrapping_add(1)));
        let (mut stream, _) = wait_for("the connection", || listener.accept().ok());
        first.send(&udp(5000, service, b"hello"));
        let (_, guest) = wait_for("the datagram", || socket.recv_from(&mut [0; 16]).ok());
        drop(first);
        // The daemon answers this one only when it has let go of the first.
        let between = Nic::start(&daemon, &[]);
        socket.send_to(b"secret", guest).unwrap();
        wait_until("passt to read the datagram", || {
            sh("ss -Hnua sport 5000 | awk '{ print $2 }'") == "0\n"
        });
        drop(between);

        let mut next = start(&daemon);
        let dropped = || daemon.stats()["rx"]["dropped"].as_u64();
        let before = dropped();
        stream.write_all(b"secret").unwrap();
        wait_until("the segment to be dropped", || dropped() > before);
        socket.send_to(b"news", guest).unwrap();
        receive_until(&mut next, |frame| {
            assert!(!frame.ends_with(b"secret"));
            frame.windows(4).any(|bytes| bytes == b"news")
        });
    });
}

/// A passt that has no CPU until this is dropped.
struct Held(Pid);

impl Held {
    fn listening_on(port: u16) -> Self {
        let pid = sh(&format!(
            "ss -Hltnp sport {port} | grep -oPm1 'pid=\\K\\d+'"
        ));
        let pid = Pid::from_raw(pid.trim().parse().unwrap());
        kill(pid, Signal::SIGSTOP).unwrap();
        Self(pid)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        kill(self.0, Signal::SIGCONT).unwrap();
    }
}

#[test]
fn a_daemon_gets_every_forwarded_port_from_a_killed_one_and_none_from_a_living_one() {
    isolated(|| {
        add_uplink();
        let arguments = "--user --passt-arg --tcp-ports=127.0.0.1/7000-7499";
        let has_all_ports = || assert_eq!(sh("ss -Hltn").lines().count(), 500);
        let mut daemon = Daemon::start(arguments);

        let mut rival = Process::spawn(&mut khv_net(&daemon.folder.path().join("2"), arguments));
        assert!(!rival.wait().success());
        assert!(rival.output().contains("7000"), "{}", rival.output());

        for _ in 0..10 {
            daemon.crash_and_restart();
            has_all_ports();
        }

        let held = Held::listening_on(7000);
        daemon.process.kill();
        daemon.process = Process::spawn(&mut khv_net(&daemon.socket, arguments));
        (daemon.process).wait_for_output(&format!("an earlier passt, /proc/{},", held.0));
        drop(held);
        daemon.wait_until_ready();
        has_all_ports();
    });
}
