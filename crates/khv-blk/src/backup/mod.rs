//! Backups of a running guest: the disk as it was at one instant, and what has changed since others.
//!
//! Every change passes its queue's `gate`, which marks it for the `ledger` of checkpoints. To make
//! an `instant`, a `session` shuts the `door` until no queue has a request under way. From then on
//! a gate detains each change until the `saver` has copied the bytes that it would overwrite.
//!
//! Only `source` knows the image's format. The other end is the crate khv-backup.

mod attribute;
mod bits;
mod door;
mod gate;
mod instant;
mod ledger;
mod saver;
mod session;
mod source;
mod writers;

pub(crate) use gate::Gate;
pub(crate) use ledger::Backups;
pub(crate) use session::Session;
pub(crate) use source::Source;
