//! Sockets on top of the driver. They check the device's use of credit as they go.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use khv_rig::{Buffer, DEADLINE};

use super::driver::*;

pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;
const END_OF_MESSAGE: u32 = 1;
const PAYLOAD: usize = 64 << 10;

/// The guest's port, and the far end's CID and port.
pub type Id = (u32, u64, u32);

#[derive(Debug, Default)]
pub struct Socket {
    /// What every packet that it sends starts from.
    pub header: Packet,
    pub unread: Vec<u8>,
    /// The lengths of `unread` at which a message ended.
    pub ends: Vec<usize>,
    pub connected: bool,
    pub reset: bool,
    pub far_shut: u32,
    pub credit_updates: usize,
    pub credit_requests: usize,
    sent: u32,
    far_window: u32,
    far_read: u32,
}

impl Socket {
    pub fn credit(&self) -> usize {
        let window = self.far_window.min(self.header.buf_alloc);
        window.saturating_sub(self.sent.wrapping_sub(self.far_read)) as usize
    }
}

pub struct Guest {
    pub driver: Driver,
    pub cid: u64,
    /// The buffer size of new sockets.
    pub window: u32,
    /// Packets that no socket took.
    pub strays: Vec<Packet>,
    sockets: HashMap<Id, Socket>,
    requests: Vec<Packet>,
    next_port: u32,
    payload: u64,
}

impl Index<Id> for Guest {
    type Output = Socket;

    fn index(&self, id: Id) -> &Socket {
        &self.sockets[&id]
    }
}

impl IndexMut<Id> for Guest {
    fn index_mut(&mut self, id: Id) -> &mut Socket {
        self.sockets.get_mut(&id).unwrap()
    }
}

impl Guest {
    pub fn new(driver: Driver, cid: u64) -> Self {
        Self {
            payload: driver.frontend.memory.alloc(WINDOW as usize),
            driver,
            cid,
            window: WINDOW,
            strays: Vec::new(),
            sockets: HashMap::new(),
            requests: Vec::new(),
            next_port: 1024,
        }
    }

    /// Takes packets until `done`.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        while !done(self) {
            let (packet, at) = self.driver.receive(Some(DEADLINE)).expect("a packet");
            self.take(packet, at);
        }
    }

    fn take(&mut self, packet: Packet, payload: u64) {
        assert_eq!(packet.dst_cid, self.cid);
        if packet.op == REQUEST {
            return self.requests.push(packet);
        }
        let id = (packet.dst_port, packet.src_cid, packet.src_port);
        let Some(socket) = self.sockets.get_mut(&id) else {
            return self.strays.push(packet);
        };
        if packet.op == RST {
            return socket.reset = true;
        }
        assert_eq!(packet.kind, socket.header.kind);
        (socket.far_window, socket.far_read) = (packet.buf_alloc, packet.fwd_cnt);
        match packet.op {
            RESPONSE => socket.connected = true,
            SHUTDOWN => socket.far_shut |= packet.flags,
            CREDIT_UPDATE => socket.credit_updates += 1,
            CREDIT_REQUEST => {
                socket.credit_requests += 1;
                self.control(id, CREDIT_UPDATE, 0);
            }
            RW => {
                let memory = &self.driver.frontend.memory;
                socket
                    .unread
                    .append(&mut memory.read_vec(payload, packet.len as usize));
                assert!(
                    socket.unread.len() <= socket.header.buf_alloc as usize,
                    "overrun"
                );
                assert!(
                    packet.len != 0 && socket.far_shut & NO_SEND == 0,
                    "{packet:?}"
                );
                if packet.flags & END_OF_MESSAGE != 0 {
                    socket.ends.push(socket.unread.len());
                }
            }
            _ => panic!("{packet:?}"),
        }
    }

    /// Returns once the device has answered every packet so far.
    pub fn sync(&mut self) {
        for _ in 0..2 {
            let nowhere = self.request(STREAM, 1, 1);
            self.until(|guest| guest[nowhere].reset);
        }
    }

    pub fn control(&mut self, id: Id, op: u16, flags: u32) {
        let header = self[id].header;
        self.driver.send(
            Packet {
                op,
                flags,
                ..header
            },
            &[],
        );
    }

    /// Asks for a connection, and does not wait for the answer.
    pub fn request(&mut self, kind: u16, cid: u64, port: u32) -> Id {
        self.next_port += 1;
        let id = (self.next_port, cid, port);
        self.sockets.entry(id).or_default().header = Packet {
            src_cid: self.cid,
            dst_cid: cid,
            src_port: id.0,
            dst_port: port,
            kind,
            buf_alloc: self.window,
            ..Packet::default()
        };
        self.control(id, REQUEST, 0);
        id
    }

    /// `None` if it is refused.
    #[track_caller]
    pub fn connect(&mut self, kind: u16, cid: u64, port: u32) -> Option<Id> {
        let id = self.request(kind, cid, port);
        self.until(|guest| guest[id].connected || guest[id].reset);
        self[id].connected.then_some(id)
    }

    /// Drops the requests that have come, and says how many they were.
    pub fn forget_requests(&mut self) -> usize {
        std::mem::take(&mut self.requests).len()
    }

    /// Answers the next request with `op`.
    #[track_caller]
    pub fn answer(&mut self, op: u16) -> Id {
        self.until(|guest| !guest.requests.is_empty());
        let request = self.requests.remove(0);
        let id = (request.dst_port, request.src_cid, request.src_port);
        let socket = self.sockets.entry(id).or_default();
        (socket.header, socket.far_window) = (request.reply(op), request.buf_alloc);
        socket.header.buf_alloc = self.window;
        self.control(id, op, 0);
        id
    }

    /// The header for `len` bytes, which count as sent whether or not there is credit.
    pub fn data(&mut self, id: Id, len: usize, flags: u32) -> Packet {
        let (socket, len) = (&mut self[id], len as u32);
        socket.sent = socket.sent.wrapping_add(len);
        Packet {
            op: RW,
            len,
            flags,
            ..socket.header
        }
    }

    /// Sends what credit allows, in packets of `step` bytes, and says how much that was.
    pub fn write_some(&mut self, id: Id, bytes: &[u8], step: usize) -> usize {
        let len = bytes.len().min(self[id].credit());
        self.driver
            .frontend
            .memory
            .write(self.payload, &bytes[..len]);
        for start in (0..len).step_by(step) {
            let piece = step.min(len - start);
            let ends = self[id].header.kind == SEQPACKET && start + piece == bytes.len();
            let packet = self.data(id, piece, if ends { END_OF_MESSAGE } else { 0 });
            let buffer = Buffer::readable(self.payload + start as u64, piece as u32);
            self.driver.queue(packet, &[buffer]);
        }
        self.driver.reap(0);
        len
    }

    /// Sends bytes, or one message.
    #[track_caller]
    pub fn write(&mut self, id: Id, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            self.until(|guest| guest[id].credit() != 0);
            bytes = &bytes[self.write_some(id, bytes, PAYLOAD)..];
        }
    }

    /// Writes until the device gives no more credit, and says how much that was.
    pub fn write_until_stalled(&mut self, id: Id, bytes: &[u8], step: usize) -> usize {
        let mut sent = 0;
        while self[id].credit() != 0 {
            assert!(sent < bytes.len(), "the device takes any amount");
            sent += self.write_some(id, &bytes[sent..], step);
            self.sync();
        }
        sent
    }

    /// Takes `len` bytes that have arrived, and returns their credit.
    pub fn consume(&mut self, id: Id, len: usize) -> Vec<u8> {
        let socket = &mut self[id];
        let rest = socket.unread.split_off(len);
        let bytes = std::mem::replace(&mut socket.unread, rest);
        socket.header.fwd_cnt = socket.header.fwd_cnt.wrapping_add(len as u32);
        socket.ends.retain(|&end| end > len);
        socket.ends.iter_mut().for_each(|end| *end -= len);
        self.control(id, CREDIT_UPDATE, 0);
        bytes
    }

    #[track_caller]
    pub fn read(&mut self, id: Id, len: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < len {
            self.until(|guest| !guest[id].unread.is_empty());
            let wanted = self[id].unread.len().min(len - bytes.len());
            bytes.append(&mut self.consume(id, wanted));
        }
        bytes
    }

    #[track_caller]
    pub fn read_message(&mut self, id: Id) -> Vec<u8> {
        self.until(|guest| !guest[id].ends.is_empty());
        self.consume(id, self[id].ends[0])
    }
}
