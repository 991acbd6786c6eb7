//! Backs up disks that khv-blk serves, as they were at one instant, while their guest runs.
//!
//! A [`Backup`] writes qcow2 files, and an [`Export`] serves the instant over NBD. Each takes the
//! sockets of the disks' daemons, and talks [`khv_client::backup`] to them.
//!
//! ```no_run
//! use khv_backup::{Backup, Options};
//!
//! let mut options = Options::default();
//! options.incremental = true;
//! let backup = Backup::start(&["root.sock", "data.sock"], "/backups/web".as_ref(), &options)?;
//! // The guest may change its disks from here on, and the backup does not see that.
//! let report = backup.finish(|done, total| Ok(eprintln!("{done} of {total} bytes")))?;
//! for disk in report.disks {
//!     println!("{}", disk.file.display());
//! }
//! # Ok::<(), khv_client::Error>(())
//! ```

mod backup;
mod copy;
mod export;
mod folder;
mod listener;
mod manifest;
mod names;
pub mod nbd;
mod qcow2;
mod remote;

pub use backup::{Backup, DiskReport, Options, Report};
pub use export::{Export, ExportReport, ExportedDisk};
