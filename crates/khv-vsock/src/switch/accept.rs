//! Reading each host client's first line, and calling the guest for it.

use std::error::Error;
use std::ops::Range;
use std::sync::Arc;

use khv_transport::Wake;

use super::Switch;
use super::lobby::Client;
use crate::connection::Connection;
use crate::greeting::Call;
use crate::ledger::Place;
use crate::link::{self, Link};
use crate::packet::{Endpoint, HOST_CID, Route};

/// The host's ports, in the range that Firecracker takes them from.
const PORTS: Range<u32> = 1 << 30..1 << 31;
/// Those that Linux lets only a privileged process have.
const PRIVILEGED_PORTS: Range<u32> = 1..1024;
/// The lobby holds as many clients as there may be connections, and at least this many.
const MIN_LOBBY: usize = 256;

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
        let route = self.route(&call, client.privileged)?;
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

    fn route(&mut self, call: &Call, privileged: bool) -> Result<Route, String> {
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
        let ports = if privileged { PRIVILEGED_PORTS } else { PORTS };
        let next = &mut self.lobby.next_ports[usize::from(privileged)];
        for _ in ports.clone() {
            *next = next.wrapping_add(1);
            let far = Endpoint {
                cid: HOST_CID,
                port: ports.start + *next % (ports.end - ports.start),
            };
            if self.table.find(Route { guest, far }).is_none() {
                return Ok(Route { guest, far });
            }
        }
        Err("every port is in use".into())
    }
}
