//! How a disk is opened.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::Error;
use crate::request::SERIAL_LEN;

/// How a disk is opened. Start from [`Config::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// With `None` the image is raw, and is refused if it has another format's header.
    pub format: Option<Format>,
    /// The backing files that a qcow2 image may name, or folders that hold them.
    pub backing: Vec<PathBuf>,
    /// Refuse writes. Storage that is read-only is served so in any case.
    pub read_only: bool,
    /// Bypass the host's page cache.
    pub direct: bool,
    /// How many queues the driver may use, from 1 to 256. Each one in use has a thread.
    pub queues: u16,
    /// With `None` the engine is chosen to suit the storage.
    pub engine: Option<Engine>,
    /// Up to 20 bytes. With `None` it is the start of the image's file name.
    pub serial: Option<String>,
    /// The logical block size that the guest sees: a power of two from 512 to 65536.
    pub block_size: u32,
    /// The size that the guest should align its writes to. With `None` it is the storage's.
    pub physical_block_size: Option<u32>,
    /// Whether writes may complete before they are durable, until the guest chooses otherwise.
    pub write_cache: bool,
    /// Whether the guest may give space back.
    pub discard: bool,
    /// Hold the image's lock only while a queue runs, as the target of a live migration must.
    pub migratable: bool,
    /// How long to wait for the image's lock, which a killed daemon holds until its I/O has ended.
    pub lock_timeout: Duration,
    /// Erase the image's record of a failed flush, when its lock is first taken.
    pub forget_failed_flush: bool,
    /// Write to the image even if its storage has no locks.
    pub allow_unlocked: bool,
    /// Serve a running guest even if it was using another file, of which this is an exact copy.
    pub switch_image: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            format: None,
            backing: Vec::new(),
            read_only: false,
            direct: false,
            queues: 1,
            engine: None,
            serial: None,
            block_size: 512,
            physical_block_size: None,
            write_cache: true,
            discard: true,
            migratable: false,
            lock_timeout: Duration::from_secs(3),
            forget_failed_flush: false,
            allow_unlocked: false,
            switch_image: false,
        }
    }
}

impl Config {
    /// The most queues that a disk can have.
    pub const MAX_QUEUES: u16 = 256;

    pub(crate) fn check(&self) -> Result<(), Error> {
        let refuse = |message| Err(Error::Setting(message));
        if !(1..=Self::MAX_QUEUES).contains(&self.queues) {
            return refuse(format!(
                "cannot have {} queues: give 1 to {}",
                self.queues,
                Self::MAX_QUEUES
            ));
        }
        if let Some(serial) = self
            .serial
            .as_ref()
            .filter(|serial| serial.len() > SERIAL_LEN)
        {
            let len = serial.len();
            return refuse(format!(
                "the serial {serial:?} has {len} bytes: give at most {SERIAL_LEN}"
            ));
        }
        let sizes = [
            ("block size", self.block_size, 512, 64 << 10),
            (
                "physical block size",
                self.physical_block_size.unwrap_or(self.block_size),
                self.block_size,
                2 << 20,
            ),
        ];
        for (name, size, least, most) in sizes {
            if !size.is_power_of_two() || !(least..=most).contains(&size) {
                return refuse(format!(
                    "the {name} cannot be {size}: give a power of two from {least} to {most}"
                ));
            }
        }
        Ok(())
    }
}

/// How an image holds a disk's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "daemon", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Format {
    /// Byte for byte
    Raw,
    /// QEMU's copy-on-write format
    Qcow2,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
        })
    }
}

/// How bytes get to and from an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "daemon", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Engine {
    /// Copy from a mapping: for raw images in memory, as on tmpfs
    Mmap,
    /// Batches through io_uring: for raw images on disks
    #[cfg_attr(
        feature = "daemon",
        value(name = "io_uring", alias = "io-uring", alias = "uring")
    )]
    IoUring,
    /// One pread or pwrite at a time: works everywhere
    Sync,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mmap => "mmap",
            Self::IoUring => "io_uring",
            Self::Sync => "sync",
        })
    }
}
