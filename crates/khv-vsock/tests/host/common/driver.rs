//! The rings of a vsock driver. It shares no code with the device.

use std::path::Path;
use std::time::Duration;

use khv_rig::{Buffer, Frontend, Options};

pub const HEADER: u32 = 44;
pub const HOST: u64 = 2;
pub const STREAM: u16 = 1;
pub const SEQPACKET: u16 = 2;
pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RST: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const RW: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;
/// A Linux socket's buffer.
pub const WINDOW: u32 = 256 << 10;
pub const RX: usize = 0;
pub const TX: usize = 1;
/// QEMU's ring size, and Linux's buffer size.
const RING: u16 = 128;
const RX_BUFFER: u32 = HEADER + 4096;

/// `struct virtio_vsock_hdr`, on a little-endian host.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Packet {
    pub src_cid: u64,
    pub dst_cid: u64,
    pub src_port: u32,
    pub dst_port: u32,
    pub len: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
    pub padding: u32,
}

impl Packet {
    pub fn bytes(self) -> [u8; HEADER as usize] {
        // SAFETY: integers only, with the padding spelt out.
        let bytes: [u8; 48] = unsafe { std::mem::transmute(self) };
        *bytes.first_chunk().unwrap()
    }

    /// A packet that goes the other way.
    pub fn reply(self, op: u16) -> Self {
        Self {
            src_cid: self.dst_cid,
            dst_cid: self.src_cid,
            src_port: self.dst_port,
            dst_port: self.src_port,
            kind: self.kind,
            op,
            buf_alloc: WINDOW,
            ..Self::default()
        }
    }
}

pub struct Driver {
    pub frontend: Frontend,
    /// The buffer of each chain, by its head.
    posted: [Vec<u64>; 2],
    headers: Vec<u64>,
}

impl Driver {
    /// Starts `queues` rings, with no receive buffer yet.
    pub fn bare(socket: &Path, queues: usize, device_features: u64) -> Self {
        let options = Options {
            device_features,
            queues,
            queue_size: RING,
            ..Options::default()
        };
        let frontend = Frontend::start(socket, options);
        let header = |_| frontend.memory.alloc(HEADER as usize);
        Self {
            headers: (0..RING).map(header).collect(),
            posted: [(); 2].map(|()| vec![0; RING.into()]),
            frontend,
        }
    }

    pub fn fill(&mut self) {
        while self.frontend.rings[RX].free() != 0 {
            self.post(self.frontend.memory.alloc(RX_BUFFER as usize));
        }
        self.frontend.rings[RX].kick();
    }

    fn post(&mut self, buffer: u64) {
        let head = self.frontend.rings[RX].add(&[Buffer::writable(buffer, RX_BUFFER)]);
        self.posted[RX][usize::from(head)] = buffer;
    }

    /// Adds a packet whose header has a descriptor of its own. It does not kick.
    pub fn queue(&mut self, packet: Packet, payload: &[Buffer]) {
        self.reap(usize::from(RING) - 1 - payload.len());
        let header = self.headers.pop().unwrap();
        self.frontend.memory.write(header, &packet.bytes());
        let chain = [&[Buffer::readable(header, HEADER)], payload].concat();
        let head = self.frontend.rings[TX].add(&chain);
        self.posted[TX][usize::from(head)] = header;
    }

    pub fn send(&mut self, packet: Packet, payload: &[Buffer]) {
        self.queue(packet, payload);
        self.frontend.rings[TX].kick();
    }

    /// Waits until the device holds at most this many transmit descriptors.
    pub fn reap(&mut self, descriptors: usize) {
        let ring = &mut self.frontend.rings[TX];
        while usize::from(RING) - ring.free() > descriptors {
            ring.kick();
            self.headers
                .push(self.posted[TX][usize::from(ring.wait().head)]);
        }
    }

    /// The next packet and the address of its payload, which lasts until the receive ring is
    /// kicked. With a `timeout` it kicks and sleeps.
    pub fn receive(&mut self, timeout: Option<Duration>) -> Option<(Packet, u64)> {
        let ring = &mut self.frontend.rings[RX];
        let used = ring.pop().or_else(|| {
            let timeout = timeout?;
            ring.kick();
            ring.wait_timeout(timeout)
        })?;
        let buffer = self.posted[RX][usize::from(used.head)];
        let mut bytes = [0; 48];
        self.frontend
            .memory
            .read(buffer, &mut bytes[..HEADER as usize]);
        // SAFETY: any bytes make a `Packet`.
        let packet: Packet = unsafe { std::mem::transmute(bytes) };
        assert_eq!(used.len, HEADER + packet.len, "{packet:?}");
        self.post(buffer);
        Some((packet, buffer + u64::from(HEADER)))
    }
}
