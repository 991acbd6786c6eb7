//! Getting data to the root from a loop that must not wait for it.
//!
//! The console and socket drivers of virtio-drivers spin until the device has taken each message, and
//! panic on some bad answers. So this has rings of its own.

mod error;
mod ports;
mod ring;
mod vsock;

use core::fmt::{self, Write};

use virtio_drivers::transport::{DeviceStatus, DeviceType, Transport};

pub use self::error::{OpenError, SendError};
use self::ports::{Control, F_MULTIPORT};
use self::ring::{BUFFER_SIZE, BUFFERS, Ring};
use self::vsock::Listener;
use super::slot::Slot;
use crate::{Machine, cpu};

const F_VERSION_1: u64 = 1 << 32;
/// As long as the firmware waits for a daemon's answer.
const PATIENCE_SECONDS: usize = 5;

/// Sends messages to the root, each whole or not at all, and never waits for it.
///
/// Whatever the daemon does, [`send`](Self::send), `write!` and [`poll`](Self::poll) do a bounded
/// amount of work, raise no interrupt and do not panic. A message that was taken waits in the ring, so
/// it outlasts a restart of the daemon. Making a sender and dropping it do wait for the daemon.
#[derive(Debug)]
pub struct Sender {
    /// First, so that the device is reset before its rings are freed.
    slot: Slot,
    transmit: Ring,
    way: Way,
}

#[derive(Debug)]
enum Way {
    /// The device keeps the queues by which a named port was opened.
    Console {
        _control: Option<Control>,
    },
    Vsock(Listener),
}

impl Sender {
    /// The most bytes in a message.
    pub const LONGEST: usize = 8192;
    /// The most bytes in a message of `write!` or `writeln!`, which is put together on the stack.
    pub const LONGEST_TEXT: usize = 512;

    /// Sends to a console's terminal, which `khv console` shows. With no reader, old output is lost.
    pub fn console(mut slot: Slot) -> Result<Self, OpenError> {
        expect(&slot, DeviceType::Console)?;
        let transmit = Ring::new(ports::transmit_queue(0))?;
        start(&mut slot, 0, [&transmit])?;
        Ok(Self {
            slot,
            transmit,
            way: Way::Console { _control: None },
        })
    }

    /// Sends to a port of `khv-console --port NAME`, which loses nothing that it has taken.
    pub fn port(machine: &Machine, mut slot: Slot, name: &str) -> Result<Self, OpenError> {
        expect(&slot, DeviceType::Console)?;
        let mut open = |transmit: Option<&Ring>| {
            let mut control = Control::new()?;
            let rings = [&control.receive, &control.transmit].into_iter();
            start(&mut slot, F_MULTIPORT, rings.chain(transmit))?;
            let deadline = cpu::time() + PATIENCE_SECONDS * machine.ticks_per_second;
            let port = control.open(&mut slot, name, deadline);
            if port.is_err() || transmit.is_none() {
                slot.set_status(DeviceStatus::empty());
            }
            port.map(|port| (port, control))
        };
        // Only a running device tells its ports' names, and queues are set up before it runs.
        let (port, _) = open(None)?;
        let transmit = Ring::new(ports::transmit_queue(port))?;
        let (_, control) = open(Some(&transmit))?;
        Ok(Self {
            slot,
            transmit,
            way: Way::Console {
                _control: Some(control),
            },
        })
    }

    /// Listens on a vsock port, and sends to the one client that has connected to it.
    pub fn vsock(mut slot: Slot, port: u32) -> Result<Self, OpenError> {
        expect(&slot, DeviceType::Socket)?;
        let transmit = Ring::new(vsock::TRANSMIT_QUEUE)?;
        let receive = Ring::new(vsock::RECEIVE_QUEUE)?;
        start(&mut slot, 0, [&receive, &transmit])?;
        let mut sender = Self {
            slot,
            transmit,
            way: Way::Vsock(Listener::new(receive, port)),
        };
        sender.notify();
        Ok(sender)
    }

    /// Hands a message to the daemon.
    pub fn send(&mut self, message: &[u8]) -> Result<(), SendError> {
        if message.len() > Self::LONGEST {
            return Err(SendError::TooLong);
        }
        let result = self.catch_up().and_then(|()| match &mut self.way {
            Way::Vsock(listener) => listener.send(&mut self.transmit, message),
            Way::Console { .. } => {
                let parts = message.chunks(BUFFER_SIZE);
                if self.transmit.room() < parts.len() {
                    return Err(SendError::Full);
                }
                parts.for_each(|part| self.transmit.send(&[], part));
                Ok(())
            }
        });
        self.notify();
        result
    }

    /// Makes `write!(sender, ...)` and `writeln!` send one message.
    pub fn write_fmt(&mut self, arguments: fmt::Arguments<'_>) -> Result<(), SendError> {
        let mut text = Text([0; _], 0);
        text.write_fmt(arguments).map_err(|_| SendError::TooLong)?;
        self.send(&text.0[..text.1])
    }

    /// Answers a vsock client that connects or leaves. `send` does that too, so call this only if
    /// a client should not have to wait for the next message.
    pub fn poll(&mut self) -> Result<(), SendError> {
        let result = self.catch_up();
        self.notify();
        result
    }

    fn catch_up(&mut self) -> Result<(), SendError> {
        self.transmit.reclaim()?;
        match &mut self.way {
            Way::Vsock(listener) => listener.poll(&mut self.transmit),
            Way::Console { .. } => Ok(()),
        }
    }

    fn notify(&mut self) {
        self.transmit.notify(&mut self.slot);
        if let Way::Vsock(listener) = &mut self.way {
            listener.receive.notify(&mut self.slot);
        }
    }
}

const _: () = assert!(Sender::LONGEST <= BUFFERS * vsock::PAYLOAD);

fn expect(slot: &Slot, wanted: DeviceType) -> Result<(), OpenError> {
    let right = slot.device_type() == wanted;
    right.then_some(()).ok_or(OpenError::WrongDevice)
}

/// Sets the device up (virtio 1.2, section 3.1.1). After a failure it is reset, and has no ring.
fn start<'a>(
    slot: &mut Slot,
    features: u64,
    rings: impl IntoIterator<Item = &'a Ring>,
) -> Result<(), OpenError> {
    let found = DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER;
    let agreed = found | DeviceStatus::FEATURES_OK;
    let set_up = || {
        slot.set_status(DeviceStatus::empty());
        slot.set_status(found);
        let offered = slot.read_device_features();
        if offered & F_VERSION_1 == 0 {
            return Err(OpenError::Refused);
        } else if offered & features != features {
            // A console with no named port does not offer the one feature that is ever asked for.
            return Err(OpenError::NoPort);
        }
        slot.write_driver_features(features | F_VERSION_1);
        slot.set_status(agreed);
        rings.into_iter().try_for_each(|ring| ring.attach(slot))?;
        slot.finish_init();
        let runs = slot.get_status() == agreed | DeviceStatus::DRIVER_OK;
        runs.then_some(()).ok_or(OpenError::Refused)
    };
    let result = set_up();
    result.inspect_err(|_| slot.set_status(DeviceStatus::empty()))
}

struct Text([u8; Sender::LONGEST_TEXT], usize);

impl Write for Text {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.0.get_mut(self.1..self.1 + text.len());
        room.ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.1 += text.len();
        Ok(())
    }
}
