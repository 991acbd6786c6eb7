//! Building the test programs, running them, and choosing which of their tests need to run.

mod groups;
mod program;
mod tally;

pub use self::groups::withheld_daemons;
pub(crate) use self::groups::{Group, Inputs};
pub(crate) use self::program::Program;
pub(crate) use self::tally::Tally;
