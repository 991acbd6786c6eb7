//! Finding and opening a console's named port (virtio 1.2, section 5.3.6.2).

use virtio_drivers::transport::Transport;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::error::OpenError;
use super::ring::{BUFFER_SIZE, Ring};
use crate::cpu;
use crate::virtio::slot::Slot;

pub const F_MULTIPORT: u64 = 1 << 1;
/// An offset in the configuration.
const MAX_NR_PORTS: usize = 4;
/// As many as have their queues among a slot's 32.
const MOST_PORTS: u32 = 15;

const DEVICE_READY: u16 = 0;
const PORT_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const PORT_OPEN: u16 = 6;
const PORT_NAME: u16 = 7;

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Message {
    port: u32,
    event: u16,
    value: u16,
}

pub fn transmit_queue(port: u32) -> u16 {
    if port == 0 { 1 } else { 2 * port as u16 + 3 }
}

/// The two queues of control messages.
#[derive(Debug)]
pub struct Control {
    pub receive: Ring,
    pub transmit: Ring,
}

impl Control {
    pub fn new() -> Result<Self, OpenError> {
        Ok(Self {
            receive: Ring::new(2)?,
            transmit: Ring::new(3)?,
        })
    }

    /// Asks a device that has just been started for its ports, and opens the one with this name.
    /// Returns its number. It waits for the daemon, at most until the time `deadline`.
    pub fn open(&mut self, slot: &mut Slot, name: &str, deadline: usize) -> Result<u32, OpenError> {
        let ports = slot.read_config_space(MAX_NR_PORTS).unwrap_or(0u32);
        // Port 0 is the console, which has no name.
        let mut unnamed = ports.min(MOST_PORTS).saturating_sub(1);
        self.receive.fill();
        self.say(slot, 0, DEVICE_READY)?;
        while unnamed != 0 {
            self.receive.notify(slot);
            if cpu::time() > deadline {
                return Err(OpenError::Refused);
            }
            let mut bytes = [0; BUFFER_SIZE];
            let length = self.receive.receive(&mut bytes);
            let length = length.map_err(|_| OpenError::Refused)?.unwrap_or(0);
            let Ok((message, text)) = Message::read_from_prefix(&bytes[..length]) else {
                continue;
            };
            match (message.event, message.port) {
                (PORT_ADD, port @ 1..MOST_PORTS) => self.say(slot, port, PORT_READY)?,
                (PORT_NAME, port @ 1..MOST_PORTS) if text == name.as_bytes() => {
                    return self.say(slot, port, PORT_OPEN).map(|()| port);
                }
                (PORT_NAME, _) => unnamed -= 1,
                _ => {}
            }
        }
        Err(OpenError::NoPort)
    }

    /// An honest device gets fewer messages in all than the ring holds.
    fn say(&mut self, slot: &mut Slot, port: u32, event: u16) -> Result<(), OpenError> {
        if self.transmit.room() == 0 {
            return Err(OpenError::Refused);
        }
        let value = 1;
        self.transmit
            .send(Message { port, event, value }.as_bytes(), &[]);
        self.transmit.notify(slot);
        Ok(())
    }
}
