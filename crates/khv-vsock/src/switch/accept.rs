//! Host clients, from their connecting to the end of their first line.

use std::collections::BTreeMap;
use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use khv_transport::{Interest, Poller, Wake, Watched};
use nix::errno::Errno;

use super::Switch;
use crate::connection::Connection;
use crate::greeting::{Call, Line};
use crate::ledger::Place;
use crate::link::{self, Link};
use crate::packet::{Endpoint, HOST_CID, Kind, Route};
use crate::socket::Socket;

/// Tokens below a client's are slots of the table.
const FIRST_CLIENT: u32 = 1 << 31;
const LISTENERS: u32 = FIRST_CLIENT - 1;
/// The host's ports, in the range that Firecracker takes them from.
const PORTS: u32 = 1 << 30;
/// A flood of clients must leave time for the connections that exist.
const ACCEPTS_AT_ONCE: usize = 64;
/// The lobby holds as many clients as there may be connections, and at least this many.
const MIN_LOBBY: usize = 256;
const RETRY_AFTER: Duration = Duration::from_millis(100);

struct Client {
    socket: Watched<Arc<Socket>>,
    kind: Kind,
    line: Line,
}

/// Clients here do not count as connections, so silent ones keep nobody out.
pub(super) struct Lobby {
    listeners: Vec<(Kind, Watched<Arc<OwnedFd>>)>,
    may_accept: bool,
    /// By token, which counts up, so that the oldest is first.
    clients: BTreeMap<u32, Client>,
    next_token: u32,
    spoke: Vec<u32>,
    next_port: u32,
}

impl Lobby {
    pub fn new(listeners: &[(Kind, Arc<OwnedFd>)], poller: &Poller) -> io::Result<Self> {
        let watch = |(kind, listener): &(Kind, Arc<OwnedFd>)| {
            let interest = Interest::READ | Interest::EDGE;
            Ok((*kind, poller.watch(listener.clone(), LISTENERS, interest)?))
        };
        Ok(Self {
            listeners: listeners.iter().map(watch).collect::<io::Result<_>>()?,
            may_accept: true,
            clients: BTreeMap::new(),
            next_token: 0,
            spoke: Vec::new(),
            // The guest may still have connections on the ports of our predecessor.
            next_port: RandomState::new().hash_one(()) as u32,
        })
    }

    pub fn on_event(&mut self, token: u32) {
        match token {
            LISTENERS => self.may_accept = true,
            FIRST_CLIENT.. => self.spoke.push(token),
            _ => {}
        }
    }

    fn accept(&mut self, poller: &Poller, limit: usize, wake: &mut Wake) {
        self.may_accept = false;
        for (kind, listener) in &self.listeners {
            let outcome = (0..ACCEPTS_AT_ONCE).try_for_each(|_| {
                let socket = Arc::new(Socket::accept(&**listener)?);
                self.next_token = self.next_token.wrapping_add(1);
                let token = FIRST_CLIENT | self.next_token;
                let socket = poller.watch(socket, token, link::interest());
                let client = Client {
                    socket: socket.map_err(|_| Errno::ENOMEM)?,
                    kind: *kind,
                    line: Line::default(),
                };
                if self.clients.len() >= limit {
                    self.clients.pop_first();
                }
                self.clients.insert(token, client);
                self.spoke.push(token);
                Ok(())
            });
            match outcome {
                Err(Errno::EAGAIN) => continue,
                Ok(()) | Err(Errno::ECONNABORTED) => wake.again(),
                Err(error) => {
                    tracing::debug!("cannot accept a connection: {error}");
                    // Short of descriptors, the client that has been silent longest gives up its own.
                    match error == Errno::EMFILE && self.clients.len() > self.spoke.len() {
                        true => {
                            self.clients.pop_first();
                            wake.again();
                        }
                        false => wake.at(Instant::now() + RETRY_AFTER),
                    }
                }
            }
            self.may_accept = true;
        }
    }
}

impl Switch {
    pub(super) fn serve_lobby(&mut self, wake: &mut Wake) {
        self.hear_clients();
        if self.lobby.may_accept {
            let limit = self.config.max_connections.max(MIN_LOBBY);
            self.lobby.accept(&self.poller, limit, wake);
            self.hear_clients();
        }
    }

    fn hear_clients(&mut self) {
        for token in std::mem::take(&mut self.lobby.spoke) {
            let Some(mut client) = self.lobby.clients.remove(&token) else {
                continue;
            };
            let outcome = match client.line.read(&client.socket, client.kind) {
                Ok(None) => {
                    self.lobby.clients.insert(token, client);
                    continue;
                }
                Ok(Some(line)) => self.call_guest(&line, client),
                Err(cause) => Err(cause.into()),
            };
            match outcome {
                Ok(()) => self.ledger.stats().attempts += 1,
                Err(cause) => {
                    tracing::debug!("a host client cannot connect: {cause}");
                    self.ledger.stats().refusals += 1;
                }
            }
        }
    }

    fn call_guest(&mut self, line: &str, client: Client) -> Result<(), Box<dyn Error>> {
        let call =
            Call::parse(line).ok_or_else(|| format!("{line:?} is not CONNECT and a port"))?;
        let kind = self
            .kind(client.kind as u16)
            .ok_or("the guest has no SEQPACKET")?;
        let route = self.route(&call)?;
        // It may have left long ago, while it waited to be accepted.
        let ticket = match client.socket.is_closed() {
            true if client.socket.is_drained() => return Err("it hung up".into()),
            true => self.ledger.admit(Place::Departed),
            false => None,
        };
        let ticket = ticket.map_or_else(|| self.admit(), Ok)?;
        // Its events need another token from now on.
        let socket = Arc::clone(&client.socket);
        drop(client);
        let socket = Arc::into_inner(socket).ok_or("its socket is shared")?;
        let socket = self
            .poller
            .watch(socket, self.table.vacancy(), link::interest())?;
        let connection = Connection::from_host(route, kind, self.config.buffer_size as u32);
        let slot = self.table.insert(Link::new(connection, socket, ticket));
        self.settle(slot);
        Ok(())
    }

    fn route(&mut self, call: &Call) -> Result<Route, String> {
        let guest = Endpoint {
            cid: self.config.cid().into(),
            port: call.port,
        };
        if let Some(far) = call.from {
            return match (
                crate::routes::peer(&self.config, far.cid),
                self.table.find(Route { guest, far }),
            ) {
                (None, _) => Err(format!("CID {} is not among the peers", far.cid)),
                (_, Some(_)) => Err(format!("port {} of CID {} is in use", far.port, far.cid)),
                _ => Ok(Route { guest, far }),
            };
        }
        loop {
            self.lobby.next_port = self.lobby.next_port.wrapping_add(1);
            let far = Endpoint {
                cid: HOST_CID,
                port: PORTS + self.lobby.next_port % PORTS,
            };
            if self.table.find(Route { guest, far }).is_none() {
                return Ok(Route { guest, far });
            }
        }
    }
}
