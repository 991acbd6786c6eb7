//! What a device's workers share. The data path reads only atomics. They are relaxed: each
//! stands alone, and the rings order a change before the frames that a driver sends after it.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use khv_transport::Signal;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MTU;

use crate::header::{Offloads, bit, header_len};
use crate::lock::lock;
use crate::{Traffic, Wire};

#[derive(Debug)]
pub(crate) struct State {
    pub wire: Wire,
    /// The MTU that the user has chosen.
    chosen_mtu: Option<u16>,
    pub received: Arc<Traffic>,
    pub transmitted: Traffic,
    pub link_changed: Signal,
    offloads: AtomicU32,
    plugged: AtomicBool,
    link_up: Mutex<bool>,
    /// The MTU of the present driver, under which it must not change (virtio 1.3, 5.1.4.1).
    promised_mtu: Mutex<Option<u16>>,
    steering: Mutex<Steering>,
}

/// Which pairs get frames, as a bit for each. Any that went to another would wait for ever.
#[derive(Debug)]
struct Steering {
    /// Their receive queues run. A vhost-user frontend steers by this alone.
    running: u64,
    /// The driver has asked for them through the control queue.
    allowed: u64,
    /// The wire sends them frames.
    attached: u64,
}

fn first(pairs: u16) -> u64 {
    u64::MAX >> (64 - pairs)
}

impl State {
    pub fn new(wire: Wire, mtu: Option<u16>) -> io::Result<Self> {
        let all = first(wire.pairs());
        let state = Self {
            chosen_mtu: mtu,
            received: wire.received(),
            transmitted: Traffic::default(),
            link_changed: Signal::new()?,
            offloads: AtomicU32::new(0),
            plugged: AtomicBool::new(true),
            link_up: Mutex::new(wire.is_up()),
            promised_mtu: Mutex::new(None),
            steering: Mutex::new(Steering {
                running: 0,
                allowed: all,
                attached: all,
            }),
            wire,
        };
        state.negotiated(0);
        // An inherited descriptor may hold frames for whoever had it before.
        state.wire.discard();
        Ok(state)
    }

    pub fn negotiated(&self, features: u64) {
        warn(
            "set the header's size",
            self.wire.set_header_len(header_len(features)),
        );
        self.set_offloads(Offloads::from_features(features));
        self.allow_pairs(self.wire.pairs());
        let mtu = self.present_mtu();
        *lock(&self.promised_mtu) = mtu.filter(|_| features != 0);
    }

    /// The MTU to tell the guest. It follows the tap's while there is no driver.
    pub fn mtu(&self) -> Option<u16> {
        let promised = *lock(&self.promised_mtu);
        promised.or_else(|| self.present_mtu())
    }

    fn present_mtu(&self) -> Option<u16> {
        self.refresh_link();
        self.chosen_mtu
            .or(self.wire.mtus().map(|mtus| mtus.network))
    }

    /// The MTU above which a driver with these `features` gets no frame.
    pub fn enforced_mtu(&self, features: u64) -> Option<u16> {
        if self.chosen_mtu.is_some() || features & bit(VIRTIO_NET_F_MTU) == 0 {
            return self.chosen_mtu;
        }
        // QEMU tells its guest a number of its own, which can be anything that the tap carries.
        self.refresh_link();
        self.mtu().max(self.wire.mtus().map(|mtus| mtus.tap))
    }

    #[inline]
    pub fn offloads(&self) -> Offloads {
        Offloads(self.offloads.load(Relaxed))
    }

    pub fn set_offloads(&self, offloads: Offloads) {
        // The tap takes a machine-wide lock for this, which a guest should not get to hold at will.
        if self.offloads.swap(offloads.0, Relaxed) != offloads.0 {
            warn("set the offloads", self.wire.set_offloads(offloads));
        }
    }

    pub fn allow_pairs(&self, pairs: u16) {
        self.steer(|steering| steering.allowed = first(pairs));
    }

    pub fn set_running(&self, pair: usize, running: bool) {
        self.steer(|steering| {
            steering.running = steering.running & !(1 << pair) | u64::from(running) << pair
        });
    }

    pub fn active_pairs(&self) -> usize {
        lock(&self.steering).attached.count_ones() as usize
    }

    fn steer(&self, change: impl FnOnce(&mut Steering)) {
        let mut steering = lock(&self.steering);
        change(&mut steering);
        // The first pair always stays, so that frames have somewhere to wait.
        let wanted = steering.running & steering.allowed & first(self.wire.pairs()) | 1;
        for pair in (0..64).filter(|pair| (wanted ^ steering.attached) >> pair & 1 != 0) {
            warn(
                "change the queues",
                self.wire.attach(pair, wanted >> pair & 1 != 0),
            );
        }
        steering.attached = wanted;
    }

    #[inline]
    pub fn is_plugged(&self) -> bool {
        self.plugged.load(Relaxed)
    }

    pub fn set_plugged(&self, plugged: bool) {
        // With no buffers or under a limit, frames that met the link down are still waiting.
        if plugged && !self.is_plugged() {
            self.received.count_dropped(self.wire.discard());
        }
        self.plugged.store(plugged, Relaxed);
        self.wire.set_plugged(plugged);
        self.refresh_link();
    }

    /// Says whether the link is up, and tells the driver if that is news.
    pub fn refresh_link(&self) -> bool {
        let mut known = lock(&self.link_up);
        let up = self.wire.is_up() && self.is_plugged();
        if std::mem::replace(&mut *known, up) != up {
            tracing::info!("the link is {}", if up { "up" } else { "down" });
            self.link_changed.raise();
        }
        up
    }
}

/// These fail only once the tap is gone, and then the guest sees its link go down.
fn warn(action: &str, result: io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("cannot {action} of the tap: {error}");
    }
}
