//! The emulated board: QEMU's `virt` machine, with KHV's firmware and a Debian root.

mod debian;
mod device_tree;
mod machine;
mod qemu;

use std::path::PathBuf;

use anyhow::Result;

pub use self::device_tree::Layout;
pub use self::machine::{Machine, Stream};
use crate::command::Run;
use crate::kernel::Kernel;
use crate::workspace::Workspace;
use crate::{cross, files, firmware, root, sample, setup};

/// The board's interrupt controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupts {
    /// An APLIC, whose software-set pending bit is the doorbell.
    Aplic,
    /// The same, delivering through IMSICs.
    AplicImsic,
    /// A PLIC, which software cannot raise: the board has no doorbell.
    Plic,
    /// The PLIC of QEMU's `sifive_u`, which then is the machine. That has no disks, so the root has
    /// only busybox, KHV, and the sample guest without `rootfs.img`.
    SifiveU,
}

/// What kind of board to boot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// The number of harts.
    pub harts: u32,
    /// Bytes of memory, the pool included.
    pub memory: u64,
    /// QEMU's `-cpu`.
    pub cpu: String,
    /// The interrupt controller.
    pub interrupts: Interrupts,
    /// Boot OpenSBI without KHV. The root still tries to load khv.ko.
    pub stock_firmware: bool,
    /// Boot the root on [`Kernel::checked`], which has lockdep and KASAN.
    pub checked_kernel: bool,
    /// An OpenSBI tree to build KHV into, instead of Debian 13's. By default `$KHV_OPENSBI_SRC`.
    pub opensbi: Option<PathBuf>,
    /// Load `/opt/khv/khv.ko` at boot.
    pub load_module: bool,
    /// More Debian packages for the root. Each set makes a disk of its own in the cache.
    pub packages: Vec<String>,
    /// More arguments for QEMU.
    pub qemu_args: Vec<String>,
    /// More for the root's kernel command line.
    pub append: String,
    /// Device-tree source that is added after KHV's nodes.
    pub device_tree: String,
    /// Connect our terminal to the root's `/dev/hvc0`.
    pub terminal: bool,
    /// Boot Debian with systemd instead, with the packages in this folder in `/work`, uninstalled.
    pub debian: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            harts: 4,
            memory: 2 << 30,
            cpu: "rv64".into(),
            interrupts: Interrupts::Aplic,
            stock_firmware: false,
            checked_kernel: false,
            opensbi: std::env::var_os("KHV_OPENSBI_SRC").map(PathBuf::from),
            load_module: true,
            packages: Vec::new(),
            qemu_args: Vec::new(),
            append: String::new(),
            device_tree: String::new(),
            terminal: false,
            debian: None,
        }
    }
}

/// Builds `tests/counter`, a plugin for QEMU, and returns its path.
pub fn counter_plugin() -> Result<PathBuf> {
    let workspace = Workspace::load()?;
    let build = ["build", "--release", "--package=khv-counter"];
    let (mut cargo, _held) = cross::cargo_sharing_dependencies(&workspace, &build)?;
    cargo.capture()?;
    Ok(workspace.work("cargo/release/libkhv_counter.so"))
}

/// Everything that a board boots from.
struct Parts {
    firmware: PathBuf,
    kernel: PathBuf,
    initrd: Vec<u8>,
    /// The root's own, then the sample guest's.
    disks: [PathBuf; 2],
    /// Holds those of the files above that were made for this one boot.
    _scratch: Option<tempfile::TempDir>,
}

impl Config {
    /// Installs and builds whatever is missing or out of date, and boots the board.
    pub fn boot(&self) -> Result<Machine> {
        let layout = Layout::new(self.memory)?;
        Machine::boot(self, layout, &self.parts()?)
    }

    /// Does all that [`boot`](Self::boot) does before it starts QEMU.
    pub fn build(&self) -> Result<()> {
        self.parts().map(drop)
    }

    fn parts(&self) -> Result<Parts> {
        let workspace = Workspace::load()?;
        setup::install(&workspace)?;
        let _lock = files::lock(&workspace.work("build.lock"))?;
        let packages = Vec::from_iter(self.packages.iter().map(String::as_str));
        if let Some(work) = &self.debian {
            return debian::parts(&workspace, work, &packages);
        }
        let stock = Kernel::riscv()?;
        let checked = (self.checked_kernel.then(|| Kernel::checked(&workspace))).transpose()?;
        let kernel = checked.as_ref().unwrap_or(&stock);
        let firmware = if self.stock_firmware {
            firmware::stock()?
        } else {
            firmware::patched(&workspace, &firmware::source(self.opensbi.as_deref())?)?
        };
        let module = [
            kernel.khv_module(&workspace)?,
            cross::hypervisor(&workspace)?,
        ];
        let programs = cross::programs(&workspace)?;
        let guests = cross::test_guests(&workspace)?;
        let for_guests = Vec::from_iter(programs.iter().filter(|path| path.ends_with("khv-hartd")));
        let sample = sample::disk(&stock, &for_guests)?;
        let (modules, in_memory): (&[_], _) = match self.interrupts {
            Interrupts::SifiveU => (
                &["macb"],
                vec![kernel.image(), sample.with_file_name("initrd.img")],
            ),
            _ => (&["virtio_blk", "ext4", "crc32c_generic"], Vec::new()),
        };
        let payload = [
            ("", &module[..]),
            ("bin", &programs),
            ("tests", &guests),
            ("share", &in_memory),
        ];
        Ok(Parts {
            firmware,
            kernel: kernel.image(),
            initrd: root::initrd(kernel, modules, &payload)?,
            disks: [root::disk(kernel, &packages)?, sample],
            _scratch: None,
        })
    }
}
