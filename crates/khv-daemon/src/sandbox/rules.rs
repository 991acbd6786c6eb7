//! What a device adds to the sandbox.

use std::path::PathBuf;

use nix::libc;

use super::dialer::Dialer;

/// What a device needs beyond what every daemon may do.
///
/// Every daemon may use the descriptors that it holds, accept connections, start threads and map
/// memory that is not executable. It may not open a file, make a socket or an io_uring, start a
/// program or signal another process, and it has no capabilities.
#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    pub(super) syscalls: Vec<libc::c_long>,
    pub(super) ioctls: Vec<u32>,
    pub(super) fcntls: Vec<libc::c_int>,
    pub(super) ring_registrations: Option<Vec<u32>>,
    pub(super) socket_folders: Vec<PathBuf>,
    pub(super) dialers: Vec<Dialer>,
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
}
