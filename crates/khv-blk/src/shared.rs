//! The state that a disk's control plane and all its queues share.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use khv_transport::Signal;
use khv_units::TokenBucket;

use crate::backup::{Backups, Source};
use crate::cache::WriteCache;
use crate::engine::{Engines, Store};
use crate::fingerprint::Fingerprint;
use crate::image::{FlushRecord, ImageFile};
use crate::promise::Promise;
use crate::request::Rules;
use crate::serial::Serial;
use crate::{Config, Error, error};

pub(crate) struct Shared {
    pub config: Config,
    pub image: Arc<ImageFile>,
    pub store: Arc<Store>,
    pub flushes: Arc<FlushRecord>,
    pub lease: Mutex<Lease>,
    pub turn: Turn,
    pub engines: Engines,
    pub limits: Limits,
    pub backups: Backups,
    pub cache: WriteCache,
    pub serial: Serial,
    pub fingerprint: Fingerprint,
    pub physical_block_size: u32,
    /// The least that a discard can free.
    pub allocation_unit: u32,
    pub config_changed: Signal,
    /// Held to change `size`.
    pub promise: Mutex<Promise>,
    /// How far requests may reach. It is relaxed: the driver learns of a change before it sends a
    /// request that relies on it, and the acquire of the available index orders that.
    pub size: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Limits {
    pub bytes: TokenBucket,
    pub requests: TokenBucket,
}

/// Who needs the image's lock, and whether we have it.
#[derive(Debug, Default)]
pub(crate) struct Lease {
    pub held: bool,
    /// A failed flush that is recorded from then on is news, and is not to be forgotten.
    pub ever_held: bool,
    /// The running queues, and any resize.
    pub users: usize,
    /// Whether we have said that we are waiting.
    pub complained: bool,
    /// The backing files have been unlocked too.
    pub closed: bool,
}

/// How far a reader is with its [`Turn`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    NoFrontend,
    Due,
    Waiting,
    Taken,
}

/// Whether it is this daemon's turn to read for the frontend's guest.
#[derive(Debug, Default)]
pub(crate) struct Turn(Mutex<Stage>);

impl Turn {
    pub fn stage(&self) -> MutexGuard<'_, Stage> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    pub fn rules(&self) -> Rules {
        Rules {
            size: self.size.load(Relaxed),
            read_only: self.config.read_only,
            discard: self.config.discard,
            write_through: self.cache.writes_through(),
        }
    }

    /// The disk as a backup reads it.
    pub fn source(&self) -> Source {
        Source {
            storage: self.engines.storage.clone(),
            flushes: self.flushes.clone(),
            size: self.size.load(Relaxed),
        }
    }

    pub fn promise(&self) -> MutexGuard<'_, Promise> {
        self.promise.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The bytes of disk that the image holds now.
    pub fn measure(&self) -> Result<u64, Error> {
        let len = match self.store.qcow2() {
            Some(qcow2) => qcow2.len(),
            None => self
                .image
                .len()
                .map_err(error::io("measure", self.image.path()))?,
        };
        Ok(len.min(i64::MAX as u64))
    }

    /// The size never falls: what is cut off an image gives errors, where zeros would mislead.
    pub fn refresh(&self) -> Result<(), Error> {
        let len = self.measure()?;
        let mut promise = self.promise();
        promise.len = len;
        let size = promise.reach();
        // An image that was found cut off has only zeros there if it grows again.
        if (promise.size..size).contains(&self.size.load(Relaxed)) {
            promise.keep(size);
            self.size.store(size, Relaxed);
            self.config_changed.raise();
        }
        Ok(())
    }

    /// Lets requests reach no further than `size`. The promise must be held.
    pub fn limit_to(&self, size: u64) {
        self.size.fetch_min(size, Relaxed);
    }
}
