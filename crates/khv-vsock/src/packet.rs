//! The header of a vsock packet (virtio 1.3, 5.10.6).

/// The feature bits, each of which allows one [`Kind`] of socket.
pub const F_STREAM: u64 = 1 << 0;
pub const F_SEQPACKET: u64 = 1 << 1;

pub const HEADER_LEN: usize = 44;
pub const HOST_CID: u64 = 2;
/// Linux neither sends nor takes more in one packet.
pub const MAX_PAYLOAD: usize = 64 << 10;

/// In the flags of [`op::SHUTDOWN`]: its sender will receive no more.
pub const SHUT_RECEIVE: u32 = 1;
/// In the flags of [`op::SHUTDOWN`]: its sender will send no more.
pub const SHUT_SEND: u32 = 2;
pub const SHUT_BOTH: u32 = SHUT_RECEIVE | SHUT_SEND;
/// In the flags of [`op::RW`]: the last packet of a message.
pub const END_OF_MESSAGE: u32 = 1;

pub mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RST: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const RW: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

/// A socket type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Stream = 1,
    Seqpacket = 2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub cid: u64,
    pub port: u32,
}

/// The two ends of a connection. The far one is the host, or another guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Route {
    pub guest: Endpoint,
    pub far: Endpoint,
}

/// A header in either direction. No field has been checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub route: Route,
    pub len: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
}

impl Header {
    /// Decodes a header that the guest sent.
    pub fn from_guest(bytes: &[u8; HEADER_LEN]) -> Self {
        let u16_at = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let u32_at = |at: usize| u32::from(u16_at(at)) | u32::from(u16_at(at + 2)) << 16;
        let endpoint = |cid: usize, port: usize| Endpoint {
            cid: u64::from(u32_at(cid)) | u64::from(u32_at(cid + 4)) << 32,
            port: u32_at(port),
        };
        Self {
            route: Route {
                guest: endpoint(0, 16),
                far: endpoint(8, 20),
            },
            len: u32_at(24),
            kind: u16_at(28),
            op: u16_at(30),
            flags: u32_at(32),
            buf_alloc: u32_at(36),
            fwd_cnt: u32_at(40),
        }
    }

    /// Encodes a header for the guest to receive.
    pub fn to_guest(self) -> [u8; HEADER_LEN] {
        let Route { guest, far } = self.route;
        let mut bytes = [0; HEADER_LEN];
        bytes[0..8].copy_from_slice(&far.cid.to_le_bytes());
        bytes[8..16].copy_from_slice(&guest.cid.to_le_bytes());
        bytes[16..20].copy_from_slice(&far.port.to_le_bytes());
        bytes[20..24].copy_from_slice(&guest.port.to_le_bytes());
        bytes[24..28].copy_from_slice(&self.len.to_le_bytes());
        bytes[28..30].copy_from_slice(&self.kind.to_le_bytes());
        bytes[30..32].copy_from_slice(&self.op.to_le_bytes());
        bytes[32..36].copy_from_slice(&self.flags.to_le_bytes());
        bytes[36..40].copy_from_slice(&self.buf_alloc.to_le_bytes());
        bytes[40..44].copy_from_slice(&self.fwd_cnt.to_le_bytes());
        bytes
    }

    /// The answer to a packet that belongs to no connection. A reset gets none.
    pub fn refusal(&self) -> Option<Self> {
        (self.op != op::RST).then(|| Self {
            route: self.route,
            kind: self.kind,
            op: op::RST,
            ..Self::default()
        })
    }
}
