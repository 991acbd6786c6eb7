//! Keeping one frontend's TCP connections from the next.
//!
//! passt cannot be told that its guest has been replaced. It keeps the old guest's connections, and
//! would send their data to the new one. So they are noted here as they open, and cut off.

use std::collections::HashSet;
use std::net::IpAddr;

use super::packet::{Packet, TCP};

const FIN: u8 = 1;
const SYN: u8 = 2;
const RST: u8 = 4;

/// passt's own table holds this many. A guest cannot make ours grow beyond it either.
const MOST: usize = 128 << 10;

/// The peer's address, the peer's port and the guest's port.
type Connection = (IpAddr, u16, u16);

#[derive(Debug, Default)]
pub(super) struct Connections {
    open: HashSet<Connection>,
    /// Those that a frontend left open when it went.
    orphans: HashSet<Connection>,
}

/// A TCP segment's source port, destination port and flags.
fn segment(packet: &Packet) -> Option<(u16, u16, u8)> {
    let (source, destination) = packet.ports(TCP)?;
    Some((source, destination, *packet.payload.get(13)?))
}

impl Connections {
    /// Notes a packet from passt, and says whether the guest may have it.
    pub fn admit(&mut self, packet: &Packet) -> bool {
        let Some((peer, guest, flags)) = segment(packet) else {
            return true;
        };
        let connection = (packet.source, peer, guest);
        if flags & SYN != 0 {
            self.orphans.remove(&connection);
            if self.open.len() + self.orphans.len() < MOST {
                self.open.insert(connection);
            }
        } else if flags & (FIN | RST) != 0 {
            // passt sends no data after either. A new guest answers an orphan's FIN with a reset.
            self.open.remove(&connection);
            self.orphans.remove(&connection);
        }
        !self.orphans.contains(&connection)
    }

    /// Notes a packet from the guest. A reset ends a connection with no word from passt.
    pub fn sent(&mut self, packet: &Packet) {
        if let Some((guest, peer, flags)) = segment(packet)
            && flags & RST != 0
        {
            self.open.remove(&(packet.destination, peer, guest));
        }
    }

    /// Cuts off all that are open. passt resets each when its data goes unanswered.
    pub fn orphan_all(&mut self) {
        self.orphans.extend(self.open.drain());
    }
}
