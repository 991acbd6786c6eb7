//! A virtio block device for raw images, block devices and qcow2 images.
//!
//! [`Disk`] is a [`khv_transport::Device`], so it serves a KHV guest, a vhost-user frontend, or
//! the VMM that embeds it (see `examples/embedded.rs`). Turn the default features off to leave
//! out the `khv-blk` program and what it depends on.
//!
//! ```
//! use khv_blk::{Config, Disk};
//!
//! let image = tempfile::NamedTempFile::new()?;
//! let mut config = Config::default();
//! config.queues = 4;
//! let disk = Disk::open(image.path(), &config)?;
//! disk.resize(1 << 30)?;
//! disk.request_limit().set_rate(10_000);
//! # assert_eq!(disk.size(), 1 << 30);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A request passes through `handler`, which takes it off the ring, `request`, which checks it,
//! `pipeline`, which orders it and holds it while the storage is full, and an `engine`, which
//! moves its bytes to or from an `image`. During a `backup`, a change may wait before the pipeline.

mod backup;
mod backup_service;
mod buffers;
mod cache;
mod claims;
mod command;
mod counters;
mod device;
mod disk;
mod engine;
mod error;
mod fingerprint;
mod first_sector;
mod foreign;
mod handler;
mod image;
mod lease;
mod pipeline;
mod promise;
mod qcow2;
mod readers;
mod recall;
mod reply;
mod request;
mod room;
mod serial;
mod shared;
mod understudy;

pub use backup_service::BackupService;
pub use counters::Counts;
pub use disk::Disk;
pub use khv_client::{Error, ErrorKind};
pub use khv_options::library::disk::{Config, Engine, Format};

/// The unit of every position and size in the virtio protocol, whatever the block size.
const SECTOR_SIZE: u64 = 512;
