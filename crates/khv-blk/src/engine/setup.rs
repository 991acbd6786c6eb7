//! Choosing the engine that suits a disk, and lending one to each queue.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use super::{Blocking, IoEngine, Mapped, Store, Uring};
use crate::counters::Counters;
use crate::image::{FlushRecord, ImageFile};
use crate::qcow2::Qcow2;
use crate::{Config, Counts, Engine, Error, Format};

/// The engines of a disk's queues.
pub(crate) struct Engines {
    kind: Engine,
    image: Arc<ImageFile>,
    store: Arc<Store>,
    queues: Box<[PerQueue]>,
}

struct PerQueue {
    /// Here while no handler has it.
    engine: Mutex<Option<Box<dyn IoEngine>>>,
    counters: Counters,
}

impl Engines {
    pub fn open(
        image: &Arc<ImageFile>,
        store: &Arc<Store>,
        flushes: &Arc<FlushRecord>,
        config: &Config,
    ) -> Result<Self, Error> {
        let (kind, engines) = open_engines(image, store, flushes, config)?;
        let per_queue = |engine| PerQueue {
            engine: Mutex::new(Some(engine)),
            counters: Counters::default(),
        };
        Ok(Self {
            kind,
            image: image.clone(),
            store: store.clone(),
            queues: engines.into_iter().map(per_queue).collect(),
        })
    }

    pub fn kind(&self) -> Engine {
        self.kind
    }

    pub fn counters(&self, queue: usize) -> &Counters {
        &self.queues[queue].counters
    }

    pub fn counts(&self) -> Counts {
        Counters::total(self.queues.iter().map(|queue| &queue.counters))
    }

    pub fn lend(&self, queue: usize) -> io::Result<Box<dyn IoEngine>> {
        if let Store::Mapped(map) = &*self.store {
            map.open_up(&self.image)?;
        }
        let mut engine = self.queues[queue]
            .engine
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        engine
            .take()
            .ok_or_else(|| io::Error::other("the disk is serving another driver"))
    }

    pub fn take_back(&self, queue: usize, engine: Box<dyn IoEngine>) {
        *self.queues[queue]
            .engine
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Some(engine);
    }
}

impl Store {
    pub fn open(
        image: &Arc<ImageFile>,
        flushes: &Arc<FlushRecord>,
        config: &Config,
    ) -> Result<Self, Error> {
        let path = image.path();
        let wrong_engine = |reason: &str| Err(Error::image(path, reason, "leave out --engine"));
        match (config.format, config.engine) {
            (Some(Format::Qcow2), None | Some(Engine::Sync)) => {
                let qcow2 = Qcow2::open(image.clone(), flushes.clone(), config)?;
                Ok(Self::Qcow2(Box::new(Mutex::new(qcow2))))
            }
            (Some(Format::Qcow2), _) => wrong_engine("a qcow2 image needs the sync engine"),
            (_, Some(Engine::Mmap)) if !image.is_in_memory() => {
                wrong_engine("the mmap engine needs an image in memory, as on tmpfs")
            }
            (_, Some(Engine::Mmap)) => Mapped::new(image)
                .map(Self::Mapped)
                .map_err(Error::io("map", path)),
            // An image too large for the address space is served by system calls.
            (_, None) if image.is_in_memory() => {
                Ok(Mapped::new(image).map_or(Self::Plain, Self::Mapped))
            }
            _ => Ok(Self::Plain),
        }
    }
}

fn open_engines(
    image: &Arc<ImageFile>,
    store: &Arc<Store>,
    flushes: &Arc<FlushRecord>,
    config: &Config,
) -> Result<(Engine, Vec<Box<dyn IoEngine>>), Error> {
    let flush_files = (0..config.queues)
        .map(|_| image.reopen())
        .collect::<Result<Vec<_>, _>>()?;
    let suits_uring = matches!(**store, Store::Plain) && !image.is_in_memory();
    if config
        .engine
        .map_or(suits_uring, |engine| engine == Engine::IoUring)
    {
        let uring = |file| {
            Ok(Box::new(Uring::new(image.clone(), flushes.clone(), file)?) as Box<dyn IoEngine>)
        };
        match flush_files.iter().map(uring).collect::<io::Result<_>>() {
            Ok(engines) => return Ok((Engine::IoUring, engines)),
            Err(error) if config.engine.is_some() => {
                let reason = format!("io_uring is not available: {error}");
                return Err(Error::image(image.path(), reason, "leave out --engine"));
            }
            Err(error) => tracing::warn!(
                "io_uring is not available, so each queue does one request at a time: {error}"
            ),
        }
    }
    let blocking = |file| {
        Box::new(Blocking::new(
            image.clone(),
            store.clone(),
            flushes.clone(),
            file,
        )) as Box<dyn IoEngine>
    };
    let engine = if matches!(**store, Store::Mapped(_)) {
        Engine::Mmap
    } else {
        Engine::Sync
    };
    Ok((engine, flush_files.into_iter().map(blocking).collect()))
}
