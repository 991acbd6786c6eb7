//! The control messages of a console with several ports (virtio 1.2, 5.3.6.2).
//!
//! What the driver is owed is a set, not a queue, so no flood of requests can make it grow.

use std::collections::BTreeSet;
use std::io::{self, Write};

use khv_transport::{Notes, Queue};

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

/// Holds what is closed and what is owed, since the driver says neither again to a successor.
const NOTE: &str = "console.ports";

pub(crate) struct Multiport {
    /// Of port 1 and on.
    names: Vec<String>,
    /// A port and an event. For one port, the events' order is also the right one to send them in.
    owed: BTreeSet<(u32, u16)>,
    /// Ports whose input Linux would throw away.
    closed: BTreeSet<u32>,
    /// Port 0 has been announced and is not ready yet, so it cannot take a size.
    console_pending: bool,
    notes: Option<Notes>,
    /// What the note says.
    noted: Option<(u128, u32)>,
}

impl Multiport {
    pub(crate) fn new(names: Vec<String>, notes: Option<Notes>, resumed: bool) -> Self {
        let mut this = Self {
            names,
            owed: BTreeSet::new(),
            closed: BTreeSet::new(),
            console_pending: false,
            notes,
            noted: None,
        };
        if resumed {
            this.recall();
        }
        this
    }

    /// The frontend can write the note, so only what `hear` could have made of it is taken.
    fn recall(&mut self) -> Option<()> {
        let note = self.notes.as_ref()?.get(NOTE)?;
        let (owed, closed) = note.split_once(' ')?;
        let owed = u128::from_str_radix(owed, 16).ok()?;
        let closed = u32::from_str_radix(closed, 16).ok()?;
        let ports = 0..=self.names.len() as u32;
        let events = |port| match port {
            0 => &[PORT_ADD, CONSOLE_PORT, RESIZE, PORT_OPEN][..],
            _ => &[PORT_ADD, PORT_OPEN, PORT_NAME],
        };
        let messages = |port| events(port).iter().map(move |&event| (port, event));
        let possible = ports.clone().flat_map(messages);
        self.owed = possible.filter(|it| owed & bit(it) != 0).collect();
        self.closed = ports.filter(|port| closed >> port & 1 != 0).collect();
        Some(())
    }

    fn note(&mut self) {
        let (owed, closed) = (
            self.owed.iter().map(bit).sum(),
            self.closed.iter().map(|port| 1 << port).sum(),
        );
        if let Some(notes) = &self.notes
            && self.noted.replace((owed, closed)) != Some((owed, closed))
        {
            // Without room, a successor takes every port for open, as it does with no notes at all.
            notes.set(NOTE, &format!("{owed:x} {closed:x}"));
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
        self.note();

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
            // Before the note forgets the message, so that a kill cannot lose it.
            queue.publish();
            self.note();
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
            // The host's end is always open: Linux would end a guest's `read` while it was closed.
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

/// Stands for one message in the note. Fifteen ports with eight events each fit.
fn bit(&(port, event): &(u32, u16)) -> u128 {
    1 << (8 * port + u32::from(event))
}
