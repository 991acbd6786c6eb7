//! Building frames. The host is 192.0.2.1 at 02:00:00:00:00:01, and the guest is number 2 of both.

use super::VIRTIO_NET_HDR_F_NEEDS_CSUM;

/// The size of `struct virtio_net_hdr`.
pub const HEADER: usize = 12;
/// Where the UDP or TCP header starts in a frame.
pub const TRANSPORT: usize = 34;

fn ethernet(kind: u16) -> Vec<u8> {
    [
        &[2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2][..],
        &kind.to_be_bytes(),
    ]
    .concat()
}

/// Bytes that differ with `seed`, and do not repeat at any power of two.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|i| ((i + 7 * seed) % 251) as u8).collect()
}

/// A frame of `len` bytes, of a type that is set aside for experiments.
pub fn frame(seed: usize, len: usize) -> Vec<u8> {
    [ethernet(0x88b5), pattern(seed, len - 14)].concat()
}

/// The ones' complement sum of RFC 1071.
pub fn sum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let fold = |total: u32, word| ((total + word) & 0xffff) + ((total + word) >> 16);
    bytes.chunks(2).map(word).fold(0, fold) as u16
}

fn pseudo_header(frame: &[u8]) -> Vec<u8> {
    let len = (frame.len() - TRANSPORT) as u16;
    [&frame[26..TRANSPORT], &[0, frame[23]], &len.to_be_bytes()].concat()
}

/// Whether an IPv4 frame's UDP or TCP checksum is complete and right.
pub fn is_checksummed(frame: &[u8]) -> bool {
    sum(&[&pseudo_header(frame), &frame[TRANSPORT..]].concat()) == 0xffff
}

/// A virtio header and a frame from the guest to `port`, whose checksum and whose cutting into
/// `segment`s are left to the host. `kind` is a `VIRTIO_NET_HDR_GSO_` value; `tcp` picks TCP or UDP.
pub fn offloaded(tcp: bool, port: u16, payload: &[u8], kind: u32, segment: u16) -> Vec<u8> {
    let (protocol, header_len, checksum_at) = if tcp { (6, 20, 16) } else { (17, 8, 6) };
    let mut frame = ethernet(0x0800);
    frame.extend([
        0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, protocol, 0, 0, 192, 0, 2, 2, 192, 0, 2, 1,
    ]);
    frame.resize(TRANSPORT + header_len, 0);
    frame.extend(payload);
    let put = |frame: &mut [u8], at: usize, value: u16| {
        frame[at..at + 2].copy_from_slice(&value.to_be_bytes())
    };
    let len = (header_len + payload.len()) as u16;
    put(&mut frame, 16, 20 + len);
    let ip_checksum = !sum(&frame[14..TRANSPORT]);
    put(&mut frame, 24, ip_checksum);
    put(&mut frame, TRANSPORT, port);
    put(&mut frame, TRANSPORT + 2, port);
    match tcp {
        true => put(&mut frame, TRANSPORT + 12, 0x5010),
        false => put(&mut frame, TRANSPORT + 4, len),
    }
    let partial = sum(&pseudo_header(&frame));
    put(&mut frame, TRANSPORT + checksum_at, partial);

    let fields = [
        TRANSPORT + header_len,
        segment.into(),
        TRANSPORT,
        checksum_at,
        0,
    ];
    let fields = fields.map(|field| (field as u16).to_le_bytes());
    [
        &[VIRTIO_NET_HDR_F_NEEDS_CSUM as u8, kind as u8],
        fields.as_flattened(),
        &frame,
    ]
    .concat()
}
