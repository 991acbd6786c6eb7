//! What the guest loop needs of whoever runs the daemons.

use std::sync::Arc;

use khv_client::Result;

use crate::config::{Config, Device};
use crate::guest::Guest;

/// Runs a guest's daemons, and starts each again when it dies. Any call may be cancelled.
#[expect(async_fn_in_trait, reason = "the supervisor has one thread")]
pub trait Launcher {
    /// Whether the daemons are still tended once this process has ended.
    const OUTLIVES_SUPERVISOR: bool;

    /// The values that daemons get for keys that a file leaves out, where those are not their own.
    const DEFAULTS: &[(&str, &str)] = &[];

    /// Makes what must exist before a guest's file can be checked.
    fn make_ready_for(&self, _: &Config) -> Result<()> {
        Ok(())
    }

    /// Starts the daemon of each device whose slot has none, and returns when all these devices are
    /// ready. Fails if a daemon cannot start at all.
    async fn launch(&mut self, guest: &Arc<Guest>, devices: &[Device]) -> Result<()>;

    /// Ends every daemon that does not serve one of `devices` just as it is given. Tells whether
    /// there was one.
    async fn keep_only(&mut self, guest: u32, devices: &[Device]) -> Result<bool>;

    /// Ends the daemon of one slot.
    async fn end(&mut self, slot: u32);

    /// Tells all daemons to end, and does not wait for that.
    async fn dismiss(&mut self);

    /// Cleans up after the daemons that were dismissed. A guest that is `kept` still exists.
    async fn finish(&mut self, kept: bool);
}
