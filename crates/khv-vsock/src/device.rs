//! The device as the transport sees it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use khv_transport::{Activation, Device, Handler};
use nix::sys::socket::{SockType, getsockopt, sockopt};

use crate::ledger::Ledger;
use crate::packet::{F_SEQPACKET, F_STREAM, Kind};
use crate::socket::Connector;
use crate::switch::{Listener, Switch};
use crate::{Config, Error, Stats};

const DEVICE_ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

/// A vsock device.
#[derive(Debug)]
pub struct Vsock {
    config: Config,
    listeners: Vec<Listener>,
    connector: Connector,
    ledger: Arc<Ledger>,
}

impl Vsock {
    /// A device through which the guest can connect. For the other direction, it needs listeners.
    pub fn new(config: Config) -> Result<Self, Error> {
        config.check()?;
        Ok(Self {
            ledger: Arc::new(Ledger::new(config.max_connections)),
            config,
            listeners: Vec::new(),
            connector: Connector::default(),
        })
    }

    /// Takes host programs' connections from a listening Unix socket, of the stream or the
    /// SEQPACKET type. They become vsock connections of the same type.
    pub fn accept_from(&mut self, listener: impl Into<OwnedFd>) -> io::Result<()> {
        self.add_listener(listener.into(), false)
    }

    /// Like [`accept_from`](Self::accept_from), but these connections come from ports below 1024,
    /// as no other host program's do. A service in the guest can tell by that who may use it.
    pub fn accept_privileged_from(&mut self, listener: impl Into<OwnedFd>) -> io::Result<()> {
        self.add_listener(listener.into(), true)
    }

    fn add_listener(&mut self, listener: OwnedFd, privileged: bool) -> io::Result<()> {
        let kind = match getsockopt(&listener, sockopt::SockType)? {
            SockType::Stream => Kind::Stream,
            SockType::SeqPacket => Kind::Seqpacket,
            _ => {
                return Err(io::Error::other(
                    "a listener must be a stream or SEQPACKET socket",
                ));
            }
        };
        khv_client::sys::set_nonblocking(&listener, true)?;
        self.listeners.push(Listener {
            socket: Arc::new(listener),
            kind,
            privileged,
        });
        Ok(())
    }

    /// Has `connect` connect the device's sockets to their paths, for a process whose sandbox
    /// refuses a plain `connect`. The sockets do not block.
    pub fn connect_with(
        &mut self,
        connect: impl Fn(BorrowedFd<'_>, &Path) -> io::Result<()> + Send + Sync + 'static,
    ) {
        self.connector = Connector(Arc::new(connect));
    }

    /// The device's figures.
    pub fn stats(&self) -> Stats {
        *self.ledger.stats()
    }

    /// Waits for slow host programs to take what the guest sent before the device was reset, until
    /// they have taken nothing for `patience`. Call it before the process exits. Returns how many
    /// bytes are left.
    pub fn wait_for_delivery(&self, patience: Duration) -> usize {
        self.ledger.wait_for_delivery(patience)
    }
}

impl Device for Vsock {
    fn id(&self) -> u32 {
        DEVICE_ID
    }

    fn features(&self) -> u64 {
        F_STREAM | F_SEQPACKET
    }

    /// Receive, transmit and events. QEMU keeps the last for itself.
    fn queue_count(&self) -> u16 {
        3
    }

    fn config(&self) -> Vec<u8> {
        u64::from(self.config.cid()).to_le_bytes().into()
    }

    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
        let switch = Switch::new(
            &self.config,
            &self.listeners,
            &self.connector,
            &self.ledger,
            activation,
        );
        Ok(Box::new(switch?))
    }
}
