//! From the guest's transmit queue to the wire.

use std::io::ErrorKind;

use khv_transport::{Interest, Queue, Wake};

use crate::header::{MAX_FRAME, MIN_FRAME, header_len};
use crate::state::State;
use crate::traffic::Batch;
use crate::wire::Port;

pub(crate) struct Transmitter {
    header_len: usize,
}

impl Transmitter {
    pub fn new(features: u64) -> Self {
        Self {
            header_len: header_len(features),
        }
    }

    /// Sends a batch, and says what it needs of the wire to go on.
    pub fn run(&self, state: &State, port: &Port, queue: &mut Queue, wake: &mut Wake) -> Interest {
        let mut batch = Batch::new(&state.transmitted);
        while queue.available() != 0 && batch.admits(wake) {
            let Some(chain) = queue.pop() else { break };
            let len = chain.reader().len().saturating_sub(self.header_len);
            // Linux checks the header against the frame, on its own copy of both.
            let sent = match len {
                MIN_FRAME..=MAX_FRAME if state.is_plugged() => {
                    port.send(chain.reader(), self.header_len)
                }
                MIN_FRAME..=MAX_FRAME => Err(ErrorKind::NetworkDown.into()),
                _ => Err(ErrorKind::InvalidInput.into()),
            };
            match sent {
                Ok(()) => batch.passed(len),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    queue.unpop(chain);
                    return Interest::WRITE;
                }
                Err(error) => {
                    tracing::debug!("dropped a frame of {len} bytes from the guest: {error}");
                    batch.dropped();
                }
            }
            queue.complete(chain, 0);
        }
        if port.flush() {
            Interest::NONE
        } else {
            Interest::WRITE
        }
    }
}
