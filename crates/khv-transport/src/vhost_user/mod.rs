//! Serving a device to a vhost-user frontend.
//!
//! vhost-user-backend speaks the protocol and keeps the memory table, through `adapter`. What it
//! learns goes into a `session`, which drives the same workers as the other ways in. `relay` stands
//! in front of it, and makes up for what it lacks.

mod adapter;
mod habits;
mod inflight;
mod relay;
mod session;

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use crate::{Device, Ended, Notes, Options, Result, Signal};

/// Serves `device` to the frontend on `stream`, until that closes or `stop` is raised.
///
/// On return all I/O has been drained and the device has been reset, so it can be served to the
/// next frontend. That holds after an error too, which is most often the frontend's.
///
/// No file is opened. A sandbox must allow `AF_UNIX` sockets of type `SOCK_SEQPACKET`.
pub fn serve(
    device: Arc<dyn Device>,
    stream: UnixStream,
    options: &Options,
    stop: &Signal,
) -> Result<Ended> {
    serve_with_notes(device, stream, options, stop, |_| {})
}

/// As [`serve`], for a program that keeps notes of its own beside the device's. `recall` is called
/// after each [`Device::recall`], and no queue starts until it returns.
pub fn serve_with_notes(
    device: Arc<dyn Device>,
    stream: UnixStream,
    options: &Options,
    stop: &Signal,
    recall: impl FnMut(&Notes) + Send + 'static,
) -> Result<Ended> {
    let session = session::Session::new(device, options.clone(), Box::new(recall))?;
    relay::Relay::new(session, stream)?.run(stop)
}
