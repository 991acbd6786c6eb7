//! One guest: its description, its life cycle, its log and its dump.

mod counters;
mod create;
pub mod dump;
mod handle;
mod lifecycle;
mod log;
mod pending;
mod record;
mod spec;
mod start;

pub use counters::{Backing, Counters};
pub(crate) use create::explain_for;
pub use handle::Guest;
pub use lifecycle::Forced;
pub use log::Log;
pub use record::{Policy, Record};
pub use spec::Spec;
pub(crate) use start::Prepared;
