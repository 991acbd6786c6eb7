//! A device for the targets that are about its transport.

use std::io;
use std::sync::Mutex;

use khv_transport::{Activation, Device, Handler, Queue, Wake};

/// Completes every request of its three queues, and keeps what is written to its configuration.
#[derive(Default)]
pub struct Sink(Mutex<[u8; 8]>);

impl Device for Sink {
    fn id(&self) -> u32 {
        1
    }

    fn features(&self) -> u64 {
        3
    }

    fn queue_count(&self) -> u16 {
        3
    }

    fn queues_per_worker(&self) -> u16 {
        2
    }

    fn config(&self) -> Vec<u8> {
        self.0.lock().unwrap().to_vec()
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        let mut config = self.0.lock().unwrap();
        let bytes = config.iter_mut().skip(offset).zip(data);
        bytes.for_each(|(byte, new)| *byte = *new);
    }

    fn reset(&self) {
        *self.0.lock().unwrap() = [0; 8];
    }

    fn handler(&self, _: &Activation) -> io::Result<Box<dyn Handler>> {
        Ok(Box::new(Self::default()))
    }
}

impl Handler for Sink {
    fn process(&mut self, queues: &mut [Queue], _: &mut Wake) -> io::Result<()> {
        for queue in queues {
            while let Some(chain) = queue.pop() {
                chain.writer().limit(8).fill(0);
                queue.complete(chain, 0);
            }
        }
        Ok(())
    }
}
