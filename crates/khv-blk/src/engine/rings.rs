//! A disk's few io_urings, which go to the queues that have work for them.
//!
//! seccomp cannot see into a ring, so the sandbox allows no new ones, and all are made when the
//! disk is opened. One for each queue that is offered would be 256 that are mostly never used.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use khv_transport::{Activation, Interest, Poller, Wake, Watched};

use super::uring::Uring;
use crate::image::ImageFile;

/// How long a queue keeps a ring that it does not use, if there are too few for all.
const LINGER: Duration = Duration::from_millis(50);

pub(super) struct Rings {
    free: Mutex<Vec<Uring>>,
    count: usize,
    /// How many queues have started.
    borrowers: AtomicUsize,
}

impl Rings {
    /// How many to make. More queues than the host has CPUs cannot all be busy at once.
    pub fn count(queues: u16) -> usize {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        cpus.clamp(4, 16).min(queues.into())
    }

    /// Makes a ring for each flush file, or as many as the user's limit on locked memory allows.
    pub fn new(image: &ImageFile, data: &[&ImageFile], flush_files: &[File]) -> io::Result<Self> {
        let mut made = flush_files.iter().map(|file| Uring::new(image, data, file));
        let first = made.next().transpose()?;
        let free: Vec<_> = first.into_iter().chain(made.flatten()).collect();
        Ok(Self {
            count: free.len(),
            free: Mutex::new(free),
            borrowers: 0.into(),
        })
    }

    fn free(&self) -> MutexGuard<'_, Vec<Uring>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One queue's use of the rings.
pub(super) struct Borrower {
    rings: Arc<Rings>,
    poller: Poller,
    slot: Option<OwnedFd>,
    loan: Option<(Uring, Watched<OwnedFd>)>,
    /// When to give the ring back, if it is not used before.
    due: Option<Instant>,
}

impl Borrower {
    pub fn new(rings: Arc<Rings>, activation: &Activation) -> io::Result<Self> {
        let slot = activation.slot.map(|slot| slot.try_clone_to_owned());
        let slot = slot.transpose()?;
        rings.borrowers.fetch_add(1, Relaxed);
        Ok(Self {
            rings,
            poller: activation.poller.clone(),
            slot,
            loan: None,
            due: None,
        })
    }

    /// The ring that this queue has.
    #[inline]
    pub fn ring(&mut self) -> Option<&mut Uring> {
        self.loan.as_mut().map(|(ring, _)| ring)
    }

    /// A ring for a new task, unless other queues have them all.
    #[inline]
    pub fn borrow(&mut self) -> Option<&mut Uring> {
        self.due = None;
        if self.loan.is_none() {
            let mut ring = self.rings.free().pop()?;
            match self.adopt(&mut ring) {
                Ok(watched) => self.loan = Some((ring, watched)),
                Err(_) => self.rings.free().push(ring),
            }
        }
        self.ring()
    }

    fn adopt(&self, ring: &mut Uring) -> io::Result<Watched<OwnedFd>> {
        let completions = ring.as_fd().try_clone_to_owned()?;
        let watched = self.poller.watch_asleep(completions, 0, Interest::READ)?;
        ring.hold_open(self.slot.as_ref().map(AsFd::as_fd))?;
        Ok(watched)
    }

    /// To be called after each batch that leaves nothing in the ring.
    #[inline]
    pub fn rest(&mut self, wake: &mut Wake) {
        if self.loan.is_some() && self.rings.borrowers.load(Relaxed) > self.rings.count {
            let now = Instant::now();
            match *self.due.get_or_insert(now + LINGER) {
                due if now < due => wake.at(due),
                _ => self.give_back(),
            }
        }
    }

    fn give_back(&mut self) {
        if let Some((mut ring, _)) = self.loan.take() {
            let _ = ring.hold_open(None);
            self.rings.free().push(ring);
        }
    }
}

impl Drop for Borrower {
    fn drop(&mut self) {
        self.give_back();
        self.rings.borrowers.fetch_sub(1, Relaxed);
    }
}
