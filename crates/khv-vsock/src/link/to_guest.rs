//! From the socket to the guest's receive buffers.

use std::io::{self, BufRead, Write};

use khv_transport::{Chain, MAX_SEGMENTS, Queue, Writer};
use nix::errno::Errno;

use super::Link;
use crate::packet::{END_OF_MESSAGE, HEADER_LEN, Header, Kind, MAX_PAYLOAD};
use crate::socket::Vectors;

/// How much one connection reads before the next has its turn, and the guest can start on it.
const TURN_BYTES: usize = 128 << 10;
const TURN_READS: usize = 32;

/// The guest has no receive buffer. The handler is called again when it has.
#[derive(Debug)]
pub struct Starved;

fn take_buffer(rx: &mut Queue) -> Result<Chain, Starved> {
    let chain = rx.pop().ok_or(Starved)?;
    let len = chain.writer().len();
    if len <= HEADER_LEN {
        rx.unpop(chain);
        rx.fail(format_args!(
            "a receive buffer of {len} bytes has no room for a packet"
        ));
        return Err(Starved);
    }
    Ok(chain)
}

fn payload_of(chain: &Chain) -> Writer<'_> {
    chain.writer().skip(HEADER_LEN).limit(MAX_PAYLOAD)
}

/// Completes a buffer whose payload, if any, is in place.
fn complete(rx: &mut Queue, chain: Chain, header: Header) {
    // `take_buffer` saw to the room.
    let _ = chain.writer().write(&header.to_guest());
    rx.complete(chain, HEADER_LEN as u32 + header.len);
}

/// Sends a packet that has no payload.
pub fn put(rx: &mut Queue, header: Header) -> Result<(), Starved> {
    take_buffer(rx).map(|chain| complete(rx, chain, header))
}

/// The receive buffers of one read, each with the length of payload that it may take.
#[derive(Debug, Default)]
pub struct Buffers {
    chains: Vec<(Chain, usize)>,
    vectors: Vectors,
}

impl Buffers {
    /// Takes buffers for up to `wanted` bytes, and says for how many.
    fn gather(&mut self, rx: &mut Queue, wanted: usize, most: usize) -> Result<usize, Starved> {
        let (mut room, mut pieces) = (0, 0);
        while room < wanted && self.chains.len() < most {
            let Ok(chain) = take_buffer(rx) else { break };
            let payload = payload_of(&chain).limit(wanted - room);
            let len = payload.len();
            pieces += payload.iovecs().count();
            if pieces > MAX_SEGMENTS {
                rx.unpop(chain);
                break;
            }
            room += len;
            self.chains.push((chain, len));
        }
        if room == 0 { Err(Starved) } else { Ok(room) }
    }

    fn give_back(&mut self, rx: &mut Queue, keep: usize) {
        for (chain, _) in self.chains.drain(keep..).rev() {
            rx.unpop(chain);
        }
    }
}

impl Link {
    pub fn has_output(&self) -> bool {
        self.connection.has_control() || self.has_data()
    }

    fn has_data(&self) -> bool {
        let connection = &self.connection;
        (self.readable || self.has_staged())
            && connection.is_open()
            && connection.takes_data()
            && !connection.is_stalled()
    }

    pub(super) fn has_staged(&self) -> bool {
        !self.staged.get_ref().is_empty()
    }

    /// Takes one turn at the receive queue. It is `Starved` only if it got nothing done.
    pub fn feed(&mut self, rx: &mut Queue, buffers: &mut Buffers) -> Result<(), Starved> {
        let mut sent = 0;
        for step in 0..TURN_READS {
            let outcome = if self.connection.has_control() {
                self.send_control(rx)
            } else if !self.has_data() || sent >= TURN_BYTES {
                break;
            } else if self.has_staged() {
                self.send_staged(rx)
            } else if self.connection.kind() == Kind::Stream {
                self.send_stream(rx, buffers)
            } else {
                self.send_message(rx, buffers)
            };
            match outcome {
                Ok(len) => sent += len,
                Err(starved) if step == 0 => return Err(starved),
                Err(Starved) => break,
            }
            rx.publish();
        }
        Ok(())
    }

    pub fn send_control(&mut self, rx: &mut Queue) -> Result<usize, Starved> {
        let chain = take_buffer(rx)?;
        match self.connection.take_control() {
            Some(header) => complete(rx, chain, header),
            None => rx.unpop(chain),
        }
        Ok(0)
    }

    fn send_stream(&mut self, rx: &mut Queue, buffers: &mut Buffers) -> Result<usize, Starved> {
        let read = match self.connection.credit().min(TURN_BYTES) {
            // The end of the stream needs no credit.
            0 => match self.socket.peek(&mut [0]) {
                Ok(1..) => {
                    self.connection.stall();
                    return Ok(0);
                }
                nothing => nothing,
            },
            credit => {
                let room = buffers.gather(rx, credit, if self.in_bulk { usize::MAX } else { 1 })?;
                let read = self.read_into(rx, buffers, 0);
                if let Ok(len) = read {
                    self.in_bulk = len == room || len > 4096;
                }
                read
            }
        };
        match read {
            Ok(0) => self.connection.host_stopped_writing(),
            Ok(len) => return Ok(len),
            Err(error) => self.cannot_read(error),
        }
        Ok(0)
    }

    fn send_message(&mut self, rx: &mut Queue, buffers: &mut Buffers) -> Result<usize, Starved> {
        let read = match self.socket.peek(&mut []) {
            Ok(0) if self.host_is_done && self.socket.is_drained() => {
                self.connection.host_stopped_writing();
                Ok(0)
            }
            // An empty message, which Linux's vsock does not carry either; or an end that the
            // socket's next event will confirm.
            Ok(0) => self.socket.receive(&mut []),
            Ok(len) if len > self.connection.longest_message() => Err(Errno::EMSGSIZE),
            Ok(len) if len > self.connection.credit() => {
                self.connection.stall();
                Ok(0)
            }
            Ok(len) if buffers.gather(rx, len, usize::MAX)? == len => {
                self.read_into(rx, buffers, END_OF_MESSAGE)
            }
            // A message cannot be read in parts, and the ring may never hold all of it.
            Ok(len) => {
                buffers.give_back(rx, 0);
                self.staged = io::Cursor::new(vec![0; len]);
                self.socket.receive(self.staged.get_mut()).map(|_| 0)
            }
            Err(error) => Err(error),
        };
        Ok(read
            .inspect_err(|&error| self.cannot_read(error))
            .unwrap_or(0))
    }

    fn send_staged(&mut self, rx: &mut Queue) -> Result<usize, Starved> {
        let credit = self.connection.credit();
        if credit == 0 {
            self.connection.stall();
            return Ok(0);
        }
        let chain = take_buffer(rx)?;
        let rest = self.staged.fill_buf().unwrap_or_default();
        let len = payload_of(&chain).limit(credit).write(rest).unwrap_or(0);
        let mut flags = 0;
        if len == rest.len() {
            (flags, self.staged) = (END_OF_MESSAGE, io::Cursor::default());
        } else {
            self.staged.consume(len);
        }
        complete(rx, chain, self.connection.data(len, flags));
        Ok(len)
    }

    /// Reads once, completes the buffers that got bytes, and gives back the others.
    fn read_into(
        &mut self,
        rx: &mut Queue,
        buffers: &mut Buffers,
        last_flags: u32,
    ) -> Result<usize, Errno> {
        let payloads = buffers
            .chains
            .iter()
            .map(|(chain, len)| payload_of(chain).limit(*len));
        let read = self.socket.receive_into(payloads, &mut buffers.vectors);

        let (mut left, mut filled) = (read.unwrap_or(0), 0);
        while left != 0 {
            let len = &mut buffers.chains[filled].1;
            *len = left.min(*len);
            (left, filled) = (left - *len, filled + 1);
        }
        buffers.give_back(rx, filled);
        for (index, (chain, len)) in buffers.chains.drain(..).enumerate() {
            let flags = if index + 1 == filled { last_flags } else { 0 };
            complete(rx, chain, self.connection.data(len, flags));
        }
        read
    }

    fn cannot_read(&mut self, error: Errno) {
        if error == Errno::EAGAIN {
            self.readable = false;
        } else {
            tracing::debug!("cannot read from {:?}: {error}", self.connection.route());
            self.connection.reset();
        }
    }
}
