//! The files that a guest boots from.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use khv_client::{Context, Error, ErrorKind, Result};
use nix::errno::Errno;
use nix::libc;
use serde::{Deserialize, Serialize};

/// What a guest boots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Boot {
    /// A RISC-V Image or ELF file, compressed or not.
    pub kernel: PathBuf,
    /// The kernel has no header: it is copied to the start of memory, and entered there.
    pub flat: bool,
    /// An initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The user's part of the kernel's command line.
    pub append: String,
}

impl Boot {
    /// A kernel alone.
    pub fn new(kernel: impl Into<PathBuf>) -> Self {
        Self {
            kernel: kernel.into(),
            flat: false,
            initrd: None,
            append: String::new(),
        }
    }

    /// The same files, named so that a command in any other folder finds them. Links stay links,
    /// so that a restart follows one that has been pointed at a newer kernel.
    pub(crate) fn absolute(&self) -> Result<Self> {
        let absolute =
            |path: &PathBuf| std::path::absolute(path).context(|| format!("the path {path:?}"));
        Ok(Self {
            kernel: absolute(&self.kernel)?,
            initrd: self.initrd.as_ref().map(absolute).transpose()?,
            ..self.clone()
        })
    }

    /// The kernel, then any initrd.
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.kernel).chain(&self.initrd)
    }

    /// Refuses a file that is being copied. An initrd or a raw kernel does not record its length,
    /// so nothing else would show that half of it is missing.
    pub(crate) fn check_whole(&self) -> Result<()> {
        match self.files().find(|path| has_writer(path)) {
            Some(path) => Err(Error::new(
                ErrorKind::Busy,
                format!("{} is still being written", path.display()),
            )
            .remedy("wait for the program that has it open")),
            None => Ok(()),
        }
    }
}

/// The kernel refuses a read lease on a file that any process has open for writing.
fn has_writer(path: &PathBuf) -> bool {
    /// The C library's headers have it, and the libc crate does not.
    const F_SETSIG: i32 = 10;

    let Ok(file) = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
    else {
        return false;
    };
    // NFS and SMB also refuse a lease whenever their server has not lent them the file.
    const REMOTE: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    if nix::sys::statfs::fstatfs(&file)
        .is_ok_and(|it| REMOTE.contains(&(it.filesystem_type().0 as u32)))
    {
        return false;
    }
    // SAFETY: these commands take numbers. A writer that comes before the file is closed breaks
    // the lease with SIGURG, which is ignored, in place of SIGIO, which would end this process.
    let leased = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG);
        libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK)
    };
    Errno::result(leased) == Err(Errno::EAGAIN)
}
