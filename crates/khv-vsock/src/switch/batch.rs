//! Data that is gathered for one write to a socket.

use crate::link::Payload;
use crate::packet::Route;
use crate::socket::Vectors;

/// Consecutive data packets of one connection, for one system call.
#[derive(Default)]
pub(super) struct Batch {
    pub payloads: Vec<Payload>,
    pub bytes: usize,
    pub route: Route,
    pub slot: u32,
    pub vectors: Vectors,
}
