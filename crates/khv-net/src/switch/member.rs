//! A port, as the other ports see it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use super::finish::Finisher;
use super::outlet::Outlet;
use super::packet::{Bytes, Packet};
use crate::Traffic;
use crate::header::{HEADER, Offloads};

/// The addresses that a port may send from. None of them may be another port's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sources {
    /// Its own.
    Own,
    /// The first that it uses, until its frontend leaves. QEMU gives its guest an address, and
    /// does not tell the device.
    First,
    /// Any, for a guest that bridges others.
    Any,
}

#[derive(Debug)]
pub(crate) enum Sink {
    /// One for each receive queue.
    Guest(Box<[Outlet]>),
    /// The uplink.
    Tap(OwnedFd),
}

/// Its atomics are relaxed, since each stands alone.
#[derive(Debug)]
pub(crate) struct Member {
    pub(super) sources: Sources,
    pub sink: Sink,
    pub received: Arc<Traffic>,
    /// How many of its addresses the table has learned. For [`Sources::First`], it is 1 once the
    /// port has sent anything.
    pub(super) learned: AtomicUsize,
    pub(super) forged: AtomicU64,
    offloads: AtomicU32,
    plugged: AtomicBool,
    /// A bit for each queue that takes frames. The first always does.
    attached: AtomicU32,
}

impl Member {
    pub fn new(sources: Sources, sink: Sink) -> Self {
        let queues = match &sink {
            Sink::Guest(outlets) => outlets.len(),
            Sink::Tap(_) => 1,
        };
        Self {
            sources,
            sink,
            received: Arc::default(),
            learned: 0.into(),
            forged: 0.into(),
            offloads: 0.into(),
            plugged: true.into(),
            attached: ((1 << queues) - 1).into(),
        }
    }

    pub fn outlets(&self) -> &[Outlet] {
        match &self.sink {
            Sink::Guest(outlets) => outlets,
            Sink::Tap(_) => &[],
        }
    }

    /// The queue that gets a sender's frames. Each sender has a `lane` of its own, and so keeps to
    /// one queue, in which its frames stay in order.
    pub(super) fn queue_for(&self, lane: usize) -> usize {
        let mut attached = self.attached.load(Relaxed) | 1;
        for _ in 0..lane % attached.count_ones() as usize {
            attached &= attached - 1;
        }
        attached.trailing_zeros() as usize
    }

    pub fn attach(&self, pair: usize, attached: bool) {
        let change = |bits: u32| bits & !(1 << pair) | u32::from(attached) << pair;
        self.attached.update(Relaxed, Relaxed, change);
    }

    #[inline]
    pub fn offloads(&self) -> Offloads {
        Offloads(self.offloads.load(Relaxed))
    }

    pub fn set_offloads(&self, offloads: Offloads) {
        self.offloads.store(offloads.0, Relaxed);
    }

    pub(super) fn is_plugged(&self) -> bool {
        self.plugged.load(Relaxed)
    }

    pub fn set_plugged(&self, plugged: bool) {
        self.plugged.store(plugged, Relaxed);
    }

    /// How many frames it has sent from addresses that are not its own.
    pub fn forged(&self) -> u64 {
        self.forged.load(Relaxed)
    }

    /// Whether an address that the table lacks could be behind this port.
    pub(super) fn may_have_more(&self) -> bool {
        match self.sources {
            Sources::Own => false,
            Sources::First => self.learned.load(Relaxed) == 0,
            Sources::Any => true,
        }
    }

    /// Whether `tap`, which never blocks, took the frame. It is put together in `scratch`.
    #[inline(never)]
    pub(super) fn write<B: Bytes>(
        &self,
        tap: &OwnedFd,
        packet: Packet<B>,
        scratch: &mut Vec<u8>,
    ) -> bool {
        scratch.clear();
        let mut header = packet.header();
        if header.adapt(self.offloads()) {
            scratch.extend(header.0);
            packet.append_to(scratch);
            return nix::unistd::write(tap, scratch).is_ok();
        }
        let mut frame = Vec::new();
        packet.append_to(&mut frame);
        scratch.resize(HEADER + frame.len(), 0);
        let Some(mut finisher) = Finisher::new(packet.header(), frame, self.offloads()) else {
            return false;
        };
        while let Some((_, len)) = finisher.next(&mut scratch[HEADER..]) {
            if nix::unistd::write(tap, &scratch[..HEADER + len]).is_err() {
                return false;
            }
        }
        true
    }
}
