//! What every device's `Options` can tell.

use std::any::Any;
use std::fmt::Debug;

use khv_client::Result;

use super::{Flags, Resource};

/// A daemon's whole command line.
pub trait Options: Any + Debug + Send + Sync {
    /// The part that all daemons share.
    fn flags(&self) -> &Flags;

    /// Names the device, such as `blk:/srv/root.img`, so that a restarted daemon finds its slot.
    fn identity(&self) -> String;

    /// Refuses values that are out of range or contradict each other. It looks at no file.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Everything outside the daemon that it uses.
    fn resources(&self) -> Result<Vec<Resource>> {
        Ok(Vec::new())
    }

    /// Refuses what is in the files that it names, once those are known to be there. The daemon
    /// finds the same as it opens them.
    fn check_contents(&self) -> Result<()> {
        Ok(())
    }
}
