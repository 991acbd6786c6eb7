//! A virtio entropy device (virtio 1.2, 5.4), fed by `getrandom`.
//!
//! ```
//! use std::sync::Arc;
//!
//! let rng = khv_rng::Rng::new(1 << 20);
//! let device: Arc<dyn khv_transport::Device> = Arc::new(rng.clone());
//! // Hand `device` to a `khv_transport::Runner`. The clone still steers it.
//! rng.set_rate(4096);
//! ```

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use khv_transport::{Activation, Device, Handler, Queue, Wake};
use khv_units::TokenBucket;
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

/// The most that one request gets. The specification lets a device fill part of a buffer.
pub const LARGEST_REQUEST: usize = 4096;

/// The device. Clones share one limit.
#[derive(Clone, Debug)]
pub struct Rng {
    limit: Arc<TokenBucket>,
}

impl Rng {
    /// A device that gives `rate` bytes a second, or any number if that is 0.
    pub fn new(rate: u64) -> Self {
        Self {
            limit: Arc::new(TokenBucket::new(rate)),
        }
    }

    /// The limit in bytes a second, or 0.
    pub fn rate(&self) -> u64 {
        self.limit.rate()
    }

    /// Changes the limit, also while the device runs.
    pub fn set_rate(&self, rate: u64) {
        self.limit.set_rate(rate);
    }
}

impl Device for Rng {
    fn id(&self) -> u32 {
        VIRTIO_ID_RNG
    }

    fn handler(&self, _: &Activation) -> io::Result<Box<dyn Handler>> {
        Ok(Box::new(Filler {
            limit: self.limit.clone(),
            random: [0; LARGEST_REQUEST],
        }))
    }
}

struct Filler {
    limit: Arc<TokenBucket>,
    random: [u8; LARGEST_REQUEST],
}

impl Handler for Filler {
    fn process(&mut self, queues: &mut [Queue], wake: &mut Wake) -> io::Result<()> {
        let queue = &mut queues[0];
        while let Some(chain) = queue.pop() {
            if let Err(wait) = self.limit.ready() {
                queue.unpop(chain);
                wake.at(Instant::now() + wait);
                break;
            }
            // Under a low limit, a little often is better than a page and then minutes of nothing.
            let most = match self.limit.burst() {
                0 => LARGEST_REQUEST,
                burst => burst.min(LARGEST_REQUEST as u64) as usize,
            };
            let random = &mut self.random[..chain.writer().len().min(most)];
            let count = khv_client::sys::random(random)?;
            let written = chain.writer().write(&random[..count])?;
            self.limit.charge(written as u64);
            queue.complete(chain, written as u32);
        }
        Ok(())
    }
}
