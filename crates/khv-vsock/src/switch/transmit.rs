//! The guest's transmit queue.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::path::Path;

use khv_transport::{Chain, Queue};

use super::Switch;
use crate::connection::{Connection, Verdict};
use crate::greeting;
use crate::link::{self, Link, Payload};
use crate::packet::{END_OF_MESSAGE, HOST_CID, Header, Kind, op};
use crate::socket::Socket;

/// With this many answers waiting for receive buffers, the guest's packets wait too
/// (virtio 1.3, 5.10.6.1).
pub(super) const MAX_FAREWELLS: usize = 4096;
const BATCH_BYTES: usize = 128 << 10;

impl Switch {
    pub(super) fn transmit(&mut self, tx: &mut Queue, rx: &mut Queue, most_farewells: usize) {
        while self.farewells.len() < most_farewells
            && let Some(chain) = tx.pop()
        {
            if let Some(chain) = self.take_packet(chain, tx) {
                tx.complete(chain, 0);
            } else if self.batch.bytes == 0 && tx.available() != 0 {
                // A batch has gone out. With its credit the guest can prepare the next meanwhile.
                self.send_credit(self.batch.slot, rx);
            }
        }
        self.send_batch(tx, false);
    }

    fn send_credit(&mut self, slot: u32, rx: &mut Queue) {
        if let Some(link) = self.table.get(slot)
            && link.connection.has_control()
            && link.send_control(rx).is_ok()
        {
            rx.publish();
        }
    }

    /// Returns the chain, unless it has joined the batch.
    fn take_packet(&mut self, chain: Chain, tx: &mut Queue) -> Option<Chain> {
        let mut reader = chain.reader();
        let header = reader.read_array().map(|bytes| Header::from_guest(&bytes));
        let cid = u64::from(self.config.cid());
        let Some(header) = header.filter(|header| header.route.guest.cid == cid) else {
            self.ledger.stats().bad_packets += 1;
            return Some(chain);
        };
        let len = header.len as usize;
        let is_whole = len <= reader.len();
        if !is_whole {
            self.ledger.stats().bad_packets += 1;
        }
        if header.op != op::RW || header.route != self.batch.route {
            self.send_batch(tx, false);
        }
        if header.op == op::REQUEST && is_whole {
            self.take_request(&header);
            return Some(chain);
        }
        let Some((slot, link)) = self.table.find(header.route) else {
            self.farewells.extend(header.refusal());
            return Some(chain);
        };

        match is_whole.then(|| link.connection.receive(&header)) {
            Some(Verdict::Deliver) => {
                let ends_message =
                    link.connection.kind() == Kind::Seqpacket && header.flags & END_OF_MESSAGE != 0;
                let is_stream = link.connection.kind() == Kind::Stream;
                (self.batch.route, self.batch.slot) = (header.route, slot);
                self.batch.payloads.push(Payload { chain, len });
                self.batch.bytes += len;
                if ends_message || (is_stream && self.batch.bytes >= BATCH_BYTES) {
                    self.send_batch(tx, ends_message);
                }
                return None;
            }
            Some(Verdict::Accepted) => link.say(&greeting::acceptance(header.route)),
            Some(Verdict::Nothing) => {}
            None => link.connection.reset(),
        }
        // The packets before a bad one were accepted.
        self.send_batch(tx, false);
        self.settle(slot);
        Some(chain)
    }

    fn send_batch(&mut self, tx: &mut Queue, ends_message: bool) {
        let batch = &mut self.batch;
        if batch.payloads.is_empty() {
            return;
        }
        if let Some(link) = self.table.get(batch.slot) {
            link.deliver(&batch.payloads, ends_message, &mut batch.vectors);
        }
        for payload in batch.payloads.drain(..) {
            tx.complete(payload.chain, 0);
        }
        batch.bytes = 0;
        self.settle(self.batch.slot);
    }

    fn take_request(&mut self, request: &Header) {
        // The guest would not use the route again if it still knew the old connection.
        if let Some((slot, link)) = self.table.find(request.route) {
            link.connection.abandon();
            self.settle(slot);
        }
        match self.dial(request) {
            Ok(link) => {
                self.ledger.stats().attempts += 1;
                let slot = self.table.insert(link);
                self.settle(slot);
            }
            Err(cause) => {
                let far = request.route.far;
                tracing::debug!(
                    "the guest cannot connect to {}:{}: {cause}",
                    far.cid,
                    far.port
                );
                self.ledger.stats().refusals += 1;
                self.farewells.extend(request.refusal());
            }
        }
    }

    fn dial(&mut self, request: &Header) -> Result<Link, Box<dyn Error>> {
        let kind = self
            .kind(request.kind)
            .ok_or("the socket type is unknown")?;
        let path = crate::routes::path_to(&self.config, request.route.far, kind);
        let path = path.ok_or("that CID is not among the peers")?;
        let ticket = self.admit()?;
        let socket = Socket::connect(&self.connector, &path, kind)
            .inspect_err(|error| warn_if_misplaced(&path, error))
            .map_err(|error| format!("{path:?}: {error}"))?;
        let socket = self
            .poller
            .watch(socket, self.table.vacancy(), link::interest())?;
        let connection = Connection::from_guest(request, kind, self.config.buffer_size as u32);
        let mut link = Link::new(connection, socket, ticket);
        match request.route.far.cid {
            HOST_CID => link.connection.host_accepted(),
            _ => link.say(&greeting::call(request.route)),
        }
        Ok(link)
    }
}

/// That nobody listens is no news. Here somebody may, and would never learn why no guest calls.
fn warn_if_misplaced(path: &Path, error: &io::Error) {
    match error.kind() {
        ErrorKind::PermissionDenied => tracing::warn!(
            "the guest is refused at {path:?}: {error}; let the daemon's user or group write to \
             that socket"
        ),
        ErrorKind::NotFound if path.is_symlink() => tracing::warn!(
            "the guest is refused at {path:?}, a link that leads nowhere; if its target exists, \
             show it to the daemon's sandbox, as a unit's BindReadOnlyPaths= does"
        ),
        _ => {}
    }
}
