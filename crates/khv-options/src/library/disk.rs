//! How a disk is opened.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

#[cfg(feature = "clap")]
use clap::{ArgAction, builder::BoolishValueParser};
use khv_client::{Error, Result};

/// The most bytes in a serial (virtio 1.2, 5.2.6).
pub const SERIAL_LEN: usize = 20;

/// How a disk is opened. Start from [`Config::default`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[non_exhaustive]
pub struct Config {
    /// The image's format. It is never guessed: without this the image is raw, and is refused if it
    /// has another format's header
    #[cfg_attr(feature = "clap", arg(long, ignore_case = true))]
    pub format: Option<Format>,

    /// A backing file that a qcow2 image may name, or a folder of them
    #[cfg_attr(feature = "clap", arg(long, value_name = "PATH"))]
    pub backing: Vec<PathBuf>,

    /// The file that holds a qcow2 image's data, if that is not the image itself. The guest writes to it
    #[cfg_attr(feature = "clap", arg(long, value_name = "PATH"))]
    pub data_file: Option<PathBuf>,

    /// Refuse writes, and let other readers share the image
    #[cfg_attr(feature = "clap", arg(long, alias = "readonly"))]
    pub read_only: bool,

    /// Bypass the host's page cache
    #[cfg_attr(feature = "clap", arg(long))]
    pub direct: bool,

    /// How many queues the guest may use, each with a thread [default: 1 for a KHV guest, else 256]
    // A frontend picks its own number, and QEMU wants one for each CPU. A KHV guest's driver would
    // set up all that it is offered.
    #[cfg_attr(
        feature = "clap",
        arg(
            long,
            value_name = "N",
            alias = "num-queues",
            hide_default_value = true
        )
    )]
    #[cfg_attr(
        feature = "clap",
        arg(
            default_value = "256",
            default_value_if("guest", clap::builder::ArgPredicate::IsPresent, "1")
        )
    )]
    pub queues: u16,

    /// How to reach the storage [default: what suits it]
    #[cfg_attr(feature = "clap", arg(long, ignore_case = true))]
    pub engine: Option<Engine>,

    /// The disk's serial, of up to 20 bytes [default: the image's file name]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT"))]
    pub serial: Option<String>,

    /// The logical block size that the guest sees: a power of two up to 64K
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = small_size))]
    #[cfg_attr(
        feature = "clap",
        arg(default_value = "512", alias = "logical-block-size")
    )]
    pub block_size: u32,

    /// The size that the guest should align writes to [default: the storage's]
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = small_size))]
    pub physical_block_size: Option<u32>,

    /// With off, every write is flushed before it completes. The guest can switch this
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off", default_value = "on", action = ArgAction::Set))]
    #[cfg_attr(feature = "clap", arg(value_parser = BoolishValueParser::new(), hide_possible_values = true))]
    pub write_cache: bool,

    /// With off, the guest cannot make holes in the image
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off", default_value = "on", action = ArgAction::Set))]
    #[cfg_attr(feature = "clap", arg(value_parser = BoolishValueParser::new(), hide_possible_values = true))]
    pub discard: bool,

    /// How long to wait for another process to unlock the image
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME", default_value = "3s"))]
    #[cfg_attr(feature = "clap", arg(value_parser = khv_units::parse_duration))]
    pub lock_timeout: Duration,

    /// Write to the image even if its storage has no locks, as on NFS with no lock daemon
    #[cfg_attr(feature = "clap", arg(long))]
    pub allow_unlocked: bool,

    /// Lock the image only while the guest uses it, as the target of a live migration must
    #[cfg_attr(feature = "clap", arg(long, alias = "incoming", help_heading = super::BY_HAND))]
    pub migratable: bool,

    /// Let flushes succeed again, after one has failed
    #[cfg_attr(feature = "clap", arg(long, help_heading = super::BY_HAND))]
    pub forget_failed_flush: bool,

    /// Move a running guest over to this image, which must be an exact copy of its disk
    #[cfg_attr(feature = "clap", arg(long, help_heading = super::BY_HAND))]
    pub switch_image: bool,
}

#[cfg(feature = "clap")]
fn small_size(text: &str) -> Result<u32> {
    let size = khv_units::parse_size(text)?;
    size.try_into()
        .map_err(|_| Error::invalid(format!("{text:?} is far too large")))
}

impl Default for Config {
    fn default() -> Self {
        Self {
            format: None,
            backing: Vec::new(),
            data_file: None,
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

    /// Refuses a value that is out of range, or that contradicts another.
    pub fn check(&self) -> Result<()> {
        let refuse = |problem: &str, remedy: &str| Err(Error::invalid(problem).remedy(remedy));
        let (queues, serial) = (self.queues, self.serial.as_deref().unwrap_or_default());
        if !(1..=Self::MAX_QUEUES).contains(&queues) {
            return refuse(
                &format!("cannot have {queues} queues"),
                &format!("give 1 to {}", Self::MAX_QUEUES),
            );
        }
        if serial.len() > SERIAL_LEN {
            let problem = format!("the serial {serial:?} has {} bytes", serial.len());
            return refuse(&problem, &format!("give at most {SERIAL_LEN}"));
        }
        let physical = self.physical_block_size.unwrap_or(self.block_size);
        for (name, size, least, most) in [
            ("block size", self.block_size, 512, 64 << 10),
            ("physical block size", physical, self.block_size, 2 << 20),
        ] {
            if !size.is_power_of_two() || !(least..=most).contains(&size) {
                let remedy = format!("give a power of two from {least} to {most}");
                return refuse(&format!("the {name} cannot be {size}"), &remedy);
            }
        }
        if self.data_file.is_some() && self.format != Some(Format::Qcow2) {
            let remedy = "give the format qcow2, or leave the data file out";
            return refuse("only a qcow2 image has a data file", remedy);
        }
        Ok(())
    }
}

/// How an image holds a disk's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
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
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Engine {
    /// Copy from a mapping: for images in memory, as on tmpfs
    Mmap,
    /// Batches through io_uring: for images on disks
    #[cfg_attr(
        feature = "clap",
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
