//! The worker of one pair of queues, for a device that is a port of a switch.

use std::io;
use std::sync::Arc;

use khv_transport::{Activation, Chain, Handler, Queue, Wake, Waker, Writer};
use nix::errno::Errno;

use crate::header::header_len;
use crate::receive::Receiver;
use crate::state::State;
use crate::switch::{Finisher, Forwarder, Loan, Member, Outlet, Plug};
use crate::traffic::Batch;
use crate::transmit::discard;
use crate::wire::{Frame, Inlet, Source};

pub(crate) struct Switched {
    state: Arc<State>,
    inbox: Inbox,
    waker: Waker,
    /// Delivers the frames that senders could not.
    receiver: Receiver,
    /// Senders have the receive queue.
    lent: bool,
    forwarder: Forwarder,
    /// The frames of the present batch.
    sending: Vec<Chain>,
}

/// The frames that wait for one receive queue.
struct Inbox {
    member: Arc<Member>,
    pair: usize,
    /// A frame of which the guest has had some segments.
    unfinished: Option<Finisher>,
}

impl Inbox {
    fn outlet(&self) -> &Outlet {
        &self.member.outlets()[self.pair]
    }
}

impl Source for Inbox {
    fn has_frame(&self) -> bool {
        self.unfinished.is_some() || self.outlet().has_frame()
    }

    fn receive<'a>(
        &mut self,
        inlet: &mut Inlet,
        _: usize,
        _: impl Iterator<Item = Writer<'a>>,
    ) -> io::Result<Frame> {
        let mut finisher = match self.unfinished.take() {
            Some(finisher) => finisher,
            None => {
                let (header, frame) = self.outlet().take().ok_or(Errno::EAGAIN)?;
                Finisher::new(header, frame, self.member.offloads()).ok_or(Errno::EINVAL)?
            }
        };
        let (header, len) = finisher.next(&mut inlet.spill).ok_or(Errno::EINVAL)?;
        self.unfinished = Some(finisher).filter(|it| !it.is_done());
        Ok(Frame {
            header,
            len,
            in_place: 0,
        })
    }
}

impl Switched {
    pub fn new(state: Arc<State>, plug: Arc<Plug>, activation: &Activation) -> Self {
        let (pair, features) = (activation.worker, activation.features);
        Self {
            inbox: Inbox {
                member: plug.member.clone(),
                pair,
                unfinished: None,
            },
            waker: activation.waker.clone(),
            receiver: Receiver::new(&state, pair, features),
            lent: false,
            forwarder: Forwarder::new(plug, pair, header_len(features)),
            sending: Vec::new(),
            state,
        }
    }

    fn transmit(&mut self, queue: &mut Queue, wake: &mut Wake) {
        if !queue.is_enabled() || !self.state.is_plugged() {
            return discard(&self.state, queue);
        }
        let mut batch = Batch::new(&self.state.transmitted);
        if queue.available() == 0 || !batch.admits(wake) {
            return;
        }
        // The frames are in the cache of the CPU that wrote them, and this lets the misses overlap.
        queue.prefetch(Batch::FRAMES as usize);
        while self.sending.len() < Batch::FRAMES as usize
            && let Some(chain) = queue.pop()
        {
            chain.reader().prefetch();
            self.sending.push(chain);
        }
        let mut frames = self.sending.iter();
        self.forwarder.forward(&mut frames, &mut batch, wake);
        let sent = self.sending.len() - frames.len();
        self.forwarder.publish();
        let unsent = self.sending.drain(sent..).rev();
        unsent.for_each(|chain| queue.unpop(chain));
        let sent = self.sending.drain(..);
        sent.for_each(|chain| queue.complete(chain, 0));
    }

    fn set_running(&mut self, running: bool) {
        let outlet = self.inbox.outlet();
        outlet.set_worker(running.then(|| self.waker.clone()));
        if !running {
            let frames = outlet.discard() + u64::from(self.inbox.unfinished.take().is_some());
            self.state.received.count_dropped(frames);
            self.receiver.abandon(&self.state);
        }
        self.state.set_running(self.inbox.pair, running);
    }
}

impl Handler for Switched {
    fn process(&mut self, queues: &mut [Queue], wake: &mut Wake) -> io::Result<()> {
        let [receive, transmit] = queues else {
            unreachable!("a worker has two queues");
        };
        self.transmit(transmit, wake);
        if !self.lent && (self.receiver.is_waiting() || self.inbox.has_frame()) {
            transmit.publish();
            // A sender wakes this worker when it leaves a frame, so there is nothing to watch.
            (self.receiver).run(&self.state, &mut self.inbox, true, receive, wake)?;
        }
        Ok(())
    }

    fn lend(&mut self, queues: &mut [Queue]) {
        if !self.lent && !self.receiver.is_waiting() && self.inbox.unfinished.is_none() {
            let loan = || Loan::new(&mut queues[0], self.receiver.shape());
            self.lent = self.inbox.outlet().lend(loan);
        }
    }

    fn reclaim(&mut self, queues: &mut [Queue]) {
        if std::mem::take(&mut self.lent) {
            self.inbox.outlet().reclaim(&mut queues[0]);
        }
    }

    fn queues_changed(&mut self, queues: &mut [Queue]) {
        self.set_running(queues[0].is_running());
    }
}

impl Drop for Switched {
    fn drop(&mut self) {
        self.set_running(false);
    }
}
