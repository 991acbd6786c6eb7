//! The loop that runs one handler: process, publish, poll, sleep.

mod control;
#[cfg(fuzzing)]
pub mod fuzzing;
mod thread;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};
use std::{io, ops::Range};

use nix::sys::epoll::{EpollEvent, EpollTimeout};

pub(crate) use self::control::Start;
pub(crate) use self::thread::Thread;
use crate::area::Area;
use crate::idle::Idle;
use crate::mailbox::Mailbox;
use crate::queue::{Journal, Running};
use crate::signal::{borrow, wait_for};
use crate::{
    Device, Event, EventFd, Handler, Interest, Layout, Memory, Options, Poller, Queue, Signal,
    Wake, Watched,
};

/// Epoll keys below these are the handler's tokens.
const KEY_MAILBOX: u64 = 1 << 32;
const KEY_KICKS: u64 = 2 << 32;

/// A worker that never sleeps looks at all its descriptors after this many steps of polling, which
/// take some 10 ms. A call of the handler counts as `STEPS_PER_CALL`.
const STEPS_PER_LOOK: u32 = 1 << 14;
const STEPS_PER_CALL: u32 = 16;

/// Work for a worker's thread, from the control plane.
pub(crate) type Command = Box<dyn FnOnce(&mut Worker) + Send>;

/// What a worker needs of a KHV slot.
#[derive(Clone, Debug)]
pub(crate) struct SlotLink {
    pub file: Arc<File>,
    /// The one word of the notify FIFO.
    pub fifo: Area,
}

/// What the driver has set up for the whole device.
#[derive(Clone, Debug, Default)]
pub(crate) struct Setup {
    pub features: u64,
    pub memory: Memory,
    pub slot: Option<SlotLink>,
}

struct Kick(EventFd);

impl AsFd for Kick {
    fn as_fd(&self) -> BorrowedFd<'_> {
        borrow(&self.0)
    }
}

/// What the worker keeps beside each queue.
#[derive(Default)]
struct Lane {
    kick: Option<Watched<Kick>>,
    journal: Option<Journal>,
    /// The ring and its used index when it stopped, if the handler has lived since.
    stopped_at: Option<(Layout, u16)>,
}

pub(crate) struct Worker {
    handler: Option<Box<dyn Handler>>,
    queues: Vec<Queue>,
    lanes: Vec<Lane>,
    number: usize,
    range: Range<u16>,
    device: Arc<dyn Device>,
    setup: Setup,
    mailbox: Arc<Mailbox>,
    poller: Poller,
    _mail: Watched<Signal>,
    wake: Wake,
    idle: Idle,
    /// Room for epoll's answer. It is kept, as clearing it costs more than the rest of a wait.
    ready: [EpollEvent; 64],
    /// Steps since the last look at the descriptors.
    steps: u32,
}

impl Worker {
    pub fn new(
        number: usize,
        range: Range<u16>,
        device: Arc<dyn Device>,
        setup: Setup,
        options: &Options,
        mailbox: Arc<Mailbox>,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        let queue = |index| Queue::new(index, options.stats.queue(index));
        let edge = Interest::READ | Interest::EDGE;
        Ok(Self {
            handler: None,
            queues: range.clone().map(queue).collect(),
            lanes: range.clone().map(|_| Lane::default()).collect(),
            number,
            range,
            device,
            setup,
            _mail: poller.add(mailbox.signal.clone(), KEY_MAILBOX, edge, false)?,
            mailbox,
            poller,
            wake: Wake::default(),
            idle: Idle::new(options.poll),
            ready: [EpollEvent::empty(); _],
            steps: 0,
        })
    }

    /// Serves until the sender of `commands` is dropped.
    pub fn run(mut self, commands: &Receiver<Command>) {
        loop {
            if self.mailbox.rung.load(Relaxed) {
                self.mailbox.signal.take();
                self.mailbox.rung.swap(false, Acquire);
                self.reclaim();
                loop {
                    match commands.try_recv() {
                        Ok(command) => command(&mut self),
                        Err(TryRecvError::Empty) => break,
                        Err(TryRecvError::Disconnected) => return self.finish(),
                    }
                }
            }
            if !self.queues.iter().any(Queue::is_running) {
                // The handler's descriptors may be ready, and nothing could be done about them.
                let _ = wait_for([Some(self.mailbox.signal.as_fd())], None);
                self.mailbox.rung.store(true, Relaxed);
                continue;
            }
            let more = self.process();
            self.lend();
            if more || self.has_work() || self.poll() {
                if self.is_look_due(STEPS_PER_CALL) && self.wake.events.is_empty() {
                    self.collect_events(Some(Duration::ZERO));
                }
            } else {
                self.sleep();
            }
        }
    }

    /// Calls the handler once, and says whether to do so again at once.
    fn process(&mut self) -> bool {
        let before = self.progress();
        self.queues.iter_mut().for_each(Queue::refresh);
        let Some(handler) = &mut self.handler else {
            return false;
        };
        (self.wake.deadline, self.wake.again) = (None, false);
        let result = handler.process(&mut self.queues, &mut self.wake);
        self.wake.events.clear();
        for queue in &mut self.queues {
            queue.publish();
            queue.running.iter_mut().for_each(Running::doze);
        }

        if let Err(error) = result {
            let number = self.number;
            tracing::error!("worker {number} has failed until the driver resets it: {error}");
            self.fail_queues();
        }
        if !self.queues.iter().any(Queue::is_running) {
            self.drain();
            return true;
        }
        let left = self.queues.iter().any(|queue| queue.available() != 0);
        self.wake.again || (left && self.progress() != before)
    }

    #[inline]
    fn lend(&mut self) {
        if let Some(handler) = &mut self.handler {
            handler.lend(&mut self.queues);
        }
    }

    fn reclaim(&mut self) {
        if let Some(handler) = &mut self.handler {
            handler.reclaim(&mut self.queues);
        }
    }

    fn rings(&self) -> impl Iterator<Item = &Running> {
        self.queues
            .iter()
            .filter_map(|queue| queue.running.as_ref())
    }

    fn progress(&self) -> u64 {
        self.rings().map(|ring| u64::from(ring.progress())).sum()
    }

    /// Looks at memory only.
    #[inline]
    fn has_work(&mut self) -> bool {
        self.rings().any(Running::has_news)
            || self.handler.as_mut().is_some_and(|h| h.has_work())
            || self.mailbox.rung.load(Relaxed)
    }

    #[inline]
    fn is_look_due(&mut self, steps: u32) -> bool {
        self.steps = self.steps.saturating_add(steps);
        self.poller.has_urgent() || self.steps >= STEPS_PER_LOOK
    }

    /// Spins for as long as is worthwhile, and says whether work came.
    fn poll(&mut self) -> bool {
        let Some(window) = self.idle.window() else {
            return false;
        };
        let start = Instant::now();
        loop {
            let look = self.is_look_due(1);
            // Reading the clock costs more than looking at the rings, and less than a system call.
            for _ in 0..if look { 1 } else { 16 } {
                if self.has_work() || (look && self.collect_events(Some(Duration::ZERO))) {
                    self.idle.found_work();
                    return true;
                }
                std::hint::spin_loop();
            }
            let now = Instant::now();
            if self.wake.deadline.is_some_and(|deadline| now >= deadline) {
                return true;
            }
            if now - start >= window {
                self.idle.found_nothing();
                return false;
            }
        }
    }

    fn sleep(&mut self) {
        let rings = self.queues.iter_mut().flat_map(|queue| &mut queue.running);
        rings.for_each(Running::arm);
        if let Some(slot) = &self.setup.slot {
            // A failed queue keeps its bit, so that its notifies ring no doorbell.
            let running = self.queues.iter().filter(|queue| queue.is_running());
            let bits = running.fold(0u64, |bits, queue| bits | 1 << queue.index());
            // Pairs with the firmware's `khv_fifo_push`: it rings, or we see the guest's buffers.
            slot.fifo[0].fetch_and(!bits, SeqCst);
        }
        // Pairs with the driver's barrier between its index and its check whether to kick.
        fence(SeqCst);
        if !self.has_work() {
            let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
            self.collect_events(self.wake.deadline.map(left));
        } else if self.poller.has_urgent() {
            self.collect_events(Some(Duration::ZERO));
        }
    }

    /// Says whether any of the handler's descriptors is ready.
    fn collect_events(&mut self, timeout: Option<Duration>) -> bool {
        self.steps = 0;
        // Rounded up, or a wait of less than a millisecond would spin.
        let millis = timeout.map(|timeout| timeout.as_nanos().div_ceil(1_000_000));
        let timeout = millis.map_or(EpollTimeout::NONE, |it| {
            it.try_into().unwrap_or(EpollTimeout::MAX)
        });
        // Only a signal can make this fail, and calling the handler once more does no harm.
        let Ok(count) = self.poller.epoll().wait(&mut self.ready, timeout) else {
            return false;
        };
        for event in &self.ready[..count] {
            match event.data() {
                KEY_MAILBOX => {}
                key @ KEY_KICKS.. => {
                    let queue = &mut self.queues[(key - KEY_KICKS) as usize];
                    queue.counters.kicks.add(1);
                    queue.running.iter_mut().for_each(Running::kicked);
                }
                token => self.wake.events.push(Event {
                    token: token as u32,
                    flags: event.events(),
                }),
            }
        }
        !self.wake.events.is_empty()
    }
}
