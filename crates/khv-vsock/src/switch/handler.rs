//! The order in which a worker serves the queues and the sockets.

use std::io;

use khv_transport::{Handler, MAX_QUEUE_SIZE, Queue, Wake};

use super::Switch;
use super::transmit::MAX_FAREWELLS;
use crate::linger;

impl Handler for Switch {
    fn process(&mut self, queues: &mut [Queue], wake: &mut Wake) -> io::Result<()> {
        let [rx, tx, events] = queues else {
            return Err(io::Error::other("a vsock device has three queues"));
        };
        // First, while no slot that an event names can have been given to another socket.
        for &event in wake.events() {
            self.on_event(event);
        }
        if self.recovery.announce(events) {
            linger::close(self.table.take_all());
        }
        if self.recovery.is_waiting(events, wake) {
            return Ok(());
        }
        self.serve_lobby(wake);
        self.transmit(tx, rx, MAX_FAREWELLS);
        // If it is starved, the guest's next buffer wakes us.
        let _ = self.feed_guest(rx, wake);
        Ok(())
    }

    // The guest may never post the buffers that its last packets were waiting for.
    fn drain(&mut self, queues: &mut [Queue]) {
        if let [rx, tx, _] = queues
            && !self.recovery.is_pending()
        {
            self.transmit(tx, rx, MAX_FAREWELLS + usize::from(MAX_QUEUE_SIZE));
        }
    }
}
