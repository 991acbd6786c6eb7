//! Choosing the engine that suits a disk, and what its queues share.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use super::flusher::Flusher;
use super::rings::Rings;
use super::{Storage, Store};
use crate::claims::Claims;
use crate::counters::Counters;
use crate::image::{FlushRecord, ImageFile, Medium};
use crate::qcow2::Qcow2;
use crate::room::Room;
use crate::{Config, Counts, Engine, Error, Format, error};

/// What the queues of a disk share.
pub(crate) struct Engines {
    pub storage: Arc<Storage>,
    pub claims: Claims,
    pub room: Room,
    pub(super) rings: Option<Arc<Rings>>,
    /// Each is made when its queue first starts.
    queues: Box<[OnceLock<Arc<PerQueue>>]>,
}

#[derive(Default)]
struct PerQueue {
    counters: Counters,
    /// Its acquire and release hand the counters from one thread to the next.
    taken: AtomicBool,
}

/// The right to serve one queue.
pub(crate) struct Seat(Arc<PerQueue>);

impl Seat {
    pub fn counters(&self) -> &Counters {
        &self.0.counters
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.taken.store(false, Release);
    }
}

impl Engines {
    pub fn open(
        image: &Arc<ImageFile>,
        store: &Arc<Store>,
        flushes: &Arc<FlushRecord>,
        config: &Config,
    ) -> Result<Self, Error> {
        let storage = Storage {
            image: image.clone(),
            store: store.clone(),
            flusher: Flusher::new(flushes.clone(), image.reopen()?),
        };
        Ok(Self {
            storage: Arc::new(storage),
            claims: Claims::new(),
            room: Room::new(image.path()),
            rings: open_rings(image, store, config)?.map(Arc::new),
            queues: (0..config.queues).map(|_| OnceLock::new()).collect(),
        })
    }

    pub fn kind(&self) -> Engine {
        match self.rings {
            _ if self.storage.store.medium().is_mapped() => Engine::Mmap,
            Some(_) => Engine::IoUring,
            None => Engine::Sync,
        }
    }

    pub fn counts(&self) -> Counts {
        let queues = self.queues.iter().filter_map(OnceLock::get);
        Counts {
            held: self.room.held(),
            ..Counters::total(queues.map(|queue| &queue.counters))
        }
    }

    pub fn seat(&self, queue: usize) -> io::Result<Seat> {
        self.storage.store.medium().open_up()?;
        let queue = self.queues[queue].get_or_init(Arc::default);
        if queue.taken.swap(true, Acquire) {
            return Err(io::Error::other("the disk is serving another driver"));
        }
        Ok(Seat(queue.clone()))
    }
}

impl Store {
    pub fn open(
        image: &Arc<ImageFile>,
        flushes: &Arc<FlushRecord>,
        config: &Config,
    ) -> Result<Self, Error> {
        if config.format == Some(Format::Qcow2) {
            let qcow2 = Qcow2::open(image.clone(), flushes.clone(), config)?;
            return Ok(Self::Qcow2(Box::new(qcow2)));
        }
        image.open_cached()?;
        Medium::new(image.clone(), config.engine, 0).map(Self::Raw)
    }
}

fn open_rings(image: &ImageFile, store: &Store, config: &Config) -> Result<Option<Rings>, Error> {
    let suits_uring = !store.file(0).is_in_memory();
    if !config
        .engine
        .map_or(suits_uring, |engine| engine == Engine::IoUring)
    {
        return Ok(None);
    }
    let flush_files = (0..Rings::count(config.queues))
        .map(|_| image.reopen())
        .collect::<Result<Vec<_>, _>>()?;
    let data: Vec<_> = (0..store.files()).map(|it| store.file(it)).collect();
    match Rings::new(image, &data, &flush_files) {
        Ok(rings) => Ok(Some(rings)),
        Err(error) if config.engine.is_some() => {
            let reason = format!("io_uring is not available: {error}");
            Err(error::image(image.path(), reason, "leave out --engine"))
        }
        Err(error) => {
            tracing::warn!(
                "io_uring is not available, so each queue does one request at a time: {error}"
            );
            Ok(None)
        }
    }
}
