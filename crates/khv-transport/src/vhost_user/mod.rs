//! Serving a device to a vhost-user frontend.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use crate::{Device, Ended, Error, Options, Result, Signal};

/// Serves `device` to the frontend on `stream`, until that closes or `stop` is raised.
pub fn serve(
    _device: Arc<dyn Device>,
    _stream: UnixStream,
    _options: &Options,
    _stop: &Signal,
) -> Result<Ended> {
    Err(Error::Protocol("not written yet".into()))
}
