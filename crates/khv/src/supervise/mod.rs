//! Supervises a guest: its daemons, its reboots and crashes, changes to its file, and its end.
//!
//! One [`Supervisor`] serves `khv run` and `khv-guest@.service`. They differ only in their
//! [`Launcher`]: [`Children`] runs the daemons itself, and [`Units`] has systemd run them.
//!
//! It is one thread of tokio. Whatever can wait runs elsewhere: requests to the module on
//! `spawn_blocking`, and output on the threads of an [`Outlet`].

mod back_off;
mod children;
mod ending;
mod launcher;
mod life;
mod outlet;
mod reload;
mod stand_in;
mod supervisor;
mod units;
mod watch;

pub use children::Children;
pub use ending::Ending;
pub use launcher::Launcher;
pub use life::{Source, saved};
pub use outlet::{NOTES, Outlet, complain, note};
pub use reload::{Reloaded, release, reload};
pub use supervisor::{End, Supervisor};
pub use units::Units;
pub use watch::{Watch, blocking};
