//! `struct virtio_net_hdr`, and the offloads that it describes (virtio 1.3, 5.1.6).

use std::ffi::c_uint;

use nix::libc::{TUN_F_CSUM, TUN_F_TSO_ECN, TUN_F_TSO4, TUN_F_TSO6, TUN_F_USO4, TUN_F_USO6};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_net::*;

/// The header's size with `num_buffers`.
pub(crate) const HEADER: usize = 12;
/// Two addresses and a type.
pub(crate) const MIN_FRAME: usize = 14;
/// What a frame may have beyond its MTU: the Ethernet header, and the two VLAN tags of 802.1ad.
pub(crate) const FRAMING: usize = MIN_FRAME + 2 * 4;
/// The largest IPv6 packet, framed. Segmentation offload makes nothing longer.
pub(crate) const MAX_FRAME: usize = FRAMING + 40 + 65535;

pub(crate) const fn bit(feature: u32) -> u64 {
    1 << feature
}

/// A legacy driver has no `num_buffers` unless it merges buffers.
pub(crate) fn header_len(features: u64) -> usize {
    match features & (bit(VIRTIO_F_VERSION_1) | bit(VIRTIO_NET_F_MRG_RXBUF)) {
        0 => HEADER - 2,
        _ => HEADER,
    }
}

const RECEIVE_OFFLOADS: [(u32, c_uint); 6] = [
    (VIRTIO_NET_F_GUEST_CSUM, TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, TUN_F_TSO6),
    (VIRTIO_NET_F_GUEST_ECN, TUN_F_TSO_ECN),
    (VIRTIO_NET_F_GUEST_USO4, TUN_F_USO4),
    (VIRTIO_NET_F_GUEST_USO6, TUN_F_USO6),
];

/// The work that the host may leave undone in a frame for the guest, as `TUN_F_` flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offloads(pub c_uint);

impl Offloads {
    pub const NONE: Self = Self(0);
    pub const TCP: Self = Self(TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6 | TUN_F_TSO_ECN);
    /// Linux 6.2 added UDP segmentation.
    pub const ALL: Self = Self(Self::TCP.0 | Self::UDP);
    const UDP: c_uint = TUN_F_USO4 | TUN_F_USO6;

    /// What `features` asks for, less whatever a tap would refuse for want of another flag.
    pub fn from_features(features: u64) -> Self {
        let wanted = RECEIVE_OFFLOADS
            .iter()
            .filter(|(feature, _)| features & bit(*feature) != 0);
        let mut flags = wanted.fold(0, |flags, (_, flag)| flags | flag);
        if flags & (TUN_F_TSO4 | TUN_F_TSO6) == 0 {
            flags &= !TUN_F_TSO_ECN;
        }
        if flags & Self::UDP != Self::UDP {
            flags &= !Self::UDP;
        }
        if flags & TUN_F_CSUM == 0 {
            Self::NONE
        } else {
            Self(flags)
        }
    }

    /// The feature bits by which a driver accepts these.
    pub fn receive_features(self) -> u64 {
        let present = RECEIVE_OFFLOADS.iter().filter(|(_, flag)| self.has(*flag));
        present.map(|(feature, _)| bit(*feature)).sum()
    }

    /// The feature bits for the same work in the other direction.
    pub fn transmit_features(self) -> u64 {
        let offloads = [
            (VIRTIO_NET_F_CSUM, TUN_F_CSUM),
            (VIRTIO_NET_F_HOST_TSO4, TUN_F_TSO4),
            (VIRTIO_NET_F_HOST_TSO6, TUN_F_TSO6),
            (VIRTIO_NET_F_HOST_ECN, TUN_F_TSO_ECN),
            (VIRTIO_NET_F_HOST_USO, Self::UDP),
        ];
        offloads
            .iter()
            .filter(|(_, flag)| self.has(*flag))
            .map(|(feature, _)| bit(*feature))
            .sum()
    }

    /// Whether frames may be longer than the MTU.
    pub fn segments(self) -> bool {
        self.0 & !TUN_F_CSUM != 0
    }

    fn has(self, flags: c_uint) -> bool {
        self.0 & flags == flags
    }
}

/// The header of a frame for the guest.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Header(pub [u8; HEADER]);

impl Header {
    pub fn is_segmented(&self) -> bool {
        u32::from(self.0[1]) != VIRTIO_NET_HDR_GSO_NONE
    }

    /// One of the 16-bit fields.
    pub fn field(&self, offset: usize) -> usize {
        u16::from_le_bytes([self.0[offset], self.0[offset + 1]]).into()
    }

    /// A `VIRTIO_NET_HDR_GSO_` value, without the bit for ECN.
    pub fn segmentation(&self) -> u32 {
        u32::from(self.0[1]) & !VIRTIO_NET_HDR_GSO_ECN
    }

    pub fn segment_size(&self) -> usize {
        self.field(4)
    }

    /// Where a checksum that is still to be done starts, and how far from there it is stored.
    pub fn checksum(&self) -> Option<(usize, usize)> {
        let needed = u32::from(self.0[0]) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0;
        needed.then(|| (self.field(6), self.field(8)))
    }

    /// Whether a guest with these offloads can take the frame. One may have been queued under
    /// other offloads, before a reset or a switch.
    #[inline]
    pub fn adapt(&mut self, offloads: Offloads) -> bool {
        let (flags, kind) = (u32::from(self.0[0]), u32::from(self.0[1]));
        let segmentation = match self.segmentation() {
            VIRTIO_NET_HDR_GSO_NONE => 0,
            VIRTIO_NET_HDR_GSO_TCPV4 => TUN_F_TSO4,
            VIRTIO_NET_HDR_GSO_TCPV6 => TUN_F_TSO6,
            VIRTIO_NET_HDR_GSO_UDP_L4 => Offloads::UDP,
            _ => return false,
        };
        let ecn = if kind & VIRTIO_NET_HDR_GSO_ECN != 0 {
            TUN_F_TSO_ECN
        } else {
            0
        };
        let checksum = if flags & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0 {
            TUN_F_CSUM
        } else {
            0
        };
        // A tap reports verified checksums unasked, but such a guest must see no flags (5.1.6.4.1).
        if !offloads.has(TUN_F_CSUM) {
            self.0[0] = 0;
        }
        offloads.has(segmentation | ecn | checksum)
    }

    pub fn set_buffers(&mut self, count: usize) {
        self.0[10..].copy_from_slice(&(count as u16).to_le_bytes());
    }
}
