//! From the guest's transmit queue to the wire.

use std::collections::VecDeque;
use std::hint::black_box;
use std::io::ErrorKind;

use khv_transport::{Chain, Interest, Queue, Wake};

use crate::header::{MAX_FRAME, MIN_FRAME, header_len};
use crate::state::State;
use crate::traffic::Batch;
use crate::wire::Port;

/// How far ahead of the wire frames are taken from the queue.
const AHEAD_FRAMES: usize = 32;
const AHEAD_BYTES: usize = 32 << 10;
const CACHE_LINE: usize = 64;

/// Drops the frames that the guest has sent.
pub(crate) fn discard(state: &State, queue: &mut Queue) {
    while let Some(chain) = queue.pop() {
        state.transmitted.count_dropped(1);
        queue.complete(chain, 0);
    }
}

pub(crate) struct Transmitter {
    header_len: usize,
    /// The next frames. They are held only for the length of a batch.
    ahead: VecDeque<Chain>,
}

impl Transmitter {
    pub fn new(features: u64) -> Self {
        Self {
            header_len: header_len(features),
            ahead: VecDeque::new(),
        }
    }

    /// Sends a batch, and says what it needs of the wire to go on.
    pub fn run(
        &mut self,
        state: &State,
        port: &Port,
        queue: &mut Queue,
        wake: &mut Wake,
    ) -> Interest {
        // vhost-user, "Ring states": a started ring that is disabled has its frames discarded.
        if !queue.is_enabled() {
            discard(state, queue);
        }
        let interest = self.send(state, port, queue, wake);
        self.ahead
            .drain(..)
            .rev()
            .for_each(|chain| queue.unpop(chain));
        interest
    }

    /// A small frame is still in the cache of the CPU that wrote it. Touching several in a row
    /// lets those misses overlap, where each system call would wait for its own.
    #[inline]
    fn next(&mut self, queue: &mut Queue) -> Option<Chain> {
        if self.ahead.is_empty() {
            let mut bytes = 0;
            while self.ahead.len() < AHEAD_FRAMES
                && bytes < AHEAD_BYTES
                && let Some(chain) = queue.pop()
            {
                bytes += chain.reader().len();
                self.ahead.push_back(chain);
            }
            for chain in &self.ahead {
                for offset in [0, CACHE_LINE] {
                    black_box(chain.reader().skip(offset).read_array::<1>());
                }
            }
        }
        self.ahead.pop_front()
    }

    fn send(&mut self, state: &State, port: &Port, queue: &mut Queue, wake: &mut Wake) -> Interest {
        let mut batch = Batch::new(&state.transmitted);
        while self.ahead.len() + queue.available() != 0 && batch.admits(wake) {
            let Some(chain) = self.next(queue) else { break };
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
                    self.ahead.push_front(chain);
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
