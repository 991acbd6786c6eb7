//! A learning switch, whose ports are network devices in one process.
//!
//! It has no thread of its own. The worker that takes a frame from a guest's transmit ring checks
//! it (`packet`), finds its receivers (`table`), and copies it into their receive rings (`forward`,
//! `outlet`). A frame that cannot go there at once waits in its receiver's backlog, for that
//! port's own worker, which also does the offloads that its guest has declined (`finish`).

mod fabric;
mod finish;
mod forward;
mod member;
mod outlet;
mod packet;
mod table;

pub(crate) use fabric::Plug;
pub use fabric::Switch;
pub(crate) use finish::Finisher;
pub(crate) use forward::Forwarder;
pub use member::Sources;
pub(crate) use member::{Member, Sink};
pub(crate) use outlet::{Loan, Outlet};
