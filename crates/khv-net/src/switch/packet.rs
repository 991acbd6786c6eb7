//! A frame on its way through the switch, and the checks that let it in.

use std::io::{Read, Write};

use khv_transport::{Chain, Writer};
use virtio_bindings::virtio_net::*;

use crate::header::{Header, MAX_FRAME, MIN_FRAME};

/// The destination's and the source's.
pub(crate) const ADDRESSES: usize = 12;
/// No checksum starts before the end of the shortest IP header. One that could lie in the Ethernet
/// header would change the frame's source after that has been checked.
const EARLIEST_CHECKSUM: usize = MIN_FRAME + 20;

/// A header and its frame, in a guest's memory or in ours. It is small, to stay in registers.
pub(crate) trait Bytes: Copy {
    fn len(self) -> usize;
    /// Fills `buffer` from `offset` on. False if the memory has gone.
    fn read_at(self, offset: usize, buffer: &mut [u8]) -> bool;
    /// Copies as many bytes from `offset` on as `target` has room for.
    fn copy_to(self, offset: usize, target: Writer);
}

impl Bytes for &Chain {
    #[inline(always)]
    fn len(self) -> usize {
        self.reader().len()
    }

    #[inline(always)]
    fn read_at(self, offset: usize, buffer: &mut [u8]) -> bool {
        self.reader().skip(offset).read(buffer).is_ok()
    }

    #[inline(always)]
    fn copy_to(self, offset: usize, mut target: Writer) {
        self.reader().skip(offset).copy_to(&mut target);
    }
}

impl Bytes for &[u8] {
    fn len(self) -> usize {
        <[u8]>::len(self)
    }

    fn read_at(self, offset: usize, buffer: &mut [u8]) -> bool {
        (self.get(offset..)).is_some_and(|mut rest| rest.read(buffer).is_ok())
    }

    fn copy_to(self, offset: usize, mut target: Writer) {
        let _ = target.write(self.get(offset..).unwrap_or_default());
    }
}

/// Twelve bytes as two numbers. An array would be written byte by byte, and a load of the whole
/// would then wait for those stores.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Twelve(u64, u32);

impl Twelve {
    #[inline(always)]
    fn new(bytes: [u8; 12]) -> Self {
        Self(
            u64::from_ne_bytes(std::array::from_fn(|i| bytes[i])),
            u32::from_ne_bytes(std::array::from_fn(|i| bytes[8 + i])),
        )
    }

    #[inline(always)]
    pub fn bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&self.0.to_ne_bytes());
        bytes[8..].copy_from_slice(&self.1.to_ne_bytes());
        bytes
    }
}

/// All that the switch goes by is copied first, so that its sender cannot change it afterwards.
#[derive(Clone, Copy)]
pub(crate) struct Packet<B> {
    header: Twelve,
    pub addresses: Twelve,
    bytes: B,
    /// Where the frame starts in `bytes`.
    start: usize,
}

impl<B: Bytes> Packet<B> {
    /// Reads a header of `header_len` bytes and its frame. Only a `trusted` sender may say that it
    /// has verified the checksum.
    #[inline(always)]
    pub fn read(bytes: B, header_len: usize, trusted: bool) -> Result<Self, &'static str> {
        let len = bytes.len().saturating_sub(header_len);
        if !(MIN_FRAME..=MAX_FRAME).contains(&len) {
            return Err("its length is out of range");
        }
        let (mut sent, mut addresses) = (Header::default(), [0; ADDRESSES]);
        if !bytes.read_at(0, &mut sent.0) || !bytes.read_at(header_len, &mut addresses) {
            return Err("the guest's memory is gone");
        }
        Ok(Self {
            header: match sent.0[..2] {
                [0, 0] => Twelve::default(),
                _ => Twelve::new(checked(sent, len, trusted)?.0),
            },
            addresses: Twelve::new(addresses),
            bytes,
            start: header_len,
        })
    }

    pub fn header(&self) -> Header {
        Header(self.header.bytes())
    }

    /// Whether it has no offload.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.header == Twelve::default()
    }

    /// The frame's length.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    /// Copies what follows the addresses, from `offset` on, as far as `target` has room.
    #[inline(always)]
    pub fn copy_rest(&self, offset: usize, target: Writer) {
        self.bytes.copy_to(self.start + ADDRESSES + offset, target);
    }

    /// Appends the frame to `bytes`.
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        let at = bytes.len();
        bytes.resize(at + self.len(), 0);
        let (addresses, rest) = bytes[at..].split_at_mut(ADDRESSES);
        addresses.copy_from_slice(&self.addresses.bytes());
        // Memory that has gone reads as zeros.
        self.bytes.read_at(self.start + ADDRESSES, rest);
    }
}

/// The header for the receiver, with only the fields that its flags give a meaning (5.1.6.2).
fn checked(sent: Header, len: usize, trusted: bool) -> Result<Header, &'static str> {
    let mut header = Header::default();
    if let Some((start, offset)) = sent.checksum() {
        if start < EARLIEST_CHECKSUM || start + offset + 2 > len {
            return Err("its checksum lies outside its payload");
        }
        header.0[0] = VIRTIO_NET_HDR_F_NEEDS_CSUM as u8;
        header.0[6..10].copy_from_slice(&sent.0[6..10]);
    } else if trusted {
        header.0[0] = sent.0[0] & VIRTIO_NET_HDR_F_DATA_VALID as u8;
    }
    if sent.is_segmented() {
        let kinds = [
            VIRTIO_NET_HDR_GSO_TCPV4,
            VIRTIO_NET_HDR_GSO_TCPV6,
            VIRTIO_NET_HDR_GSO_UDP_L4,
        ];
        if !kinds.contains(&sent.segmentation()) || sent.segment_size() == 0 {
            return Err("it asks for a segmentation that does not exist");
        }
        header.0[1..6].copy_from_slice(&sent.0[1..6]);
        // The length of its headers is only a hint.
        if sent.field(2) > len {
            header.0[2..4].fill(0);
        }
    }
    Ok(header)
}
