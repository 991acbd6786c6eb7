//! What a daemon gives up before it reads its first byte from a guest.

mod dialer;
mod files;
mod rules;
mod syscalls;

use anyhow::Result;
use khv_client::sys::{self, CapabilitySet, CapabilitySets};
use khv_options::Flags;

pub use self::dialer::Dialer;
pub use self::rules::Sandbox;
use crate::report::describe;

impl Sandbox {
    /// Confines this thread and all that it starts. Landlock and capabilities do not reach threads
    /// that are already running.
    pub(crate) fn close(&self, flags: &Flags) -> Result<()> {
        let step = |what: &str, result: Result<()>| {
            result.map_err(|cause| {
                describe(&cause)
                    .context(format!("cannot {what}"))
                    .remedy("to serve with no sandbox, give --sandbox off")
            })
        };
        step("drop privileges", drop_privileges(flags))?;
        step("apply the Landlock rules", files::restrict(self))?;
        Ok(step("apply the seccomp filter", syscalls::restrict(self))?)
    }
}

fn drop_privileges(flags: &Flags) -> Result<()> {
    // With no_new_privs set and no way to exec, the bounding set can never take effect.
    nix::sys::prctl::set_no_new_privs()?;
    // Workers start later, and guest memory is mapped later.
    let mut kept = CapabilitySet::empty();
    kept.set(CapabilitySet::SYS_NICE, flags.rt_priority.is_some());
    kept.set(CapabilitySet::IPC_LOCK, flags.lock_memory);
    kept &= sys::capabilities(None)?.permitted;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(sys::set_capabilities(None, sets)?)
}
