//! Giving a KHV guest another program's vhost-user backend.
//!
//! The backend maps the guest's memory and interrupts it directly. Only notifies pass through this
//! process, because a backend knows nothing of the FIFO.

mod foreign;
mod link;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{fmt, io};

use self::foreign::DEVICE_FEATURES;
pub use self::foreign::Foreign;
use self::link::{Inflight, Link};
use super::Slot;
use super::backend::{Backend, News};
use crate::device::RING_FEATURES;
use crate::{Interest, Layout, Poller, Result, Signal, Watched, error};
use khv_client::Context;

const RETRY: Duration = Duration::from_millis(100);

type Dial = Box<dyn FnMut() -> io::Result<UnixStream> + Send>;

/// A connection to a vhost-user backend, to give to [`Slot::forward`].
pub struct Forwarder {
    foreign: Foreign,
    dial: Dial,
    link: Link,
}

impl Forwarder {
    /// Connects with `dial`, and learns what the backend offers.
    ///
    /// If the backend goes away later, `dial` is called ten times a second until one answers that
    /// offers as much. The guest's requests wait for it.
    pub fn connect(
        mut foreign: Foreign,
        mut dial: impl FnMut() -> io::Result<UnixStream> + Send + 'static,
    ) -> Result<Self> {
        let stream = dial().doing("connect to the vhost-user backend")?;
        let mut link = Link::open(stream, foreign.queues.is_none())?;
        let most = khv_abi::MAX_QUEUES as u16;
        foreign
            .queues
            .get_or_insert(link.queues.unwrap_or(1).min(most));
        if foreign.config_from_backend {
            link.read_config(&mut foreign.config)?;
        }
        Ok(Self {
            foreign,
            dial: Box::new(dial),
            link,
        })
    }

    pub(super) fn into_backend(self, slot: &Slot) -> Result<Remote<'_>> {
        let poller = Poller::new().doing("create an epoll set")?;
        let lane = |notify| {
            Ok(Lane {
                notify: poller.watch(notify, 0, Interest::READ)?,
                kick: Signal::new()?,
                layout: None,
            })
        };
        let notifies = slot.notifies(self.foreign.queues.unwrap_or(1))?;
        let lanes: io::Result<_> = notifies.iter().cloned().map(lane).collect();
        let mut link = self.link;
        link.watch(&poller)?;
        let passed = (DEVICE_FEATURES | RING_FEATURES) & !self.foreign.hidden_features;
        Ok(Remote {
            slot,
            offered: link.features & passed | self.foreign.added_features,
            accepted: 0,
            foreign: self.foreign,
            dial: self.dial,
            link: Some(link),
            retry_at: Instant::now(),
            complained: false,
            inflight: None,
            lanes: lanes.doing("set up the queues' eventfds")?,
            poller,
        })
    }
}

impl fmt::Debug for Forwarder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Forwarder").field(&self.foreign).finish()
    }
}

struct Lane {
    notify: Watched<Signal>,
    kick: Signal,
    /// Set while the guest has the queue running.
    layout: Option<Layout>,
}

/// The device as the guest has set it up, whether or not a backend is connected.
pub(super) struct Remote<'a> {
    slot: &'a Slot,
    foreign: Foreign,
    dial: Dial,
    link: Option<Link>,
    retry_at: Instant,
    /// Why a new backend was turned away has been logged.
    complained: bool,
    offered: u64,
    accepted: u64,
    inflight: Option<Inflight>,
    lanes: Vec<Lane>,
    poller: Poller,
}

impl Remote<'_> {
    /// Talks to the backend, if there is one. One that fails is dropped, and dialled again.
    fn with_link(&mut self, talk: impl FnOnce(&mut Self, &mut Link) -> Result<()>) {
        let Some(mut link) = self.link.take() else {
            return;
        };
        match talk(self, &mut link) {
            Ok(()) => self.link = Some(link),
            Err(error) => {
                tracing::warn!("{error}; waiting for the backend to come back");
                self.retry_at = Instant::now() + RETRY;
            }
        }
    }

    /// Starts on `link` the queues that the guest has running and the backend has not.
    fn start_rings(&mut self, link: &mut Link) -> Result<()> {
        let lanes = (0..).zip(&self.lanes);
        for (queue, lane, layout) in lanes.filter_map(|(n, lane)| Some((n, lane, lane.layout?))) {
            if link.started.is_empty() {
                let geometry = (self.lanes.len() as u16, self.foreign.queue_size);
                link.prepare(self.slot, self.accepted, geometry, &mut self.inflight)?;
            }
            if !link.started.contains(&queue) {
                link.start_ring(self.slot, queue, layout, &lane.kick)?;
            }
        }
        Ok(())
    }

    fn reconnect(&mut self, stream: UnixStream) -> Result<Link> {
        let mut link = Link::open(stream, false)?;
        let missing = self.offered & !self.foreign.added_features & !link.features;
        if missing != 0 {
            let reason = format!("the new backend lacks features {missing:#x} of the one before");
            return Err(error::protocol(reason));
        }
        link.watch(&self.poller)?;
        if self.foreign.config_from_backend {
            let (log, mut written) = (self.slot.state.config_log(), Ok(()));
            log.replay(|offset, data| {
                if written.is_ok()
                    && let Some(data) = self.foreign.for_backend(offset, data)
                {
                    written = link.write_config(offset, data);
                }
            });
            written.and_then(|()| link.read_config(&mut self.foreign.config))?;
        }
        self.start_rings(&mut link)?;
        Ok(link)
    }

    fn redial(&mut self) {
        if let Ok(stream) = (self.dial)() {
            match self.reconnect(stream) {
                Ok(link) => {
                    tracing::info!("the vhost-user backend is back");
                    (self.link, self.complained) = (Some(link), false);
                }
                Err(error) if !self.complained => {
                    tracing::warn!("{error}");
                    self.complained = true;
                }
                Err(_) => {}
            }
        }
        self.retry_at = Instant::now() + RETRY;
    }
}

impl Backend for Remote<'_> {
    fn id(&self) -> u32 {
        self.foreign.id
    }

    fn features(&self) -> u64 {
        self.offered
    }

    fn queue_count(&self) -> u16 {
        self.lanes.len() as u16
    }

    fn queue_size(&self) -> u16 {
        self.foreign.queue_size
    }

    fn config(&self) -> Vec<u8> {
        self.foreign.config_for(self.queue_count())
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        if let Some(data) = self.foreign.for_backend(offset, data) {
            self.with_link(|this, link| {
                link.write_config(offset, data)?;
                link.read_config(&mut this.foreign.config)
            });
        }
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        if features & !self.offered != 0 {
            return Err(error::features(features & !self.offered));
        }
        self.accepted = features & !self.foreign.added_features;
        Ok(())
    }

    fn start_queues(&mut self, queues: &[(u16, Layout)]) -> Result<()> {
        // Checked here, since some backends exit when they are given a bad ring.
        for &(queue, layout) in queues {
            if layout.size > self.foreign.queue_size || !layout.fits(&self.slot.memory) {
                let reason =
                    format!("{layout:x?} is too large, misaligned or outside guest memory");
                return Err(error::queue(queue, reason));
            }
        }
        for &(queue, layout) in queues {
            self.lanes[usize::from(queue)].layout = Some(layout);
        }
        self.with_link(Self::start_rings);
        Ok(())
    }

    fn stop_queue(&mut self, queue: u16) {
        self.lanes[usize::from(queue)].layout = None;
        self.with_link(|_, link| link.stop_ring(queue));
    }

    fn reset(&mut self) {
        self.catch_up();
        self.lanes.iter_mut().for_each(|lane| lane.layout = None);
        self.inflight = None;
        self.with_link(|this, link| {
            link.reset()?;
            match this.foreign.config_from_backend {
                true => link.read_config(&mut this.foreign.config),
                false => Ok(()),
            }
        });
    }

    fn catch_up(&mut self) {
        let fifo = &self.slot.state.page().fifo;
        // Pairs with the firmware's `khv_fifo_push`. The kick passes the order on to the backend.
        let notified = fifo.fetch_and(!u64::from(u32::MAX), SeqCst);
        for (queue, lane) in self.lanes.iter().enumerate() {
            if notified >> queue & 1 != 0 && lane.layout.is_some() {
                lane.kick.raise();
            }
        }
    }

    fn wake_on(&self) -> BorrowedFd<'_> {
        self.poller.epoll().0.as_fd()
    }

    fn patience(&self) -> Option<Duration> {
        let left = || self.retry_at.saturating_duration_since(Instant::now());
        self.link.is_none().then(left)
    }

    fn wake(&mut self) -> News {
        // The eventfds before the FIFO, so that no notify falls between the two.
        let notifies = self.lanes.iter().filter(|lane| lane.notify.take()).count();
        self.catch_up();
        if notifies != 0 && self.link.is_some() {
            return News::default();
        }
        let before = self.foreign.config.clone();
        self.with_link(|this, link| {
            if link.listen()? && this.foreign.config_from_backend {
                link.read_config(&mut this.foreign.config)?;
            }
            Ok(())
        });
        if self.link.is_none() && Instant::now() >= self.retry_at {
            self.redial();
        }
        News {
            config_changed: before != self.foreign.config,
            failed: false,
        }
    }
}

impl Drop for Remote<'_> {
    /// Has the backend drain, so that a successor can start each ring at its used index.
    fn drop(&mut self) {
        if let Some(link) = &mut self.link {
            let _ = link.stop_rings();
        }
    }
}
