//! Firecracker's handshake: `CONNECT <port>`, answered with `OK <port>` or by hanging up.
//!
//! Another guest's daemon adds the caller's address: `CONNECT <port> FROM <cid> <port>`.

use nix::errno::Errno;

use crate::packet::{Endpoint, Kind, Route};
use crate::socket::Socket;

const LONGEST_LINE: usize = 64;

/// What a client asks for.
#[derive(Debug, PartialEq, Eq)]
pub struct Call {
    pub port: u32,
    pub from: Option<Endpoint>,
}

impl Call {
    pub fn parse(line: &str) -> Option<Self> {
        let line = line.to_ascii_uppercase();
        let (port, from) = match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            ["CONNECT", port] => (port, None),
            ["CONNECT", port, "FROM", cid, from] => {
                let from = Endpoint {
                    cid: cid.parse().ok()?,
                    port: from.parse().ok()?,
                };
                (port, Some(from))
            }
            _ => return None,
        };
        let port = port.parse().ok()?;
        Some(Self { port, from })
    }
}

/// The line that asks the daemon of the far guest for a connection.
pub fn call(Route { guest, far }: Route) -> String {
    format!("CONNECT {} FROM {} {}\n", far.port, guest.cid, guest.port)
}

pub fn acceptance(route: Route) -> String {
    format!("OK {}\n", route.far.port)
}

pub fn is_acceptance(line: &str) -> bool {
    line.starts_with("OK ")
}

/// A line that may arrive in pieces. Over SEQPACKET it is one message.
#[derive(Debug, Default)]
pub struct Line(Vec<u8>);

impl Line {
    /// Takes what has arrived, and nothing that follows the line. `None` means not yet.
    pub fn read(&mut self, socket: &Socket, kind: Kind) -> Result<Option<String>, &'static str> {
        let mut buffer = [0; LONGEST_LINE];
        while self.0.len() < LONGEST_LINE {
            let room = &mut buffer[self.0.len()..];
            let seen = match socket.peek(room) {
                Err(Errno::EAGAIN) => return Ok(None),
                Ok(0) | Err(_) => return Err("it hung up"),
                Ok(len) if len > room.len() => break,
                Ok(len) => &mut room[..len],
            };
            let end = match kind {
                Kind::Stream => seen.iter().position(|&byte| byte == b'\n').map(|at| at + 1),
                Kind::Seqpacket => Some(seen.len()),
            };
            let len = end.unwrap_or(seen.len());
            if socket.receive(&mut seen[..len]) != Ok(len) {
                return Err("its socket failed");
            }
            self.0.extend(&seen[..len]);
            if end.is_some() {
                return Ok(Some(String::from_utf8_lossy(&self.0).into()));
            }
        }
        Err("its first line is too long")
    }
}
