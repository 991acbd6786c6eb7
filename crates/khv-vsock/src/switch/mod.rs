//! The data path: every connection of one guest, between its rings and the host's sockets.

mod accept;
mod batch;
mod handler;
mod lobby;
mod table;
mod transmit;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use khv_transport::{Activation, Event, Poller, Queue, Wake};

use crate::ledger::{Ledger, Place, Ticket};
use crate::link::{self, Buffers, Starved};
use crate::packet::{F_SEQPACKET, Header, Kind};
use crate::recovery::Recovery;
use crate::socket::Connector;
use crate::{Config, linger};
use batch::Batch;
pub use lobby::Listener;
use lobby::Lobby;
use table::Table;

pub struct Switch {
    config: Config,
    has_seqpacket: bool,
    connector: Connector,
    ledger: Arc<Ledger>,
    poller: Poller,
    recovery: Recovery,
    lobby: Lobby,
    table: Table,
    /// Packets that no connection stands behind any more. They go ahead of all others, so that
    /// none can strike a new connection on the same route.
    farewells: VecDeque<Header>,
    batch: Batch,
    buffers: Buffers,
    was_full: bool,
}

impl Switch {
    pub fn new(
        config: &Config,
        listeners: &[Listener],
        connector: &Connector,
        ledger: &Arc<Ledger>,
        activation: &Activation,
    ) -> io::Result<Self> {
        Ok(Self {
            config: config.clone(),
            has_seqpacket: activation.features & F_SEQPACKET != 0,
            connector: connector.clone(),
            ledger: ledger.clone(),
            poller: activation.poller.clone(),
            recovery: Recovery::new(activation.resumed),
            lobby: Lobby::new(listeners, &activation.poller)?,
            table: Table::default(),
            farewells: VecDeque::new(),
            batch: Batch::default(),
            buffers: Buffers::default(),
            was_full: false,
        })
    }

    /// The socket type with this number, if the driver has it.
    fn kind(&self, number: u16) -> Option<Kind> {
        [
            Some(Kind::Stream),
            self.has_seqpacket.then_some(Kind::Seqpacket),
        ]
        .into_iter()
        .flatten()
        .find(|&kind| kind as u16 == number)
    }

    fn admit(&mut self) -> Result<Ticket, &'static str> {
        let limit = self.config.max_connections;
        let ticket = self.ledger.admit(Place::Connection).or_else(|| {
            let now = Instant::now();
            let (slot, link) = self.table.search(|link| link.is_overdue(now))?;
            link.connection.call_off();
            self.settle(slot);
            self.ledger.admit(Place::Connection)
        });
        // Only once, or a guest could fill the log.
        if ticket.is_none() && !std::mem::replace(&mut self.was_full, true) {
            tracing::warn!(
                "refusing connections beyond the limit of {limit}; --max-connections raises it"
            );
        }
        ticket.ok_or("there are too many connections")
    }

    /// Call it after anything has happened to a link.
    fn settle(&mut self, slot: u32) {
        self.farewells.extend(self.table.settle(slot));
    }

    fn on_event(&mut self, event: Event) {
        if let Some(link) = self.table.get(event.token) {
            link.on_event(event);
            self.settle(event.token);
        } else {
            self.lobby.on_event(event.token);
        }
    }

    /// Gives each link that has something for the guest one turn.
    fn feed_guest(&mut self, rx: &mut Queue, wake: &mut Wake) -> Result<(), Starved> {
        self.send_farewells(rx)?;
        for _ in 0..self.table.waiting() {
            let Some((slot, link)) = self.table.next_turn() else {
                break;
            };
            if let Err(starved) = link.feed(rx, &mut self.buffers) {
                self.table.keep_turn(slot);
                return Err(starved);
            }
            self.settle(slot);
        }
        self.send_farewells(rx)?;
        if self.table.waiting() != 0 {
            wake.again();
        }
        Ok(())
    }

    fn send_farewells(&mut self, rx: &mut Queue) -> Result<(), Starved> {
        while let Some(&header) = self.farewells.front() {
            link::put(rx, header)?;
            self.farewells.pop_front();
        }
        Ok(())
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        linger::close(self.table.take_all());
    }
}
