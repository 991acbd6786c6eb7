//! What a guest boots, and on which kind of machine.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use khv_abi::traits::*;
use khv_client::{Context, Error, ErrorKind, Result};
use nix::errno::Errno;
use nix::libc;
use serde::{Deserialize, Serialize};

use super::cmdline::{self, CommandLine};

/// What a guest with no kernel starts in, from the package or else from the tarball.
const LOADERS: [&str; 2] = ["/usr/lib/khv/u-boot.bin", "/usr/local/lib/khv/u-boot.bin"];

/// The kind of machine that a guest is shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Profile {
    /// KHV's own, with a command line for Linux.
    #[default]
    Default,
    /// As near to QEMU's virt as can be, for programs that were built for that.
    Virt,
}

/// How a guest finds its daemons' virtio devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// As nodes of its device tree.
    #[default]
    Mmio,
    /// On a PCI bus, with MSI-X if it has interrupt files.
    Pci,
}

/// Which interrupt controller a guest asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Interrupts {
    /// Its harts' interrupt files if it can have them and its kernel has the drivers, else a PLIC.
    #[default]
    Auto,
    /// A PLIC.
    Plic,
    /// Its harts' interrupt files, and an APLIC.
    Imsic,
}

/// Whether a Linux guest gets a /dev/console that writes to its log, unless it names another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shown {
    /// It does not.
    #[default]
    No,
    /// It does, but nobody can type there.
    OutputOnly,
    /// It does, and a daemon takes keys for it.
    Terminal,
}

/// What a guest boots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Boot {
    /// A RISC-V Image or ELF file, compressed or not. If this is empty, the guest boots from its disks.
    pub kernel: PathBuf,
    /// The kernel has no header: it is copied to the start of memory, and entered there.
    pub flat: bool,
    /// An initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The user's part of the kernel's command line.
    pub append: String,
    /// The kind of machine.
    #[serde(default)]
    pub machine: Profile,
    /// With [`Profile::Virt`]: virtio-mmio has version 2, and not QEMU's default of 1.
    #[serde(default)]
    pub modern_virtio: bool,
    /// How it finds its virtio devices.
    #[serde(default)]
    pub transport: Transport,
    /// Its interrupt controller.
    #[serde(default)]
    pub interrupts: Interrupts,
    /// For a sealed guest: the only digest that it may start with, in lower-case hexadecimal.
    #[serde(default)]
    pub digest: Option<String>,
    #[serde(default)]
    pub(crate) console: Shown,
}

impl Boot {
    /// A kernel alone.
    pub fn new(kernel: impl Into<PathBuf>) -> Self {
        Self {
            kernel: kernel.into(),
            flat: false,
            initrd: None,
            append: String::new(),
            machine: Profile::Default,
            modern_virtio: false,
            transport: Transport::Mmio,
            interrupts: Interrupts::Auto,
            digest: None,
            console: Shown::No,
        }
    }

    /// No kernel: a boot loader in the guest finds one on its disks.
    pub fn from_disk() -> Self {
        Self::new("")
    }

    /// Whether there is no kernel.
    pub fn is_from_disk(&self) -> bool {
        self.kernel.as_os_str().is_empty()
    }

    /// Whether KHV has no say in the guest's command line, so that the tree names its console.
    pub fn is_foreign(&self) -> bool {
        self.is_from_disk() || self.machine == Profile::Virt
    }

    /// The file that the guest starts in.
    pub(crate) fn first_file(&self) -> &Path {
        match self.is_from_disk() {
            true => Path::new(LOADERS[usize::from(!Path::new(LOADERS[0]).exists())]),
            false => &self.kernel,
        }
    }

    /// The guest's `TRAIT_` bits, given whether its kernel has Linux's header, and whether the
    /// board has traits at all.
    pub(crate) fn traits(&self, linux: bool, has_traits: bool) -> Result<u32> {
        if !has_traits && self.is_foreign() {
            let problem = "this board's firmware or module is too old for --machine virt, and for booting from a disk";
            return Err(Error::new(ErrorKind::Unsupported, problem)
                .remedy("upgrade both (docs/install.md)"));
        }
        let is_virt = self.machine == Profile::Virt;
        let needs_console = has_traits
            && linux
            && self.console != Shown::No
            && !cmdline::names_console(&self.append);
        let traits = [
            (TRAIT_VIRT, is_virt),
            (
                TRAIT_LEGACY_VIRTIO,
                is_virt && !self.modern_virtio && self.transport == Transport::Mmio,
            ),
            (TRAIT_CONSOLE, self.is_foreign() || needs_console),
            (
                TRAIT_PCI | TRAIT_VIRTIO_PCI,
                self.transport == Transport::Pci,
            ),
            (TRAIT_BOOT_ON_MINIMUM, self.is_from_disk() && !is_virt),
        ];
        Ok(traits.into_iter().filter(|it| it.1).map(|it| it.0).sum())
    }

    /// The command line of a guest that has these traits, and boots with `harts` harts.
    pub(crate) fn command_line(&self, traits: u32, harts: u32) -> Result<CommandLine> {
        match (self.is_foreign(), traits & TRAIT_CONSOLE) {
            (true, _) => CommandLine::unchanged(&self.append),
            (false, 0) => CommandLine::new(&self.append, harts),
            (false, _) => {
                CommandLine::with_console(&self.append, harts, self.console == Shown::Terminal)
            }
        }
    }

    /// Refuses what contradicts the rest.
    pub(crate) fn check(&self) -> Result<()> {
        if self.modern_virtio && self.machine != Profile::Virt {
            Err(Error::invalid("modern_virtio is only for the machine virt")
                .remedy("leave it out: the default machine's virtio is always modern"))
        } else if self.is_from_disk()
            && (self.flat || self.initrd.is_some() || !self.append.is_empty())
        {
            Err(Error::invalid("no kernel is named, and append, initrd and flat are for one")
                .remedy("name a kernel, or leave those out to boot the disk with its own command line"))
        } else if self.is_from_disk() && !self.first_file().exists() {
            let problem = format!(
                "no kernel is named, and the boot loader {} is missing",
                LOADERS[0]
            );
            Err(Error::new(ErrorKind::NotFound, problem)
                .remedy("name a kernel, or install the loader (docs/disk-boot.md)"))
        } else {
            Ok(())
        }
    }

    /// The same files, named so that a command in any other folder finds them. Links stay links,
    /// so that a restart follows one that has been pointed at a newer kernel.
    pub(crate) fn absolute(&self) -> Result<Self> {
        let absolute =
            |path: &PathBuf| std::path::absolute(path).context(|| format!("the path {path:?}"));
        Ok(Self {
            kernel: match self.is_from_disk() {
                true => PathBuf::new(),
                false => absolute(&self.kernel)?,
            },
            initrd: self.initrd.as_ref().map(absolute).transpose()?,
            ..self.clone()
        })
    }

    /// The kernel, then any initrd.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        std::iter::once(self.first_file()).chain(self.initrd.as_deref())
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
fn has_writer(path: &Path) -> bool {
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
