//! A vsock stream that only sends, to one client at a time (virtio 1.2, section 5.10).

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::error::SendError;
use super::ring::{BUFFER_SIZE, Ring};

pub const RECEIVE_QUEUE: u16 = 0;
pub const TRANSMIT_QUEUE: u16 = 1;
/// The most of a message that one buffer takes.
pub const PAYLOAD: usize = BUFFER_SIZE - size_of::<Header>();
/// Bounds a call's time, however fast the root sends.
const PACKETS_PER_CALL: usize = 4;

const STREAM: u16 = 1;
const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const SHUTDOWN: u16 = 4;
const DATA: u16 = 5;
const CREDIT_UPDATE: u16 = 6;
const CREDIT_REQUEST: u16 = 7;
const RECEIVES_NO_MORE: u32 = 1;

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C, packed)]
struct Header {
    source: u64,
    destination: u64,
    source_port: u32,
    destination_port: u32,
    length: u32,
    kind: u16,
    operation: u16,
    flags: u32,
    buffer: u32,
    forwarded: u32,
}

impl Header {
    fn route(self) -> (u64, u32, u32) {
        (self.source, self.source_port, self.destination_port)
    }

    /// Sends a packet back to where this came from. It grants no credit, so no data comes in.
    fn reply(self, transmit: &mut Ring, operation: u16, payload: &[u8]) {
        let header = Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            length: payload.len() as u32,
            kind: self.kind,
            operation,
            ..Self::new_zeroed()
        };
        transmit.send(header.as_bytes(), payload);
    }
}

#[derive(Debug)]
pub struct Listener {
    pub receive: Ring,
    port: u32,
    /// The client's latest packet, which has its address and its credit.
    client: Option<Header>,
    sent: u32,
}

impl Listener {
    pub fn new(mut receive: Ring, port: u32) -> Self {
        receive.fill();
        Self {
            receive,
            port,
            client: None,
            sent: 0,
        }
    }

    /// Deals with a few of the root's packets, while there is room for their answers.
    pub fn poll(&mut self, transmit: &mut Ring) -> Result<(), SendError> {
        for _ in 0..PACKETS_PER_CALL.min(transmit.room()) {
            let mut packet = Header::new_zeroed();
            let Some(length) = self.receive.receive(packet.as_mut_bytes())? else {
                break;
            };
            if length == size_of::<Header>()
                && let Some(operation) = self.answer(packet)
            {
                packet.reply(transmit, operation, &[]);
            }
        }
        Ok(())
    }

    pub fn send(&mut self, transmit: &mut Ring, message: &[u8]) -> Result<(), SendError> {
        let client = self.client.ok_or(SendError::NotConnected)?;
        let parts = message.chunks(PAYLOAD);
        if transmit.room() < parts.len() {
            return Err(SendError::Full);
        }
        let unread = self.sent.wrapping_sub(client.forwarded);
        if (client.buffer.saturating_sub(unread) as usize) < message.len() {
            // If its daemon has been restarted, the answer is a reset.
            client.reply(transmit, CREDIT_REQUEST, &[]);
            return Err(SendError::Full);
        }
        self.sent = self.sent.wrapping_add(message.len() as u32);
        parts.for_each(|part| client.reply(transmit, DATA, part));
        Ok(())
    }

    fn answer(&mut self, packet: Header) -> Option<u16> {
        let wanted = packet.destination_port == self.port && packet.kind == STREAM;
        if packet.operation == REQUEST && wanted && self.client.is_none() {
            (self.client, self.sent) = (Some(packet), 0);
            return Some(RESPONSE);
        }
        if self.client.map(Header::route) == Some(packet.route()) {
            self.client = Some(packet);
            match packet.operation {
                CREDIT_REQUEST => return Some(CREDIT_UPDATE),
                CREDIT_UPDATE => return None,
                SHUTDOWN if packet.flags & RECEIVES_NO_MORE == 0 => return None,
                _ => self.client = None,
            }
        }
        (packet.operation != RESET).then_some(RESET)
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::collections::BTreeMap;
    use std::{format, vec};

    use super::super::ring::BUFFERS;
    use super::*;
    use crate::virtio::dma::Dma;

    #[test]
    fn whatever_a_daemon_writes_each_call_returns_and_every_outcome_is_an_ordinary_one() {
        let memory = vec![0u8; 1 << 20].leak().as_mut_ptr_range();
        let start = (memory.start as usize).next_multiple_of(4096);
        // SAFETY: the memory is leaked, and no other test uses `Dma`.
        unsafe { Dma::adopt(start..memory.end as usize, false) };
        let mut state = 1u64;
        let mut roll = |limit: u32| {
            state = state.wrapping_mul(6_364_136_223_846_793_005) + 1;
            // Now and then, anything at all.
            (state >> 32) as u32 % if state >> 24 & 0xff == 0 { !0 } else { limit }
        };
        let mut outcomes = BTreeMap::new();
        for _ in 0..500 {
            let mut transmit = Ring::new(TRANSMIT_QUEUE).unwrap();
            let mut listener = Listener::new(Ring::new(RECEIVE_QUEUE).unwrap(), 0);
            for _ in 0..100 {
                let packet = Header {
                    destination_port: roll(2),
                    kind: STREAM,
                    operation: roll(8) as u16,
                    flags: roll(4),
                    buffer: roll(8000),
                    forwarded: listener.sent.wrapping_sub(roll(4000)),
                    ..Header::new_zeroed()
                };
                let buffer = roll(BUFFERS as u32);
                let length = [roll(600), size_of::<Header>() as u32][(roll(4) != 0) as usize];
                listener.receive.complete(buffer, length, packet.as_bytes());
                if transmit.room() < BUFFERS / 2 && roll(2) == 0 {
                    transmit.complete(roll(BUFFERS as u32 / 2), roll(1), &[]);
                }
                let message = &[7; 2000][..roll(2000) as usize % 2000];
                let outcome = (transmit.reclaim())
                    .and_then(|()| listener.poll(&mut transmit))
                    .and_then(|()| listener.send(&mut transmit, message));
                *outcomes.entry(format!("{outcome:?}")).or_insert(0) += 1;
            }
        }
        let expected = ["Err(Broken)", "Err(Full)", "Err(NotConnected)", "Ok(())"];
        assert!(outcomes.keys().eq(expected), "{outcomes:?}");
        assert!(outcomes.values().all(|&count| count > 100), "{outcomes:?}");
    }
}
