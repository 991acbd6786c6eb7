//! A handler's own descriptors in its worker's epoll set.

use std::io;
use std::ops::{BitOr, Deref, DerefMut};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

/// What a descriptor is watched for. Combine them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interest(EpollFlags);

impl Interest {
    /// Nothing, not even a hang-up.
    pub const NONE: Self = Self(EpollFlags::empty());
    /// Data to read, or the end of it.
    pub const READ: Self = Self(EpollFlags::EPOLLIN);
    /// Room to write.
    pub const WRITE: Self = Self(EpollFlags::EPOLLOUT);
    /// The peer has stopped sending, though its data may not all have been read.
    pub const PEER_SHUTDOWN: Self = Self(EpollFlags::EPOLLRDHUP);
    /// Report each change once, instead of for as long as it lasts.
    pub const EDGE: Self = Self(EpollFlags::EPOLLET);
}

impl BitOr for Interest {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A watched descriptor that is ready.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// What it was watched under.
    pub token: u32,
    pub(crate) flags: EpollFlags,
}

impl Event {
    /// Whether a read would not block.
    pub fn is_readable(self) -> bool {
        self.flags.contains(EpollFlags::EPOLLIN) || self.is_closed()
    }

    /// Whether a write would not block.
    pub fn is_writable(self) -> bool {
        self.flags.contains(EpollFlags::EPOLLOUT) || self.is_closed()
    }

    /// Whether the peer has stopped sending.
    pub fn is_peer_shutdown(self) -> bool {
        self.flags.contains(EpollFlags::EPOLLRDHUP) || self.is_closed()
    }

    /// Whether the descriptor has hung up or failed. This is reported whatever was asked for.
    pub fn is_closed(self) -> bool {
        self.flags
            .intersects(EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR)
    }
}

#[derive(Debug)]
struct Set {
    epoll: Epoll,
    /// How many descriptors have to be looked at while the worker is awake.
    urgent: AtomicUsize,
}

/// A worker's epoll set. Clones share it.
#[derive(Clone, Debug)]
pub struct Poller(Arc<Set>);

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Set {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            urgent: AtomicUsize::new(0),
        })))
    }

    /// Reports `source` in [`Wake::events`](crate::Wake::events) until the result is dropped.
    /// While any such descriptor has an interest, the worker's polling includes `epoll_wait`.
    pub fn watch<T: AsFd>(
        &self,
        source: T,
        token: u32,
        interest: Interest,
    ) -> io::Result<Watched<T>> {
        self.add(source, token.into(), interest, true)
    }

    /// As [`watch`](Self::watch), but a worker that is awake looks at it only every 10 ms or so,
    /// which keeps system calls out of the polling loop. It is for a descriptor that can wait, or
    /// whose readiness [`Handler::has_work`](crate::Handler::has_work) sees in memory.
    pub fn watch_asleep<T: AsFd>(
        &self,
        source: T,
        token: u32,
        interest: Interest,
    ) -> io::Result<Watched<T>> {
        self.add(source, token.into(), interest, false)
    }

    /// Keys above `u32::MAX` are the worker's own.
    pub(crate) fn add<T: AsFd>(
        &self,
        source: T,
        key: u64,
        interest: Interest,
        urgent: bool,
    ) -> io::Result<Watched<T>> {
        let mut watched = Watched {
            source,
            poller: self.clone(),
            key,
            interest: Interest::NONE,
            urgent,
        };
        watched.set_interest(interest)?;
        Ok(watched)
    }

    #[inline]
    pub(crate) fn has_urgent(&self) -> bool {
        self.0.urgent.load(Relaxed) != 0
    }

    pub(crate) fn epoll(&self) -> &Epoll {
        &self.0.epoll
    }
}

/// A descriptor's owner, while it is in a [`Poller`].
#[derive(Debug)]
pub struct Watched<T: AsFd> {
    source: T,
    poller: Poller,
    key: u64,
    interest: Interest,
    urgent: bool,
}

impl<T: AsFd> Watched<T> {
    /// Changes what the descriptor is watched for. Costs nothing if that is no change.
    pub fn set_interest(&mut self, interest: Interest) -> io::Result<()> {
        if interest == self.interest {
            return Ok(());
        }
        let (set, mut event) = (&self.poller.0, EpollEvent::new(interest.0, self.key));
        if self.interest == Interest::NONE {
            set.epoll.add(&self.source, event)?;
            set.urgent.fetch_add(self.urgent.into(), Relaxed);
        } else if interest == Interest::NONE {
            set.epoll.delete(&self.source)?;
            set.urgent.fetch_sub(self.urgent.into(), Relaxed);
        } else {
            set.epoll.modify(&self.source, &mut event)?;
        }
        self.interest = interest;
        Ok(())
    }
}

impl<T: AsFd> Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.source
    }
}

impl<T: AsFd> DerefMut for Watched<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.source
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        // Closing is not enough: epoll follows the open file, which a duplicate may keep alive.
        let _ = self.set_interest(Interest::NONE);
    }
}
