//! Opening a disk, and changing it while it runs.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, io};

use khv_transport::Signal;
use khv_units::{Size, TokenBucket};

use crate::counters::Counters;
use crate::engine::{Blocking, IoEngine, Mapped, Store, Uring};
use crate::image::{Access, FlushRecord, ImageFile};
use crate::lease::Lease;
use crate::qcow2::{self, Qcow2};
use crate::request::{Rules, SERIAL_LEN};
use crate::{Config, Counts, Engine, Error, Format, SECTOR_SIZE};

/// A virtio block device on an image. Clones are the same disk; dropping the last closes it.
///
/// [`Disk::open`] opens all that the disk will ever need, so a sandbox can close after it.
#[derive(Clone)]
pub struct Disk(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub config: Config,
    pub image: Arc<ImageFile>,
    pub store: Arc<Store>,
    pub flushes: Arc<FlushRecord>,
    pub lease: Mutex<Lease>,
    pub queues: Box<[PerQueue]>,
    pub limits: Limits,
    pub serial: Vec<u8>,
    pub physical_block_size: u32,
    /// The least that a discard can free.
    pub allocation_unit: u32,
    pub config_changed: Signal,
    /// These two and `size` are relaxed. The driver learns of a change before it sends a request
    /// that relies on it, and the acquire of the available index orders that.
    pub writeback: AtomicBool,
    pub driver_flushes: AtomicBool,
    engine: Engine,
    size: AtomicU64,
}

pub(crate) struct PerQueue {
    /// Here while no handler has it.
    engine: Mutex<Option<Box<dyn IoEngine>>>,
    pub counters: Counters,
}

#[derive(Default)]
pub(crate) struct Limits {
    pub bytes: TokenBucket,
    pub requests: TokenBucket,
}

impl Disk {
    /// Opens and locks the image at `path`, and its backing files.
    pub fn open(path: impl AsRef<Path>, config: &Config) -> Result<Self, Error> {
        config.check()?;
        let path = path.as_ref();
        let access = Access {
            writable: !config.read_only,
            direct: config.direct,
        };
        let image = Arc::new(ImageFile::open(path, access)?);
        let lock_now = config.read_only || !config.migratable;
        if lock_now {
            image.lock(config.lock_timeout)?;
        }
        let flushes = Arc::new(FlushRecord::new(image.clone()));
        let store = Arc::new(open_store(&image, &flushes, config)?);
        let (engine, engines) = open_engines(&image, &store, &flushes, config)?;

        let name = path.file_name().unwrap_or_default().as_bytes();
        let serial = config
            .serial
            .as_ref()
            .map_or(name, |serial| serial.as_bytes());
        let per_queue = |engine| PerQueue {
            engine: Mutex::new(Some(engine)),
            counters: Counters::default(),
        };
        let allocation_unit = store
            .qcow2()
            .map_or(4096, |qcow2| qcow2.cluster_size() as u32);
        let disk = Shared {
            config: config.clone(),
            serial: serial.iter().copied().take(SERIAL_LEN).collect(),
            physical_block_size: (config.physical_block_size)
                .unwrap_or_else(|| image.physical_block_size().max(config.block_size)),
            allocation_unit,
            config_changed: Signal::new().map_err(Error::io("serve", path))?,
            writeback: config.write_cache.into(),
            driver_flushes: true.into(),
            queues: engines.into_iter().map(per_queue).collect(),
            limits: Limits::default(),
            lease: Mutex::default(),
            size: 0.into(),
            engine,
            image,
            store,
            flushes,
        };
        if lock_now {
            disk.take_over(&mut disk.lease())?;
        }
        disk.refresh()?;
        disk.config_changed.take();
        Ok(Self(Arc::new(disk)))
    }

    /// The size that the guest sees, in bytes: the image's, rounded up to a multiple of 512.
    pub fn size(&self) -> u64 {
        self.0.size.load(Relaxed)
    }

    /// The image's format.
    pub fn format(&self) -> Format {
        self.0.config.format.unwrap_or(Format::Raw)
    }

    /// The engine in use.
    pub fn engine(&self) -> Engine {
        self.0.engine
    }

    /// Whether writes now complete before they are durable.
    pub fn write_cache(&self) -> bool {
        !self.0.rules().write_through
    }

    /// Whether a flush has failed, so that all later ones do.
    pub fn flush_failed(&self) -> bool {
        self.0.flushes.has_failed()
    }

    /// The limit on bytes read and written each second, by all queues together. None at first.
    pub fn byte_limit(&self) -> &TokenBucket {
        &self.0.limits.bytes
    }

    /// Likewise for requests of every type.
    pub fn request_limit(&self) -> &TokenBucket {
        &self.0.limits.requests
    }

    /// What the disk has done so far.
    pub fn counts(&self) -> Counts {
        Counters::total(self.0.queues.iter().map(|queue| &queue.counters))
    }

    /// Tells the guest if something else has made the image grow. Call it now and then.
    pub fn refresh(&self) -> Result<(), Error> {
        // A qcow2 image grows only through us, and its lock belongs to the queues.
        match self.format() {
            Format::Raw => self.0.refresh(),
            Format::Qcow2 => Ok(()),
        }
    }

    fn check_resize(&self, size: u64) -> Result<(), Error> {
        let Shared { config, image, .. } = &*self.0;
        self.refresh()?;
        let reason = if size == self.size() {
            return Ok(());
        } else if size < self.size() {
            format!(
                "it has {}, and shrinking loses data; stop the guest, and use `qemu-img resize --shrink`",
                Size(self.size())
            )
        } else if config.read_only {
            "it is served with --read-only".into()
        } else if image.is_block_device() && self.format() == Format::Raw {
            "it is a block device; enlarge the device itself, and the guest is told".into()
        } else if !size.is_multiple_of(config.block_size.into()) {
            format!(
                "that is not a multiple of its block size, {}",
                config.block_size
            )
        } else if size > i64::MAX as u64 {
            "no file can be that large".into()
        } else {
            return Ok(());
        };
        Err(Error::Setting(format!(
            "cannot resize {} to {}: {reason}",
            image.path().display(),
            Size(size)
        )))
    }

    /// Makes the image grow to `size` bytes, and tells the guest.
    pub fn resize(&self, size: u64) -> Result<(), Error> {
        self.check_resize(size)?;
        if size == self.size() {
            return Ok(());
        }
        let disk = &*self.0;
        disk.acquire(&mut disk.lease())?;
        let grown = match disk.store.qcow2() {
            Some(mut qcow2) => qcow2.grow(size),
            None => disk.image.set_len(size),
        };
        disk.release(false);
        grown.map_err(Error::io("resize", disk.image.path()))?;
        disk.refresh()
    }

    /// Marks a qcow2 image as clean, and unlocks the image. No queue may be running.
    ///
    /// Dropping the last clone does the same, but can only log an error.
    pub fn close(&self) -> Result<(), Error> {
        self.0.close()
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Disk").field(&self.0.image.path()).finish()
    }
}

impl Shared {
    pub fn rules(&self) -> Rules {
        Rules {
            size: self.size.load(Relaxed),
            read_only: self.config.read_only,
            discard: self.config.discard,
            write_through: !(self.writeback.load(Relaxed) && self.driver_flushes.load(Relaxed)),
        }
    }

    /// The size never falls: what is cut off an image gives errors, where zeros would mislead.
    pub fn refresh(&self) -> Result<(), Error> {
        let len = match self.store.qcow2() {
            Some(qcow2) => qcow2.len(),
            None => self
                .image
                .len()
                .map_err(Error::io("measure", self.image.path()))?,
        };
        let size = len.min(i64::MAX as u64).next_multiple_of(SECTOR_SIZE);
        if self.size.fetch_max(size, Relaxed) < size {
            self.config_changed.raise();
        }
        Ok(())
    }

    pub fn borrow_engine(&self, queue: usize) -> io::Result<Box<dyn IoEngine>> {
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

    pub fn return_engine(&self, queue: usize, engine: Box<dyn IoEngine>) {
        *self.queues[queue]
            .engine
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Some(engine);
    }
}

fn open_store(
    image: &Arc<ImageFile>,
    flushes: &Arc<FlushRecord>,
    config: &Config,
) -> Result<Store, Error> {
    let path = image.path();
    let wrong_engine = |reason: &str| Err(Error::image(path, reason, "leave out --engine"));
    if config.format.is_none() {
        let mut magic = [0; 4];
        image
            .read_some((&mut magic[..]).into(), 0)
            .map_err(Error::io("read", path))?;
        if magic == qcow2::MAGIC {
            return Err(Error::image(
                path,
                "it has a qcow2 header, and no format was given",
                "add --format qcow2 if you made it a qcow2 image, or --format raw if a guest may have written that header",
            ));
        }
    }
    match (config.format, config.engine) {
        (Some(Format::Qcow2), None | Some(Engine::Sync)) => {
            let qcow2 = Qcow2::open(image.clone(), flushes.clone(), config.lock_timeout)?;
            Ok(Store::Qcow2(Box::new(Mutex::new(qcow2))))
        }
        (Some(Format::Qcow2), _) => wrong_engine("a qcow2 image needs the sync engine"),
        (_, Some(Engine::Mmap)) if !image.is_in_memory() => {
            wrong_engine("the mmap engine needs an image in memory, as on tmpfs")
        }
        (_, Some(Engine::Mmap)) => Mapped::new(image)
            .map(Store::Mapped)
            .map_err(Error::io("map", path)),
        // An image too large for the address space is served by system calls.
        (_, None) if image.is_in_memory() => {
            Ok(Mapped::new(image).map_or(Store::Plain, Store::Mapped))
        }
        _ => Ok(Store::Plain),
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
