//! As much of IP as it takes to look at the frames that cross to and from passt.

use nix::libc;
use std::net::IpAddr;

/// Where the IP header starts. passt ignores frames that have a VLAN tag.
pub(super) const IP: usize = 14;
pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;
pub(super) const ICMPV6: u8 = 58;

/// An IP packet. Lengths, versions and checksums are not checked: whatever passt might take for a
/// packet is one here too.
pub(super) struct Packet<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// What follows the IP header, to the end of the frame.
    pub payload: &'a [u8],
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

impl<'a> Packet<'a> {
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let ip = frame.get(IP..)?;
        match u16::from_be_bytes(field(frame, IP - 2)?).into() {
            libc::ETH_P_IP => Some(Self {
                source: field::<4>(ip, 12)?.into(),
                destination: field::<4>(ip, 16)?.into(),
                protocol: ip[9],
                payload: ip.get(4 * usize::from(ip[0] & 0xf)..).unwrap_or_default(),
            }),
            libc::ETH_P_IPV6 => Some(Self {
                source: field::<16>(ip, 8)?.into(),
                destination: field::<16>(ip, 24)?.into(),
                protocol: ip[6],
                payload: &ip[40..],
            }),
            _ => None,
        }
    }

    /// The source's and the destination's port, if the packet is of this `protocol`.
    pub fn ports(&self, protocol: u8) -> Option<(u16, u16)> {
        let port = |offset| field(self.payload, offset).map(u16::from_be_bytes);
        port(0).zip(port(2)).filter(|_| self.protocol == protocol)
    }

    /// Whether a socket of the host that is given this destination could reach a loopback service.
    ///
    /// Linux takes the unspecified address for loopback, and an IPv6 socket reaches IPv4 services
    /// at `::ffff:a.b.c.d`. None of these addresses belongs on a link (RFC 6890).
    pub fn is_for_loopback(&self) -> bool {
        match self.destination {
            IpAddr::V4(address) => matches!(address.octets(), [0 | 127, ..]),
            IpAddr::V6(address) => address.to_ipv4().is_some(),
        }
    }
}

/// The Internet checksum of RFC 1071, over an even number of bytes.
pub(super) fn checksum(bytes: &[u8]) -> [u8; 2] {
    let add = |sum: u16, pair: &[u8; 2]| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(*pair));
        sum + u16::from(carry)
    };
    (!bytes.as_chunks().0.iter().fold(0, add)).to_be_bytes()
}
