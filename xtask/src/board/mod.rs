//! The emulated board: QEMU's `virt` machine, with KHV's firmware and a Debian root.

mod config;
mod debian;
mod device_tree;
mod machine;
mod parts;
mod qemu;

use std::path::PathBuf;

use anyhow::Result;

pub use self::config::{Config, Interrupts};
pub use self::device_tree::Layout;
pub use self::machine::{Machine, Stream};
use self::parts::Parts;
use crate::command::Run;
use crate::kernel::Kernel;
use crate::workspace::Workspace;
use crate::{cross, files, firmware, root, sample, setup, u_boot};

/// Builds `tests/counter`, a plugin for QEMU, and returns its path.
pub fn counter_plugin() -> Result<PathBuf> {
    let workspace = Workspace::load()?;
    let build = ["build", "--release", "--package=khv-counter"];
    let (mut cargo, _held) = cross::cargo_sharing_dependencies(&workspace, &build)?;
    cargo.capture()?;
    Ok(workspace.work("cargo/release/libkhv_counter.so"))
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
        let other = match self.backported_kernel {
            true => Some(Kernel::backported()?),
            false => (self.checked_kernel.then(|| Kernel::checked(&workspace))).transpose()?,
        };
        let kernel = other.as_ref().unwrap_or(&stock);
        let firmware = if self.stock_firmware {
            firmware::stock()?
        } else {
            let source = firmware::source(self.opensbi.as_deref())?;
            firmware::patched(&workspace, &source, &self.firmware_edits)?
        };
        let loose = [
            kernel.khv_module(&workspace)?,
            cross::hypervisor(&workspace)?,
            u_boot::image()?,
        ];
        let programs = cross::programs(&workspace)?;
        let guests = cross::test_guests(&workspace)?;
        let sample = sample::disk(&workspace, &stock, &sample::own_programs(&programs))?;
        let (modules, in_memory): (&[_], _) = match self.interrupts {
            Interrupts::SifiveU => (
                &["macb"],
                vec![kernel.image(), sample.with_file_name("initrd.img")],
            ),
            // Later kernels have that checksum built in.
            _ if self.backported_kernel => (&["virtio_blk", "ext4"], Vec::new()),
            _ => (&["virtio_blk", "ext4", "crc32c_generic"], Vec::new()),
        };
        let payload = [
            ("", &loose[..]),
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
