//! Opening a disk, and changing it while it runs.

use std::fmt;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use khv_transport::Signal;
use khv_units::{Size, TokenBucket};

use crate::cache::WriteCache;
use crate::engine::{Engines, Store};
use crate::fingerprint::Fingerprint;
use crate::image::{FlushRecord, ImageFile, flush_backing_file};
use crate::serial::Serial;
use crate::shared::{Limits, Shared, Turn};
use crate::{Config, Counts, Engine, Error, Format, SECTOR_SIZE, error, foreign, qcow2};

/// A virtio block device on an image. Clones are the same disk; dropping the last closes it.
///
/// [`Disk::open`] opens all that the disk will ever need, so a sandbox can close after it.
#[derive(Clone)]
pub struct Disk(pub(crate) Arc<Shared>);

impl Disk {
    /// Opens and locks the image at `path`, and its backing files.
    pub fn open(path: impl AsRef<Path>, config: &Config) -> Result<Self, Error> {
        config.check()?;
        let path = path.as_ref();
        let start = Instant::now();
        let mut image = ImageFile::open_disk(path, config)?;
        if config.format == Some(Format::Qcow2) {
            qcow2::suit_to_clusters(&mut image)?;
        }
        let image = Arc::new(image);
        let mut config = config.clone();
        config.read_only = !image.is_writable();
        let config = &config;
        let lock_now = config.read_only || !config.migratable;
        if lock_now {
            // Opening a block device has waited for the same holder.
            image.lock(config.lock_timeout.saturating_sub(start.elapsed()))?;
        } else {
            image.check_lockable()?;
        }
        if config.format.is_none() {
            foreign::check(&image, lock_now)?;
        }
        let flushes = Arc::new(FlushRecord::new(image.clone()));
        let store = Arc::new(Store::open(&image, &flushes, config)?);
        let engines = Engines::open(&image, &store, &flushes, config)?;

        let fingerprint = {
            let qcow2 = store.qcow2();
            let backing = || qcow2.iter().flat_map(|qcow2| qcow2.backing_files());
            if !config.read_only {
                (backing().filter(|file| !file.is_writable())).for_each(flush_backing_file);
            }
            let format = config.format.unwrap_or(Format::Raw);
            Fingerprint::new(format, &image, backing())?
        };
        let allocation_unit = store
            .qcow2()
            .map_or(4096, |qcow2| qcow2.cluster_size() as u32);
        let disk = Shared {
            config: config.clone(),
            cache: WriteCache::new(image.clone(), config.write_cache),
            serial: Serial::new(config.serial.as_deref(), path),
            physical_block_size: (config.physical_block_size)
                .unwrap_or_else(|| store.file(0).physical_block_size().max(config.block_size)),
            allocation_unit,
            config_changed: Signal::new().map_err(error::io("serve", path))?,
            limits: Limits::default(),
            backups: Default::default(),
            lease: Mutex::default(),
            turn: Turn::default(),
            promise: Mutex::default(),
            size: 0.into(),
            fingerprint,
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

    /// The size that the guest sees, in bytes: the image's, rounded up to a multiple of 512. It
    /// stays as it is if the image shrinks.
    pub fn size(&self) -> u64 {
        let promise = self.0.promise();
        self.0.size.load(Relaxed).max(promise.size)
    }

    /// Takes [`Config::serial`] among the disks of the KHV guest that `slot` belongs to, and fails
    /// if another process serves that guest a disk with it.
    pub fn reserve_serial(&self, slot: impl AsFd) -> Result<(), Error> {
        match &self.0.config.serial {
            Some(serial) if !self.0.serial.reserve(slot.as_fd()) => Err(Error::invalid(format!(
                "another disk of this guest has the serial {serial:?}"
            ))
            .remedy("give another --serial")),
            _ => Ok(()),
        }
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
        // A qcow2 image grows only through us.
        match self.format() {
            Format::Raw => self.0.refresh(),
            _ => Ok(()),
        }
    }

    fn check_resize(&self, size: u64) -> Result<(), Error> {
        let Shared { config, image, .. } = &*self.0;
        self.refresh()?;
        let reach = self.0.size.load(Relaxed);
        let reason = if size == self.size() {
            return Ok(());
        } else if size < self.size() {
            format!(
                "it has {}, and shrinking loses data; stop the guest, and use `qemu-img resize --shrink`",
                Size(self.size())
            )
        } else if config.read_only {
            "it is read-only, by --read-only or by its storage".into()
        } else if reach.min(self.0.measure()?.next_multiple_of(SECTOR_SIZE)) < self.size() {
            "its end has been cut off, and the guest would read zeros there; restore the image or \
             stop the guest, then start the daemon again"
                .into()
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
        Err(Error::invalid(format!(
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
        // The last holder of the lock may have left it larger.
        let grown = self.check_resize(size).and_then(|()| {
            if size == self.size() {
                return Ok(());
            }
            let grown = match disk.store.qcow2() {
                Some(qcow2) => qcow2.grow(size),
                None => disk.image.set_len(size),
            };
            grown.map_err(error::io("resize", disk.image.path()))
        });
        disk.release(false);
        grown?;
        disk.refresh()
    }

    /// The parts of the disk that are not known to read as zeros, in order. Queues may be running.
    pub fn data_ranges(&self) -> Result<Vec<Range<u64>>, Error> {
        let disk = &*self.0;
        disk.acquire(&mut disk.lease())?;
        let (mut ranges, mut start, size) = (Vec::new(), 0, disk.size.load(Relaxed));
        let mut survey = || {
            while start < size {
                let (is_zero, end) = disk.engines.storage.extent(start, size)?;
                if !is_zero {
                    qcow2::push_run(&mut ranges, start..end);
                }
                start = end;
            }
            Ok(())
        };
        let surveyed = survey().map_err(error::io("read", disk.image.path()));
        disk.release(false);
        surveyed.map(|()| ranges)
    }

    /// Flushes the image, and unlocks it. No queue may be running.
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
