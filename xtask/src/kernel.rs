//! Debian's stock riscv64 kernel, its modules, and khv.ko built against its headers.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::apt::{self, Archive};
use crate::cache::{self, fingerprint};
use crate::command::{Run, tool};
use crate::files;
use crate::firmware::{self, HEADER};
use crate::workspace::{self, Workspace};

/// A Debian kernel package, unpacked.
#[derive(Hash)]
pub struct Kernel {
    tree: PathBuf,
    release: String,
}

impl Kernel {
    /// The kernel that is unpacked in `tree`, whose modules `depmod` has indexed.
    fn open(tree: PathBuf) -> Result<Self> {
        let modules = files::list(&tree.join("lib/modules"))?;
        let release = modules.first().and_then(|dir| dir.file_name()?.to_str());
        let release = release
            .context("the kernel package has no modules")?
            .to_owned();
        Ok(Self { tree, release })
    }

    /// The kernel of the root and of the sample guest, with its headers.
    pub fn riscv() -> Result<Self> {
        Self::open(cache::entry("kernel", apt::RISCV, |tree| {
            let apt = apt::RISCV.open()?;
            let image = apt.dependency("linux-image-riscv64", "linux-image-")?;
            let headers = image.replace("linux-image-", "linux-headers-");
            let common = apt.dependency(&headers, "linux-headers-")?;
            let kbuild = apt.dependency(&headers, "linux-kbuild-")?;
            apt.unpack(&[&image, &headers, &common], tree)?;
            drop(apt);
            files::symlink("usr/lib", &tree.join("lib"))?;
            let kernel = Self::open(tree.to_owned())?;
            kernel.index_modules(tree)?;

            let headers = tree.join("usr/src").join(headers);
            let makefile = format!(
                "include $(dir $(realpath $(lastword $(MAKEFILE_LIST))))../{common}/Makefile\n"
            );
            files::write(&headers.join("Makefile"), makefile)?;
            // With this, the build would want pahole, to describe the module's types.
            fs::remove_file(headers.join("vmlinux"))?;
            unpack_kbuild(&kernel.release, &tree.join("usr/lib").join(kbuild))
        })?)
    }

    /// The uncompressed kernel.
    pub fn image(&self) -> PathBuf {
        self.tree.join(format!("boot/vmlinux-{}", self.release))
    }

    /// Puts these modules and those that they need into a root file system, ready for `modprobe`.
    /// They are decompressed here, which is slow under emulation.
    pub(crate) fn install_modules(&self, names: &[&str], root: &Path) -> Result<()> {
        let mut modprobe = tool("modprobe");
        modprobe.args([
            "--all",
            "--show-depends",
            "--config=/dev/null",
            "--set-version",
            &self.release,
        ]);
        let plan = modprobe
            .arg("--dirname")
            .arg(&self.tree)
            .args(names)
            .capture()?;
        let modules =
            BTreeSet::from_iter(plan.lines().filter_map(|line| line.strip_prefix("insmod ")));
        for module in modules {
            let module = Path::new(module.trim_end());
            let copy = root.join(module.strip_prefix(&self.tree)?);
            files::copy(module, &copy)?;
            tool("xz").arg("--decompress").arg(copy).capture()?;
        }
        for list in [
            "modules.builtin",
            "modules.builtin.modinfo",
            "modules.order",
        ] {
            let list = Path::new("lib/modules").join(&self.release).join(list);
            files::copy(&self.tree.join(&list), &root.join(&list))?;
        }
        self.index_modules(root)
    }

    fn index_modules(&self, root: &Path) -> Result<()> {
        tool("depmod")
            .arg("--basedir")
            .arg(root)
            .arg(&self.release)
            .capture()
            .map(drop)
    }

    /// Builds khv.ko.
    pub(crate) fn khv_module(&self, workspace: &Workspace) -> Result<PathBuf> {
        let source = workspace::path("kernel-module");
        let header = firmware::abi_header(workspace)?.join(HEADER);
        let entry = cache::entry(
            "module",
            (self, fingerprint(&header)?, fingerprint(&source)?),
            |dir| {
                let build = tempfile::tempdir()?;
                files::overlay(&source, build.path())?;
                files::copy(&header, &build.path().join(HEADER))?;
                firmware::make(
                    &self
                        .tree
                        .join(format!("usr/src/linux-headers-{}", self.release)),
                )
                .arg(format!("M={}", build.path().display()))
                .args(["CC=riscv64-linux-gnu-gcc", "modules"])
                .capture()?;
                let mut strip = tool("riscv64-linux-gnu-strip");
                strip
                    .arg("--strip-debug")
                    .arg(build.path().join("khv.ko"))
                    .arg("-o")
                    .arg(dir.join("khv.ko"));
                strip.capture().map(drop)
            },
        )?;
        Ok(entry.join("khv.ko"))
    }
}

/// Unpacks, as `dir`, Kbuild's programs of the kernel's series that can run on this machine.
fn unpack_kbuild(release: &str, dir: &Path) -> Result<()> {
    let suite = match apt::host_suite()?.as_str() {
        "bookworm" => "bookworm-backports",
        _ => apt::BOARD_SUITE,
    };
    let apt = Archive {
        suite,
        architecture: &apt::host_architecture()?,
    }
    .open()?;
    let series = release.split('.').take(2).collect::<Vec<_>>().join(".");
    let package = apt.last_named(&format!("linux-kbuild-{series}."))?;
    let unpacked = dir.with_file_name("kbuild");
    apt.unpack(&[&package], &unpacked)?;
    files::symlink(Path::new("kbuild/usr/lib").join(package), dir)
}
