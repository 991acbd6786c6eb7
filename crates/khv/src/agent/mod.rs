//! The agent in a guest: reaching it, and waiting for it to report the end of the boot.

mod detach;
mod reach;
mod ready;

pub use detach::detach;
pub use reach::reach;
pub use ready::{Readiness, await_ready};
