//! What a daemon gives up before it reads its first byte from a guest.

mod dialer;
mod files;
pub(crate) mod frozen;
mod syscalls;

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

pub use self::dialer::Dialer;
use crate::{Flags, socket};

/// What a device needs beyond what every daemon may do.
///
/// Every daemon may use the descriptors that it holds, accept connections, start threads and map
/// memory that is not executable. It may not open a file, make a socket or an io_uring, start a
/// program or signal another process, and it has no capabilities.
#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    syscalls: Vec<libc::c_long>,
    ioctls: Vec<u32>,
    fcntls: Vec<libc::c_int>,
    ring_registrations: Option<Vec<u32>>,
    socket_folders: Vec<PathBuf>,
    dialers: Vec<Dialer>,
    /// The one socket that a daemon in client mode connects to.
    pub(crate) peer: Option<socket::Peer>,
}

impl Sandbox {
    /// No additions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows these `libc::SYS_` calls, with any arguments.
    pub fn syscalls(mut self, numbers: &[libc::c_long]) -> Self {
        self.syscalls.extend(numbers);
        self
    }

    /// Allows these ioctls.
    pub fn ioctls(mut self, requests: &[u32]) -> Self {
        self.ioctls.extend(requests);
        self
    }

    /// Allows these `fcntl` commands.
    pub fn fcntls(mut self, commands: &[libc::c_int]) -> Self {
        self.fcntls.extend(commands);
        self
    }

    /// Allows entering and enabling the rings that exist already, and these further
    /// `io_uring_register` opcodes.
    ///
    /// seccomp cannot see into a ring, so make each one disabled and restrict it, before serving.
    pub fn io_uring(mut self, registrations: &[u32]) -> Self {
        const IORING_REGISTER_ENABLE_RINGS: u32 = 12;
        let allowed = self.ring_registrations.get_or_insert_default();
        allowed.push(IORING_REGISTER_ENABLE_RINGS);
        allowed.extend(registrations);
        self
    }

    /// Allows connecting through `dialer`. Its paths may be links, and their folders may be made
    /// anew.
    pub fn dial(mut self, dialer: &Dialer) -> Self {
        self.dialers.push(dialer.clone());
        self
    }

    /// Allows connecting to Unix sockets under `folder`, which must exist. It is for sockets whose
    /// names are not known beforehand; [`dial`](Self::dial) is stricter.
    ///
    /// Where Landlock is too old to tell one folder's sockets from another's, this allows every
    /// Unix socket that the daemon's user may write to.
    pub fn connect_under(mut self, folder: impl Into<PathBuf>) -> Self {
        self.socket_folders.push(folder.into());
        self
    }

    /// Whether it connects to paths that seccomp knows.
    fn has_frozen_paths(&self) -> bool {
        self.peer.is_some() || !self.dialers.is_empty()
    }

    /// Confines this thread and all that it starts. Landlock and capabilities do not reach threads
    /// that are already running.
    pub(crate) fn close(&self, flags: &Flags) -> Result<()> {
        let step = |what: &str, result: Result<()>| {
            result.map_err(|cause| {
                anyhow!("cannot {what}: {cause}\n  to serve with no sandbox, give --sandbox off")
            })
        };
        step("drop privileges", drop_privileges(flags))?;
        step("apply the Landlock rules", files::restrict(self))?;
        step("apply the seccomp filter", syscalls::restrict(self))
    }
}

fn drop_privileges(flags: &Flags) -> Result<()> {
    // With no_new_privs set and no way to exec, the bounding set can never take effect.
    thread::set_no_new_privs(true)?;
    // Workers start later, and guest memory is mapped later.
    let mut kept = CapabilitySet::empty();
    kept.set(CapabilitySet::SYS_NICE, flags.rt_priority.is_some());
    kept.set(CapabilitySet::IPC_LOCK, flags.lock_memory);
    kept &= thread::capabilities(None)?.permitted;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(thread::set_capabilities(None, sets)?)
}
