//! Checksums and segmentation in software, for a receiver that has declined them.

use std::ops::Range;

use virtio_bindings::virtio_net::*;

use crate::header::{Header, MIN_FRAME, Offloads};

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const VLANS: [u16; 2] = [0x8100, 0x88a8];
const TCP: u8 = 6;
const UDP: u8 = 17;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const DESTINATION_OPTIONS: u8 = 60;
const FIN_AND_PSH: u8 = 0x09;
const CWR: u8 = 0x80;

/// Gives one frame to a receiver, in as many pieces as that needs.
pub(crate) struct Finisher {
    header: Header,
    frame: Vec<u8>,
    /// `None` if the frame goes in one piece.
    cutting: Option<Cutting>,
    pieces: Range<usize>,
}

/// Where the parts of a frame start.
struct Cutting {
    ip: usize,
    transport: usize,
    payload: usize,
    is_ipv4: bool,
    protocol: u8,
    /// The sum of the pseudo-header, less its length.
    pseudo: u64,
    size: usize,
}

impl Finisher {
    /// `None` if the frame must be cut, and is not what its header says.
    pub fn new(mut header: Header, mut frame: Vec<u8>, offloads: Offloads) -> Option<Self> {
        let (sent, mut cutting, mut pieces) = (header, None, 1);
        if !header.adapt(offloads) {
            header = Header::default();
            if sent.is_segmented() {
                let plan = cutting.insert(Cutting::plan(&sent, &frame)?);
                pieces = (frame.len() - plan.payload).div_ceil(plan.size).max(1);
            } else {
                let (start, offset) = sent.checksum()?;
                let checksum = checksum(sum(frame.get(start..)?));
                let field = frame.get_mut(start + offset..)?.first_chunk_mut()?;
                *field = checksum.to_be_bytes();
            }
        }
        Some(Self {
            header,
            frame,
            cutting,
            pieces: 0..pieces,
        })
    }

    pub fn is_done(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Writes the next piece to `out`, which must have room for the whole frame. Gives its header
    /// and its length.
    pub fn next(&mut self, out: &mut [u8]) -> Option<(Header, usize)> {
        let number = self.pieces.next()?;
        let len = match &self.cutting {
            Some(cutting) => cutting.cut(&self.frame, number, out),
            None => {
                out[..self.frame.len()].copy_from_slice(&self.frame);
                self.frame.len()
            }
        };
        Some((self.header, len))
    }
}

impl Cutting {
    fn plan(header: &Header, frame: &[u8]) -> Option<Self> {
        let mut ip = MIN_FRAME;
        while VLANS.contains(&word(frame, ip - 2)?) {
            ip += 4;
        }
        let (is_ipv4, (transport, protocol, addresses)) = match word(frame, ip - 2)? {
            IPV4 => (true, ipv4(frame, ip)?),
            IPV6 => (false, ipv6(frame, ip)?),
            _ => return None,
        };
        let own_len = match (header.segmentation(), is_ipv4, protocol) {
            (VIRTIO_NET_HDR_GSO_TCPV4, true, TCP) | (VIRTIO_NET_HDR_GSO_TCPV6, false, TCP) => {
                Some(usize::from(frame.get(transport + 12)? >> 4) * 4).filter(|&len| len >= 20)?
            }
            (VIRTIO_NET_HDR_GSO_UDP_L4, _, UDP) => 8,
            _ => return None,
        };
        let (payload, size) = (transport + own_len, header.segment_size());
        let longest = payload + size.min(frame.len().checked_sub(payload)?);
        let counted_from = if is_ipv4 { ip } else { ip + 40 };
        (size != 0 && longest - counted_from <= u16::MAX.into()).then_some(Self {
            ip,
            transport,
            payload,
            is_ipv4,
            protocol,
            pseudo: addresses + u64::from(protocol),
            size,
        })
    }

    fn cut(&self, frame: &[u8], number: usize, out: &mut [u8]) -> usize {
        let (headers, payload) = frame.split_at(self.payload);
        let (skipped, ip, transport) = (number * self.size, self.ip, self.transport);
        let data = &payload[skipped..payload.len().min(skipped + self.size)];
        let len = headers.len() + data.len();
        let out = &mut out[..len];
        out[..headers.len()].copy_from_slice(headers);
        out[headers.len()..].copy_from_slice(data);

        if self.is_ipv4 {
            let id = u16::from_be_bytes([out[ip + 4], out[ip + 5]]);
            put(out, ip + 2, (len - ip) as u16);
            put(out, ip + 4, id.wrapping_add(number as u16));
            put(out, ip + 10, 0);
            put(out, ip + 10, !fold(sum(&out[ip..transport])));
        } else {
            put(out, ip + 4, (len - ip - 40) as u16);
        }
        let field = if self.protocol == TCP {
            let sequence = u32::from_be_bytes(std::array::from_fn(|i| out[transport + 4 + i]));
            let sequence = sequence.wrapping_add(skipped as u32);
            out[transport + 4..][..4].copy_from_slice(&sequence.to_be_bytes());
            if number != 0 {
                out[transport + 13] &= !CWR;
            }
            if skipped + data.len() != payload.len() {
                out[transport + 13] &= !FIN_AND_PSH;
            }
            transport + 16
        } else {
            put(out, transport + 4, (len - transport) as u16);
            transport + 6
        };
        put(out, field, 0);
        let total = self.pseudo + (len - transport) as u64 + sum(&out[transport..]);
        put(out, field, checksum(total));
        len
    }
}

/// Where the transport's header starts, its protocol, and the sum of the two addresses.
fn ipv4(frame: &[u8], ip: usize) -> Option<(usize, u8, u64)> {
    let header = frame.get(ip..ip + 20)?;
    let len = usize::from(header[0] & 15) * 4;
    (header[0] >> 4 == 4 && len >= 20).then(|| (ip + len, header[9], sum(&header[12..])))
}

/// The same. A checksum covers the final destination, which a routing header may hold (RFC 8200, 8.1).
fn ipv6(frame: &[u8], ip: usize) -> Option<(usize, u8, u64)> {
    let header = frame.get(ip..ip + 40).filter(|it| it[0] >> 4 == 6)?;
    let (mut at, mut next, mut destination) = (ip + 40, header[6], &header[24..]);
    while [HOP_BY_HOP, ROUTING, DESTINATION_OPTIONS].contains(&next) {
        let len = 8 + 8 * usize::from(*frame.get(at + 1)?);
        let extension = frame.get(at..at + len)?;
        match (next, extension[2], extension[3]) {
            // Mobile IPv6 and segment routing both put it first.
            (ROUTING, 2 | 4, 1..) => destination = extension.get(8..24)?,
            (ROUTING, _, 1..) => return None,
            _ => {}
        }
        (at, next) = (at + len, extension[0]);
    }
    Some((at, next, sum(&header[8..24]) + sum(destination)))
}

fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The sum of RFC 1071, with its carries not yet folded in.
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let last = std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0));
    let value = |word: &[u8; 4]| u64::from(u32::from_be_bytes(*word));
    words.iter().map(value).sum::<u64>() + value(&last)
}

fn fold(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

/// To UDP, 0 means that there is no checksum. All ones is the same number.
fn checksum(sum: u64) -> u16 {
    match !fold(sum) {
        0 => 0xffff,
        checksum => checksum,
    }
}
