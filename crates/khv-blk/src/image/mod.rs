//! The host's side of a disk: a file or block device, its lock, and its record of failed flushes.

mod bounce;
mod claim;
mod file;
mod flush;
mod identity;
mod io;
mod length;
mod lock;
mod space;

pub(crate) use file::{Access, ImageFile};
pub(crate) use flush::{FlushRecord, flush_backing_file};
pub(crate) use lock::lock_call;
