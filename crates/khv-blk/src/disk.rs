//! Opening a disk, and changing it while it runs.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use khv_transport::Signal;
use khv_units::{Size, TokenBucket};

use crate::engine::{Engines, Store};
use crate::image::{Access, FlushRecord, ImageFile};
use crate::lease::Lease;
use crate::qcow2;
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
    pub engines: Engines,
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
    size: AtomicU64,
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
        check_format(&image, config)?;
        let store = Arc::new(Store::open(&image, &flushes, config)?);
        let engines = Engines::open(&image, &store, &flushes, config)?;

        let name = path.file_name().unwrap_or_default().as_bytes();
        let serial = config
            .serial
            .as_ref()
            .map_or(name, |serial| serial.as_bytes());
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
            limits: Limits::default(),
            lease: Mutex::default(),
            size: 0.into(),
            engines,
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
        self.0.engines.kind()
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
        self.0.engines.counts()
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
}

/// Refuses an image that may not be in the format that it would be served in.
fn check_format(image: &ImageFile, config: &Config) -> Result<(), Error> {
    let path = image.path();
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
    Ok(())
}
