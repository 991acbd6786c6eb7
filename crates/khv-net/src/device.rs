//! The device as its driver sees it: features, configuration space and queues.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use khv_options::library::net::{check_mtu, check_pairs};
use khv_transport::slot::Keepsake;
use khv_transport::{Activation, Device, Handler, Signal};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use crate::control::Control;
use crate::header::{Offloads, bit};
use crate::pair::Pair;
use crate::state::State;
use crate::switched::Switched;
use crate::{MAX_PAIRS, Mac, Result, Traffic, Wire, error};

/// A virtio network device. Each pair of queues has a worker, and so has the control queue.
#[derive(Debug)]
pub struct Net {
    state: Arc<State>,
    mac: Mac,
    pairs: u16,
    /// The number of pairs in the configuration space.
    announced: u16,
    /// The frontend goes by that number, and not by one of its own.
    config_was_read: AtomicBool,
    keepsake: Option<Keepsake>,
}

impl Net {
    /// A device on `wire`. With an `mtu`, the guest is told it, and gets no longer frame.
    /// With none it is told that of the tap or its bridge, whichever is lower.
    pub fn new(wire: Wire, mac: Mac, mtu: Option<u16>) -> Result<Self> {
        check_mtu(mtu)?;
        let pairs = wire.pairs();
        let state = State::new(wire, mtu).map_err(|error| {
            error::cannot("make an eventfd", error, "raise the limit on open files")
        })?;
        Ok(Self {
            state: Arc::new(state),
            mac,
            pairs,
            announced: pairs,
            config_was_read: AtomicBool::new(false),
            keepsake: None,
        })
    }

    /// Serves up to [`MAX_PAIRS`] pairs to a frontend that picks its own number, as QEMU and
    /// cloud-hypervisor do. Those that the wire has no queue for can only transmit.
    ///
    /// The configuration space names only `announced` of them, because Linux sets up every pair
    /// that it finds there, and fills it with buffers.
    pub fn with_spare_pairs(self, announced: u16) -> Result<Self> {
        check_pairs(announced.into())?;
        Ok(Self {
            // A switch's port has a fixed number.
            pairs: self.wire().plug().map_or(MAX_PAIRS, |_| self.pairs),
            announced,
            ..self
        })
    }

    /// Keeps what the driver sets through the control queue where a successor will find it.
    #[must_use]
    pub fn remembering(self, keepsake: Keepsake) -> Self {
        Self {
            keepsake: Some(keepsake),
            ..self
        }
    }

    /// What it is connected to.
    pub fn wire(&self) -> &Wire {
        &self.state.wire
    }

    /// The address that the guest is told.
    pub fn mac(&self) -> Mac {
        self.mac
    }

    /// Frames to the guest.
    pub fn received(&self) -> &Traffic {
        &self.state.received
    }

    /// Frames from the guest.
    pub fn transmitted(&self) -> &Traffic {
        &self.state.transmitted
    }

    /// Whether the guest is told that its link is up.
    pub fn is_link_up(&self) -> bool {
        self.state.refresh_link()
    }

    /// Pulls the cable out, or plugs it in again. While it is out, all frames are dropped.
    pub fn set_plugged(&self, plugged: bool) {
        self.state.set_plugged(plugged);
    }

    /// How many queue pairs get frames.
    pub fn active_pairs(&self) -> usize {
        self.state.active_pairs()
    }

    /// How many pairs a driver with these features counts on.
    fn pairs_with(&self, features: u64) -> u16 {
        match features & bit(VIRTIO_NET_F_MQ) {
            0 => 1,
            _ if self.config_was_read.load(Relaxed) => self.announced,
            _ => self.pairs,
        }
    }

    /// Says that a frontend wants more pairs than there are, and what to do.
    fn pair_shortage(&self, wanted: usize) -> String {
        let pairs = self.pairs;
        let remedy = match wanted <= MAX_PAIRS.into() {
            true => "leave out --queues or raise it, or lower",
            false => "--queues goes no higher, so lower",
        };
        format!(
            "the frontend wants at least {wanted} queue pairs, and the device has {pairs}; \
             {remedy} the frontend's number (QEMU's queues={pairs})"
        )
    }

    /// The control queue follows the last pair that the driver knows of (5.1.2).
    fn control_queue(&self, features: u64) -> Option<u16> {
        (features & bit(VIRTIO_NET_F_CTRL_VQ) != 0).then_some(2 * self.pairs_with(features))
    }
}

impl Device for Net {
    fn id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        let offloads = self.state.wire.offloads();
        let features = [
            (VIRTIO_NET_F_MAC, true),
            (VIRTIO_NET_F_STATUS, true),
            (VIRTIO_NET_F_MRG_RXBUF, true),
            (VIRTIO_NET_F_CTRL_VQ, true),
            // QEMU has a migrated guest announce itself only if the backend offers this.
            (VIRTIO_NET_F_GUEST_ANNOUNCE, true),
            (VIRTIO_NET_F_CTRL_GUEST_OFFLOADS, offloads != Offloads::NONE),
            (VIRTIO_NET_F_MQ, self.pairs > 1),
            (VIRTIO_NET_F_MTU, self.state.mtu().is_some()),
        ];
        let others: u64 = features
            .iter()
            .map(|&(feature, on)| u64::from(on) << feature)
            .sum();
        others | offloads.receive_features() | offloads.transmit_features()
    }

    fn queue_count(&self) -> u16 {
        2 * self.pairs + 1
    }

    fn queue_shortage(&self, wanted: u16) -> Option<String> {
        Some(self.pair_shortage(usize::from(wanted).div_ceil(2)))
    }

    fn serves_disabled(&self, queue: u16) -> bool {
        // The transmit queues.
        queue % 2 == 1
    }

    fn frontend_changed(&self, present: bool) {
        self.config_was_read.store(false, Relaxed);
        if present {
            let frames = self.state.wire.forget_guest();
            self.state.received.count_dropped(frames);
        } else if let Some(plug) = self.state.wire.plug() {
            plug.forget_addresses();
        }
    }

    fn queues_per_worker(&self) -> u16 {
        2
    }

    fn config(&self) -> Vec<u8> {
        let status = if self.is_link_up() {
            VIRTIO_NET_S_LINK_UP as u16
        } else {
            0
        };
        let fields = [status, self.announced, self.state.mtu().unwrap_or(0)].map(u16::to_le_bytes);
        [&self.mac.bytes(), fields.as_flattened()].concat()
    }

    fn config_requested(&self, bytes: Range<usize>) {
        if bytes.contains(&offset_of!(virtio_net_config, max_virtqueue_pairs)) {
            self.config_was_read.store(true, Relaxed);
        }
    }

    fn config_changed(&self) -> Option<&Signal> {
        Some(&self.state.link_changed)
    }

    fn negotiated(&self, features: u64) {
        self.state.negotiated(features);
    }

    fn reset(&self) {
        self.state.negotiated(0);
    }

    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
        let state = self.state.clone();
        if Some(activation.queues.start) == self.control_queue(activation.features) {
            Ok(Box::new(Control::new(
                state,
                self.pairs_with(activation.features),
                self.keepsake.clone(),
                activation,
            )))
        } else if let Some(plug) = self.state.wire.plug()
            && activation.worker < self.state.wire.pairs().into()
        {
            Ok(Box::new(Switched::new(state, plug.clone(), activation)))
        } else if let Some(port) = self.state.wire.port(activation.worker)
            && activation.worker < self.pairs.into()
        {
            Ok(Box::new(Pair::new(state, port, activation)?))
        } else {
            Err(io::Error::other(self.pair_shortage(activation.worker + 1)))
        }
    }
}
