//! What the daemon needs of a guest and of the root alike.

use std::io::{self};

use khv_hartd::policy::Move;

/// The system that this daemon runs in.
pub trait System {
    /// Moves one hart. False means that there is none to move, as was cheap to find out.
    fn make(&mut self, step: Move) -> io::Result<bool>;
}
