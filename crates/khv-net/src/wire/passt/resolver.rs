//! DNS for a guest whose host has its resolver on loopback, as with systemd-resolved or dnsmasq.
//!
//! The guest cannot reach loopback, so it is given a stand-in address, whose queries passt forwards
//! to the host's first name server. Debian 12's passt does that, but leaves the stand-in out of its
//! DHCP replies and router advertisements, and forgets where to forward if `--dns` names it. So the
//! stand-in is added here to each of those that lacks it.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::packet::{ICMPV6, IP, Packet, UDP, checksum};

/// Link-local, and the address that Podman has passt forward.
const STAND_IN_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 1, 1);
/// Unique local (RFC 4193). An IPv6 link-local address would need a zone in resolv.conf.
const STAND_IN_V6: Ipv6Addr = Ipv6Addr::new(0xfd6b, 0x6876, 0, 0, 0, 0, 0, 0x53);

/// passt's announcements are shorter. Anything longer is left alone, so no length can overflow.
const LONGEST_ANNOUNCEMENT: usize = 1400;

/// Which families have a stand-in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct StandIns {
    v4: bool,
    v6: bool,
}

impl StandIns {
    /// What a host with this `resolv_conf` needs, unless the user's `arguments` see to DNS.
    pub fn choose(resolv_conf: &str, arguments: &[OsString]) -> Self {
        let is_about_dns = |argument: &OsString| {
            let starts = |start: &str| argument.as_encoded_bytes().starts_with(start.as_bytes());
            ["--dns", "-D", "--no-dhcp-dns"].into_iter().any(starts)
        };
        if arguments.iter().any(is_about_dns) {
            return Self::default();
        }
        let servers = resolv_conf.lines().filter_map(|line| {
            let address = line.strip_prefix("nameserver ")?.split('%').next()?;
            address.trim().parse::<IpAddr>().ok()
        });
        let first_is_loopback = |family: fn(&IpAddr) -> bool| {
            let first = servers.clone().find(family);
            first.is_some_and(|server| server.is_loopback())
        };
        Self {
            v4: first_is_loopback(IpAddr::is_ipv4),
            v6: first_is_loopback(IpAddr::is_ipv6),
        }
    }

    /// The arguments that have passt forward them.
    pub fn arguments(self) -> impl Iterator<Item = String> {
        let v4 = self.v4.then_some(IpAddr::V4(STAND_IN_V4));
        let v6 = self.v6.then_some(IpAddr::V6(STAND_IN_V6));
        let addresses = v4.into_iter().chain(v6);
        addresses.map(|address| format!("--dns-forward={address}"))
    }

    /// The frame to give the guest in place of this one, if it should name a stand-in and does not.
    pub fn announce(self, frame: &[u8], packet: &Packet) -> Option<Vec<u8>> {
        match packet.source {
            _ if frame.len() > LONGEST_ANNOUNCEMENT => None,
            IpAddr::V4(_) if self.v4 => amend_dhcp_reply(frame, packet),
            IpAddr::V6(_) if self.v6 => amend_router_advertisement(frame, packet),
            _ => None,
        }
    }
}

fn put_length(frame: &mut [u8], offset: usize, len: usize) {
    frame[offset..][..2].copy_from_slice(&(len as u16).to_be_bytes());
}

/// Puts the stand-in first in the option that lists name servers (RFC 2132, 3.8).
fn amend_dhcp_reply(frame: &[u8], packet: &Packet) -> Option<Vec<u8>> {
    const UDP_HEADER: usize = IP + 20;
    /// The UDP header, the fixed fields of BOOTP and the magic cookie come first.
    const OPTIONS: usize = UDP_HEADER + 8 + 236 + 4;
    const PAD: u8 = 0;
    const NAME_SERVERS: u8 = 6;
    const END: u8 = 255;

    if packet.ports(UDP)? != (67, 68) || frame.len() - packet.payload.len() != UDP_HEADER {
        return None;
    }
    let mut at = OPTIONS;
    let (servers, rest) = loop {
        match *frame.get(at..)? {
            [PAD, ..] => at += 1,
            [END, ..] => break (&[][..], &frame[at..]),
            [NAME_SERVERS, len, ..] => break frame[at + 2..].split_at_checked(len.into())?,
            [_, len, ..] => at += 2 + usize::from(len),
            _ => return None,
        }
    };
    let stand_in = STAND_IN_V4.octets();
    if servers.as_chunks().0.contains(&stand_in) {
        return None;
    }
    let option = [NAME_SERVERS, u8::try_from(4 + servers.len()).ok()?];
    let mut frame = [&frame[..at], &option, &stand_in, servers, rest].concat();

    let len = frame.len();
    put_length(&mut frame, IP + 2, len - IP);
    frame[IP + 10..][..2].fill(0);
    let sum = checksum(&frame[IP..UDP_HEADER]);
    frame[IP + 10..][..2].copy_from_slice(&sum);
    put_length(&mut frame, UDP_HEADER + 4, len - UDP_HEADER);
    // Over IPv4, a UDP checksum of zero means that there is none.
    frame[UDP_HEADER + 6..][..2].fill(0);
    Some(frame)
}

/// Puts an option that names the stand-in before the others (RFC 8106, 5.1).
fn amend_router_advertisement(frame: &[u8], packet: &Packet) -> Option<Vec<u8>> {
    const MESSAGE: usize = IP + 40;
    const ROUTER_ADVERTISEMENT: u8 = 134;
    /// Its type, its length in units of 8 bytes, and a lifetime that never ends.
    const RDNSS: [u8; 8] = [25, 3, 0, 0, 0xff, 0xff, 0xff, 0xff];

    let (fixed, options) = frame.split_at_checked(MESSAGE + 16)?;
    let stand_in = STAND_IN_V6.octets();
    if (packet.protocol, fixed[MESSAGE]) != (ICMPV6, ROUTER_ADVERTISEMENT)
        || options.windows(16).any(|bytes| bytes == stand_in)
    {
        return None;
    }
    let mut frame = [fixed, &RDNSS, &stand_in, options].concat();

    let len = frame.len() - MESSAGE;
    put_length(&mut frame, IP + 4, len);
    frame[MESSAGE + 2..][..2].fill(0);
    // The pseudo-header's length and protocol; its two addresses precede the message.
    let sum = checksum(&[&frame[IP + 4..IP + 6], &[0, ICMPV6], &frame[IP + 8..]].concat());
    frame[MESSAGE + 2..][..2].copy_from_slice(&sum);
    Some(frame)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_first_name_server_on_loopback_gets_a_stand_in() {
        for (resolv_conf, arguments, v4, v6) in [
            ("nameserver 127.0.0.53\n", "", true, false),
            ("nameserver ::1\nnameserver 127.0.0.1\n", "", true, true),
            (
                "nameserver 192.0.2.9\nnameserver 127.0.0.1",
                "",
                false,
                false,
            ),
            ("#nameserver 127.0.0.1\n", "", false, false),
            ("nameserver 127.0.0.53\n", "--dns=192.0.2.9", false, false),
        ] {
            let chosen = StandIns::choose(resolv_conf, &[arguments.into()]);
            assert_eq!(chosen, StandIns { v4, v6 }, "{resolv_conf}");
        }
    }

    #[test]
    fn a_dhcp_reply_is_amended_once_and_one_that_is_cut_short_is_left_alone() {
        let announce = |frame: &[u8]| {
            let stand_ins = StandIns { v4: true, v6: true };
            stand_ins.announce(frame, &Packet::parse(frame)?)
        };
        let mut reply = vec![0; 282];
        (reply[12], reply[14], reply[23]) = (8, 0x45, UDP);
        (reply[35], reply[37]) = (67, 68);
        reply.extend([53, 1, 5, 6, 4, 192, 0, 2, 9, 255]);

        let amended = announce(&reply).unwrap();
        let options = [53, 1, 5, 6, 8, 169, 254, 1, 1, 192, 0, 2, 9, 255];
        assert_eq!(amended[282..], options);
        assert_eq!(checksum(&amended[14..34]), [0, 0]);
        assert_eq!(announce(&amended), None);
        for len in 0..reply.len() - 1 {
            assert_eq!(announce(&reply[..len]), None, "{len}");
        }
    }
}
