//! Host clients that have connected, and have yet to say whom they call.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use khv_transport::{Interest, Poller, Wake, Watched};
use nix::errno::Errno;

use crate::greeting::Line;
use crate::link;
use crate::packet::Kind;
use crate::socket::Socket;

/// Tokens below a client's are slots of the table.
const FIRST_CLIENT: u32 = 1 << 31;
const LISTENERS: u32 = FIRST_CLIENT - 1;
/// A flood of clients must leave time for the connections that exist.
const ACCEPTS_AT_ONCE: usize = 64;
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Client {
    pub socket: Watched<Arc<Socket>>,
    pub kind: Kind,
    pub line: Line,
}

/// Clients here do not count as connections, so silent ones keep nobody out.
pub(super) struct Lobby {
    listeners: Vec<(Kind, Watched<Arc<OwnedFd>>)>,
    pub may_accept: bool,
    /// By token, which counts up, so that the oldest is first.
    pub clients: BTreeMap<u32, Client>,
    next_token: u32,
    pub spoke: Vec<u32>,
    pub next_port: u32,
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

    pub fn accept(&mut self, poller: &Poller, limit: usize, wake: &mut Wake) {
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
