//! Boards other than the default one.

use xtask::board::{Config, Interrupts};

use crate::{Board, must};

/// Describes a board. Without changes it has 4 harts, 2 GiB and an APLIC.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder(Config);

impl Board {
    /// A default board, which earlier tests may have used.
    ///
    /// The last test's guests, processes, files, mounts and network devices are gone. If that test
    /// failed, or left what cannot be undone, the board is booted anew.
    pub fn shared() -> Self {
        Self::builder().shared()
    }

    /// Describes another board.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// The number of harts.
    pub fn harts(mut self, harts: u32) -> Self {
        self.0.harts = harts;
        self
    }

    /// The memory, such as `4G`. The pool is half of it, or all but 1 GiB if that is more.
    pub fn memory(mut self, size: &str) -> Self {
        self.0.memory = must(khv_units::parse_size(size).map_err(anyhow::Error::msg));
        self
    }

    /// QEMU's `-cpu`, such as `sifive-u54` or `rv64,h=false`.
    pub fn cpu(mut self, cpu: &str) -> Self {
        self.0.cpu = cpu.into();
        self
    }

    /// The interrupt controller.
    pub fn interrupts(mut self, interrupts: Interrupts) -> Self {
        self.0.interrupts = interrupts;
        self
    }

    /// Gives it IMSICs with a guest file for each hart, and an IOMMU. Its tree names no doorbell.
    pub fn imsics(self) -> Self {
        (self.interrupts(Interrupts::AplicImsic))
            .qemu_args(&["-machine", "aia-guests=1,iommu-sys=on"])
            .device_tree("&{/khv} { /delete-property/ khv,doorbell; /delete-property/ interrupts-extended; };")
            // It would block the root's own MSIs until the module is loaded.
            .qemu_args(&["-global", "riscv-iommu.off=false"])
            // Linux would wait for a driver of the IOMMU, which it lacks.
            .append("deferred_probe_timeout=0")
    }

    /// Boots OpenSBI without KHV. The root still tries to load the module.
    pub fn stock_firmware(mut self) -> Self {
        self.0.stock_firmware = true;
        self
    }

    /// Boots the root on a kernel with lockdep and KASAN. Its first build takes minutes.
    pub fn checked_kernel(mut self) -> Self {
        self.0.checked_kernel = true;
        self
    }

    /// Builds the firmware from another OpenSBI tree.
    pub fn opensbi(mut self, tree: &std::path::Path) -> Self {
        self.0.opensbi = Some(tree.into());
        self
    }

    /// Replaces some text in a file of the firmware's tree, to imitate a platform or take out a guard.
    pub fn edit_firmware(
        mut self,
        file: &'static str,
        old: &'static str,
        new: &'static str,
    ) -> Self {
        self.0.firmware_edits.push([file, old, new]);
        self
    }

    /// Leaves KHV's nodes out of the device tree. The board's `layout` is then not the firmware's.
    pub fn plain_tree(mut self) -> Self {
        self.0.plain_tree = true;
        self
    }

    /// Boots the root on the newest kernel of Debian 13's backports.
    pub fn backported_kernel(mut self) -> Self {
        self.0.backported_kernel = true;
        self
    }

    /// Leaves `/opt/khv/khv.ko` unloaded.
    pub fn without_module(mut self) -> Self {
        self.0.load_module = false;
        self
    }

    /// Adds Debian packages to the root, on a disk that is cached apart.
    pub fn packages(mut self, packages: &[&str]) -> Self {
        self.0
            .packages
            .extend(packages.iter().map(|name| name.to_string()));
        self
    }

    /// Makes the root Debian with systemd, with the packages of this folder in `/work`.
    pub fn debian(mut self, packages: &std::path::Path) -> Self {
        self.0.debian = Some(packages.into());
        self
    }

    /// Adds arguments for QEMU.
    pub fn qemu_args(mut self, args: &[&str]) -> Self {
        self.0
            .qemu_args
            .extend(args.iter().map(|arg| arg.to_string()));
        self
    }

    /// Adds to the root's kernel command line.
    pub fn append(mut self, words: &str) -> Self {
        self.0.append += &format!(" {words}");
        self
    }

    /// Adds device-tree source after KHV's nodes, such as `&{/khv} { ... };`.
    pub fn device_tree(mut self, source: &str) -> Self {
        self.0.device_tree += source;
        self
    }

    /// Like [`Board::shared`], for the tests that describe the same board.
    pub fn shared(self) -> Board {
        Board::acquire(self.0, true)
    }

    /// Boots a board for this test alone, and switches it off afterwards.
    pub fn boot(self) -> Board {
        Board::acquire(self.0, false)
    }
}
