//! The host's side of a disk: a file or block device, its lock, and its record of failed flushes.

mod bounce;
mod byte_lock;
mod claim;
mod file;
mod flush;
mod identity;
mod io;
mod io_state;
mod length;
mod lock;
mod mapped;
mod medium;
mod open;
mod space;

pub(crate) use byte_lock::lock_call;
pub(crate) use file::{Access, ImageFile};
pub(crate) use flush::{FlushRecord, flush_backing_file};
pub(crate) use medium::Medium;
