//! One guest: its description, its life cycle, its log, its dump and its debugger.

mod counters;
mod create;
pub mod debugger;
mod digest;
pub mod dump;
mod ending;
mod functions;
mod handle;
mod interrupts;
mod lifecycle;
mod log;
mod machine;
mod pause;
mod pending;
mod record;
mod spec;
mod start;

pub use counters::{Backing, Counters};
pub(crate) use create::explain_for;
pub use digest::parse_digest;
pub use handle::Guest;
pub(crate) use interrupts::check_interrupts;
pub use lifecycle::Forced;
pub use log::Log;
pub use record::Record;
pub(crate) use spec::check_watchdog;
pub use spec::{Policy, Spec};
pub(crate) use start::Prepared;
