//! The worker of one receive queue and its transmit queue.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use khv_transport::{Activation, Handler, Interest, Queue, Wake, Watched};

use crate::receive::Receiver;
use crate::state::State;
use crate::transmit::Transmitter;
use crate::wire::Port;

const WIRE: u32 = 0;
const LINK: u32 = 1;

pub(crate) struct Pair {
    state: Arc<State>,
    number: usize,
    port: Watched<Port>,
    /// The first pair also listens for news of the link.
    _link: Option<Watched<OwnedFd>>,
    receiver: Receiver,
    transmitter: Transmitter,
}

impl Pair {
    pub fn new(state: Arc<State>, port: Port, activation: &Activation) -> io::Result<Self> {
        let (number, poller) = (activation.worker, &activation.poller);
        let link = state
            .wire
            .link_events()
            .filter(|_| number == 0)
            .map(|(fd, interest)| {
                poller.watch_asleep(fd.try_clone_to_owned()?, LINK, interest | Interest::EDGE)
            });
        Ok(Self {
            number,
            port: poller.watch(port, WIRE, Interest::NONE)?,
            _link: link.transpose()?,
            receiver: Receiver::new(&state, number, activation.features),
            transmitter: Transmitter::new(activation.features),
            state,
        })
    }
}

impl Handler for Pair {
    fn process(&mut self, queues: &mut [Queue], wake: &mut Wake) -> io::Result<()> {
        let [receive, transmit] = queues else {
            unreachable!("a worker has two queues");
        };
        if wake.is_ready(LINK) {
            self.state.refresh_link();
        }
        // Each direction asks for the wire only while nothing else holds it up, so that frames
        // which must wait cost no CPU time.
        let write = self
            .transmitter
            .run(&self.state, &self.port, transmit, wake);
        transmit.publish();
        let ready = wake.is_ready(WIRE);
        let read = self
            .receiver
            .run(&self.state, &mut *self.port, ready, receive, wake)?;
        self.port.set_interest(read | write)
    }

    fn queues_changed(&mut self, queues: &mut [Queue]) {
        let running = queues[0].is_running();
        if !running {
            self.receiver.abandon(&self.state);
        }
        self.state.set_running(self.number, running);
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.state.set_running(self.number, false);
    }
}
