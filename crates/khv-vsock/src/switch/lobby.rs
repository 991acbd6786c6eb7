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

/// A socket at which host programs connect.
#[derive(Clone, Debug)]
pub struct Listener {
    pub socket: Arc<OwnedFd>,
    pub kind: Kind,
    /// Its clients get ports below 1024.
    pub privileged: bool,
}

pub(super) struct Client {
    pub socket: Watched<Arc<Socket>>,
    pub kind: Kind,
    pub privileged: bool,
    pub line: Line,
}

/// Clients here do not count as connections, so silent ones keep nobody out.
pub(super) struct Lobby {
    listeners: Vec<(Listener, Watched<Arc<OwnedFd>>)>,
    pub may_accept: bool,
    /// By token, which counts up, so that the oldest is first.
    pub clients: BTreeMap<u32, Client>,
    next_token: u32,
    pub spoke: Vec<u32>,
    /// For ordinary clients, and for privileged ones.
    pub next_ports: [u32; 2],
}

impl Lobby {
    pub fn new(listeners: &[Listener], poller: &Poller) -> io::Result<Self> {
        let watch = |listener: &Listener| {
            let interest = Interest::READ | Interest::EDGE;
            let watched = poller.watch(listener.socket.clone(), LISTENERS, interest)?;
            Ok((listener.clone(), watched))
        };
        Ok(Self {
            listeners: listeners.iter().map(watch).collect::<io::Result<_>>()?,
            may_accept: true,
            clients: BTreeMap::new(),
            next_token: 0,
            spoke: Vec::new(),
            // The guest may still have connections on the ports of our predecessor.
            next_ports: [RandomState::new().hash_one(()) as u32; 2],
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
        for (listener, watched) in &self.listeners {
            let outcome = (0..ACCEPTS_AT_ONCE).try_for_each(|_| {
                let socket = Arc::new(Socket::accept(&**watched)?);
                self.next_token = self.next_token.wrapping_add(1);
                let token = FIRST_CLIENT | self.next_token;
                let socket = poller.watch(socket, token, link::interest());
                let client = Client {
                    socket: socket.map_err(|_| Errno::ENOMEM)?,
                    kind: listener.kind,
                    privileged: listener.privileged,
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
