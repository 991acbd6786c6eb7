//! What kind of board to boot.

use std::path::PathBuf;

/// The board's interrupt controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupts {
    /// An APLIC, whose software-set pending bit is the doorbell.
    Aplic,
    /// The same, delivering through IMSICs.
    AplicImsic,
    /// A PLIC, which software cannot raise, so the doorbell is an IPI.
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
    /// Boot the root on [`Kernel::checked`](crate::kernel::Kernel::checked), which has lockdep and KASAN.
    pub checked_kernel: bool,
    /// An OpenSBI tree to build KHV into, instead of Debian 13's. By default `$KHV_OPENSBI_SRC`.
    pub opensbi: Option<PathBuf>,
    /// Changes to that tree, once KHV is in it: a file, some text in it, and what replaces that.
    pub firmware_edits: Vec<[&'static str; 3]>,
    /// Leave KHV's nodes out of the device tree, so that the firmware finds room for itself.
    pub plain_tree: bool,
    /// Boot the root on the newest kernel of Debian 13's backports.
    pub backported_kernel: bool,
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
            firmware_edits: Vec::new(),
            plain_tree: false,
            backported_kernel: false,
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
