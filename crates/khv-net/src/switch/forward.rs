//! From one sender to the ports that its frames are for.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use khv_transport::Wake;

use super::fabric::Plug;
use super::member::{Member, Sink};
use super::outlet::Inside;
use super::packet::{Bytes, Packet};
use crate::Mac;
use crate::header::Offloads;
use crate::traffic::Batch;

/// One sending thread's way into the switch.
pub(crate) struct Forwarder {
    plug: Arc<Plug>,
    lane: usize,
    header_len: usize,
    /// The receivers of the present frame.
    targets: Vec<Arc<Member>>,
    /// The ports and queues that have frames which their guests cannot see yet.
    unpublished: Vec<(Arc<Member>, usize)>,
    scratch: Vec<u8>,
}

impl Forwarder {
    pub fn new(plug: Arc<Plug>, pair: usize, header_len: usize) -> Self {
        Self {
            lane: plug.number + pair,
            plug,
            header_len,
            targets: Vec::new(),
            unpublished: Vec::new(),
            scratch: Vec::new(),
        }
    }

    /// Takes `frames`, each with its header, for as long as `batch` admits them.
    /// [`publish`](Self::publish) must follow.
    #[inline]
    pub fn forward<B: Bytes>(
        &mut self,
        frames: &mut impl ExactSizeIterator<Item = B>,
        batch: &mut Batch,
        wake: &mut Wake,
    ) {
        let now = self.plug.switch.now();
        let mut intake = Intake {
            frames,
            batch,
            wake,
            header_len: self.header_len,
            trusted: matches!(self.plug.member.sink, Sink::Tap(_)),
        };
        let mut next = intake.take();
        while let Some(mut packet) = next {
            let addresses = packet.addresses;
            self.targets.clear();
            if !self.plug.route(&addresses.bytes(), now, &mut self.targets) {
                self.refuse(&addresses.bytes()[6..]);
                intake.batch.dropped();
                next = intake.take();
            } else if let [target] = &self.targets[..] {
                // A run of frames between the same two addresses costs one look-up and one lock.
                let mut door = Door::open(target, self.lane, &mut self.unpublished);
                next = loop {
                    door.put(packet, intake.frames.len(), &mut self.scratch);
                    intake.batch.passed(packet.len());
                    match intake.take() {
                        Some(same) if same.addresses == addresses => packet = same,
                        other => break other,
                    }
                };
            } else {
                for target in &self.targets {
                    let mut door = Door::open(target, self.lane, &mut self.unpublished);
                    door.put(packet, 0, &mut self.scratch);
                }
                intake.batch.passed(packet.len());
                next = intake.take();
            }
        }
        self.targets.clear();
    }

    /// Shows the receivers their frames, with one interrupt each at most.
    pub fn publish(&mut self) {
        for (member, queue) in self.unpublished.drain(..) {
            member.outlets()[queue].publish();
        }
    }

    #[cold]
    fn refuse(&self, source: &[u8]) {
        if self.plug.member.forged.fetch_add(1, Relaxed) == 0 {
            let source = Mac::from(std::array::from_fn(|i| source[i]));
            tracing::warn!(
                "dropping a port's frames from {source}, which is not its address; \
                 give each guest an address of its own, and its port the same --mac, or --any-mac"
            );
        }
    }
}

/// A sender's frames, as its limits admit them.
struct Intake<'a, 'b, I> {
    frames: &'a mut I,
    batch: &'a mut Batch<'b>,
    wake: &'a mut Wake,
    header_len: usize,
    trusted: bool,
}

impl<B: Bytes, I: ExactSizeIterator<Item = B>> Intake<'_, '_, I> {
    /// The next that is sound.
    #[inline(always)]
    fn take(&mut self) -> Option<Packet<B>> {
        while self.frames.len() != 0 && self.batch.admits(self.wake) {
            match Packet::read(self.frames.next()?, self.header_len, self.trusted) {
                Ok(packet) => return Some(packet),
                Err(reason) => malformed(self.batch, reason),
            }
        }
        None
    }
}

#[cold]
fn malformed(batch: &mut Batch, reason: &str) {
    tracing::debug!("dropped a frame from a port: {reason}");
    batch.dropped();
}

/// One receiver, while a sender has it.
struct Door<'a> {
    member: &'a Member,
    /// `None` for the uplink.
    inside: Option<MutexGuard<'a, Inside>>,
    /// `None` while its link is down.
    offloads: Option<Offloads>,
    batch: Batch<'a>,
}

impl<'a> Door<'a> {
    #[inline]
    fn open(
        member: &'a Arc<Member>,
        lane: usize,
        unpublished: &mut Vec<(Arc<Member>, usize)>,
    ) -> Self {
        let queue = member.queue_for(lane);
        let outlet = member.outlets().get(queue);
        let is_this = |(other, its): &(_, _)| Arc::ptr_eq(other, member) && *its == queue;
        if outlet.is_some() && !unpublished.iter().any(is_this) {
            unpublished.push((member.clone(), queue));
        }
        Self {
            member,
            inside: outlet.map(|outlet| outlet.enter()),
            offloads: member.is_plugged().then(|| member.offloads()),
            batch: Batch::new(&member.received),
        }
    }

    #[inline(always)]
    fn put<B: Bytes>(&mut self, packet: Packet<B>, coming: usize, scratch: &mut Vec<u8>) {
        let member = self.member;
        match (&mut self.inside, self.offloads, &member.sink) {
            (Some(inside), Some(offloads), _) => {
                if member.received.ready().is_ok() && inside.put(packet, offloads, coming) {
                    self.batch.passed(packet.len());
                } else if !inside.leave(packet) {
                    self.batch.overflowed();
                }
            }
            (_, _, Sink::Tap(tap)) if member.write(tap, packet, scratch) => {
                self.batch.passed(packet.len());
            }
            _ => self.batch.overflowed(),
        }
    }
}
