//! The control messages of a console with several ports (virtio 1.2, 5.3.6.2).
//!
//! What the driver is owed is a set, not a queue, so no flood of requests can make it grow.

use std::collections::BTreeSet;
use std::io::{self, Write};

use khv_transport::Queue;

use crate::WindowSize;

const RECEIVE_QUEUE: usize = 2;
const TRANSMIT_QUEUE: usize = 3;

const DEVICE_READY: u16 = 0;
const PORT_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const CONSOLE_PORT: u16 = 4;
const RESIZE: u16 = 5;
const PORT_OPEN: u16 = 6;
const PORT_NAME: u16 = 7;

pub(crate) struct Multiport {
    /// Of port 1 and on.
    names: Vec<String>,
    /// A port and an event. For one port, the events' order is also the right one to send them in.
    owed: BTreeSet<(u32, u16)>,
    /// Ports whose input Linux would throw away. A successor knows of none.
    closed: BTreeSet<u32>,
    /// Port 0 has been announced and is not ready yet, so it cannot take a size.
    console_pending: bool,
}

impl Multiport {
    pub(crate) fn new(names: Vec<String>) -> Self {
        Self {
            names,
            owed: BTreeSet::new(),
            closed: BTreeSet::new(),
            console_pending: false,
        }
    }

    pub(crate) fn is_open(&self, port: usize) -> bool {
        !self.closed.contains(&(port as u32))
    }

    /// Hears the driver out, then tells it as much as it has buffers for.
    pub(crate) fn exchange(
        &mut self,
        queues: &mut [Queue],
        resized: bool,
        size: Option<WindowSize>,
    ) -> io::Result<()> {
        let queue = &mut queues[TRANSMIT_QUEUE];
        while let Some(chain) = queue.pop() {
            match chain.reader().read_array() {
                Some(message) => self.hear(message),
                None => tracing::warn!("ignored a control message of under 8 bytes"),
            }
            queue.complete(chain, 0);
        }
        if resized && !self.console_pending {
            self.owed.insert((0, RESIZE));
        }
        if size.is_none() {
            self.owed.remove(&(0, RESIZE));
        }

        let queue = &mut queues[RECEIVE_QUEUE];
        while let Some(&(port, event)) = self.owed.first()
            && let Some(chain) = queue.pop()
        {
            let size = size.unwrap_or_default().to_bytes();
            let payload = match event {
                PORT_NAME => self.names[port as usize - 1].as_bytes(),
                RESIZE => &size,
                _ => &[],
            };
            let message = [
                &port.to_le_bytes()[..],
                &event.to_le_bytes(),
                &[1, 0],
                payload,
            ]
            .concat();
            // Half a message would mislead. It waits for a buffer that is large enough.
            let mut written = 0;
            if chain.writer().len() >= message.len() {
                written = chain.writer().write(&message)?;
                self.owed.pop_first();
            }
            queue.complete(chain, written as u32);
        }
        Ok(())
    }

    fn hear(&mut self, [a, b, c, d, e, f, g, h]: [u8; 8]) {
        let port = u32::from_le_bytes([a, b, c, d]);
        let (event, yes) = (u16::from_le_bytes([e, f]), [g, h] != [0, 0]);
        let ports = 0..=self.names.len() as u32;
        match (event, yes) {
            (DEVICE_READY, true) => {
                self.owed = ports.clone().map(|port| (port, PORT_ADD)).collect();
                self.closed = ports.collect();
                self.console_pending = true;
            }
            (DEVICE_READY, false) => tracing::warn!("the guest's driver failed to start"),
            _ if !ports.contains(&port) => {
                tracing::warn!("ignored control message {event} for port {port}, which is absent");
            }
            // The host's end is always open, since it always takes output.
            (PORT_READY, true) if port == 0 => {
                self.owed
                    .extend([(0, CONSOLE_PORT), (0, RESIZE), (0, PORT_OPEN)]);
                self.console_pending = false;
            }
            (PORT_READY, true) => self.owed.extend([(port, PORT_OPEN), (port, PORT_NAME)]),
            (PORT_READY, false) => tracing::warn!("the guest's driver failed to add port {port}"),
            (PORT_OPEN, true) => _ = self.closed.remove(&port),
            (PORT_OPEN, false) => _ = self.closed.insert(port),
            _ => tracing::warn!("ignored control message {event}, which is unknown"),
        }
    }
}
