//! The board's kernels, their modules, and ours built against their headers.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::apt::{self, Archive};
use crate::cache::{self, fingerprint};
use crate::command::{Run, tool};
use crate::firmware::{self, HEADER};
use crate::workspace::{self, Workspace};
use crate::{files, linux};

/// The module for a Linux guest's channels, which is built beside khv.ko.
pub const GUEST_MODULE: &str = "khv-channel.ko";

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
            let kernel = Self::settle(tree, &headers, &common)?;
            unpack_kbuild(&kernel.release, &tree.join("usr/lib").join(kbuild))
        })?)
    }

    /// The newest kernel of Debian 13's backports of which the mirror has every file, with its headers.
    pub fn backported() -> Result<Self> {
        Self::open(cache::entry("kernel", apt::BACKPORTS, |tree| {
            let host = apt::host_architecture()?;
            let host = Archive {
                architecture: &host,
                ..apt::BACKPORTS
            };
            let names = apt::BACKPORTS.open()?.named("linux-binary-")?;
            let mut versions = Vec::from_iter(
                names
                    .iter()
                    .filter_map(|it| it.strip_prefix("linux-binary-")?.strip_suffix("-riscv64")),
            );
            versions.sort_by_key(|it| {
                Vec::from_iter(it.split(['.', '+']).map(|it| it.parse::<u32>().ok()))
            });
            for version in versions.iter().rev() {
                let own = ["headers", "base", "binary", "modules"]
                    .map(|it| format!("linux-{it}-{version}-riscv64"));
                let (common, kbuild) = (
                    format!("linux-headers-{version}-common"),
                    format!("linux-kbuild-{version}"),
                );
                let all = Vec::from_iter(own.iter().chain([&common]).map(String::as_str));
                let has_tools = host.open()?.unpack(&[&kbuild], tree).is_ok();
                if has_tools && apt::BACKPORTS.open()?.unpack(&all, tree).is_ok() {
                    let image = tree.join(format!("usr/lib/modules/{version}-riscv64/vmlinuz"));
                    files::copy(
                        &image,
                        &tree.join(format!("boot/vmlinux-{version}-riscv64")),
                    )?;
                    Self::settle(tree, &own[0], &common)?;
                    return lend_c_library(host.architecture, &tree.join("usr/lib").join(kbuild));
                }
            }
            bail!("the mirror has none of the kernels {versions:?}")
        })?)
    }

    /// Makes unpacked packages usable where they are. The two names are those of the headers' packages.
    fn settle(tree: &Path, headers: &str, common: &str) -> Result<Self> {
        files::symlink("usr/lib", &tree.join("lib"))?;
        let kernel = Self::open(tree.to_owned())?;
        kernel.index_modules(tree)?;

        let headers = tree.join("usr/src").join(headers);
        let makefile = format!(
            "include $(dir $(realpath $(lastword $(MAKEFILE_LIST))))../{common}/Makefile\n"
        );
        let output = "KBUILD_OUTPUT := $(dir $(realpath $(lastword $(MAKEFILE_LIST))))\n";
        let is_apart =
            String::from_utf8(files::read(&headers.join("Makefile"))?)?.contains("KBUILD_OUTPUT");
        files::write(
            &headers.join("Makefile"),
            if is_apart {
                output.to_owned() + &makefile
            } else {
                makefile
            },
        )?;
        // With this, the build would want pahole, to describe the module's types.
        fs::remove_file(headers.join("vmlinux"))?;
        Ok(kernel)
    }

    /// The kernel of `xtask/checked.config`, which takes minutes to build the first time.
    pub fn checked(workspace: &Workspace) -> Result<Self> {
        let fragment = files::read(&workspace::path("xtask/checked.config"))?;
        Self::open(linux::build(workspace, &String::from_utf8(fragment)?)?)
    }

    /// The uncompressed kernel.
    pub fn image(&self) -> PathBuf {
        self.tree.join(format!("boot/vmlinux-{}", self.release))
    }

    /// The folder of its boards' device trees.
    pub(crate) fn trees(&self) -> PathBuf {
        (self.tree).join(format!("usr/lib/linux-image-{}", self.release))
    }

    /// The folder that modules are built against.
    pub fn headers(&self) -> PathBuf {
        (self.tree).join(format!("usr/src/linux-headers-{}", self.release))
    }

    /// Puts these modules and those that they need into a root file system, ready for `modprobe`.
    /// They are decompressed here, which is slow under emulation.
    pub(crate) fn install_modules(&self, names: &[&str], root: &Path) -> Result<()> {
        let lists = Path::new("lib/modules").join(&self.release);
        // A kernel that was built here has all of its drivers inside.
        if self.tree.join(&lists).join("kernel").exists() {
            self.copy_modules(names, root)?;
        }
        for list in [
            "modules.builtin",
            "modules.builtin.modinfo",
            "modules.order",
        ] {
            let list = lists.join(list);
            files::copy(&self.tree.join(&list), &root.join(&list))?;
        }
        self.index_modules(root)
    }

    fn copy_modules(&self, names: &[&str], root: &Path) -> Result<()> {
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
            tool("xz")
                .args(["--decompress", "--force"])
                .arg(copy)
                .capture()?;
        }
        Ok(())
    }

    /// Adds a module of our own to a root file system, before [`install_modules`](Self::install_modules).
    pub(crate) fn add_module(&self, module: &Path, root: &Path) -> Result<()> {
        let folder = root.join("lib/modules").join(&self.release).join("extra");
        files::copy(module, &folder.join(module.file_name().unwrap_or_default()))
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
        self.module(workspace, "kernel-module", "khv.ko")
    }

    /// Builds the module `name` from a folder of the checkout. It can include KHV's C header.
    pub fn module(&self, workspace: &Workspace, folder: &str, name: &str) -> Result<PathBuf> {
        self.module_with(workspace, folder, name, &[])
    }

    /// The same with build options, such as `KHV_VM_GUESTS=n`.
    pub fn module_with(
        &self,
        workspace: &Workspace,
        folder: &str,
        name: &str,
        options: &[&str],
    ) -> Result<PathBuf> {
        let source = workspace::path(folder);
        let header = firmware::abi_header(workspace)?.join(HEADER);
        let entry = cache::entry(
            "module",
            (self, fingerprint(&header)?, fingerprint(&source)?, options),
            |dir| compile_with(&self.headers(), &source, &header, options, dir),
        )?;
        Ok(entry.join(name))
    }
}

/// Builds the modules in `source` with KHV's C `header`, and puts them into the folder `into`.
pub(crate) fn compile_module(
    kernel_headers: &Path,
    source: &Path,
    header: &Path,
    into: &Path,
) -> Result<()> {
    compile_with(kernel_headers, source, header, &[], into)
}

fn compile_with(
    kernel_headers: &Path,
    source: &Path,
    header: &Path,
    options: &[&str],
    into: &Path,
) -> Result<()> {
    let build = tempfile::tempdir()?;
    files::overlay(source, build.path())?;
    files::copy(header, &build.path().join(HEADER))?;
    firmware::make(kernel_headers)
        .arg(format!("M={}", build.path().display()))
        .args(["ARCH=riscv", "CROSS_COMPILE=riscv64-linux-gnu-"])
        // Debian's headers ask for the very version of gcc that built their kernel.
        .args(["CC=riscv64-linux-gnu-gcc", "modules"])
        // Debian 12's lacks that option, and the kernel's Makefile knows an older one.
        .arg("CONFIG_CC_HAS_MIN_FUNCTION_ALIGNMENT=")
        .args(options)
        .capture()?;
    for module in files::list(build.path())? {
        if let Some(name) = module
            .file_name()
            .filter(|_| module.extension() == Some("ko".as_ref()))
        {
            let mut strip = tool("riscv64-linux-gnu-strip");
            strip
                .arg("--strip-debug")
                .arg(&module)
                .arg("-o")
                .arg(into.join(name))
                .capture()?;
        }
    }
    Ok(())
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

/// Has Debian 13's modpost run with its own C library, which is newer than Debian 12's.
fn lend_c_library(architecture: &str, kbuild: &Path) -> Result<()> {
    const WRAPPER: &str = r#"#!/bin/sh
here=$(dirname "$(realpath "$0")")
libc=$(echo "$here"/libc/usr/lib/*-linux-gnu)
exec "$libc"/ld-linux* --library-path "$libc" "$here/modpost.real-lsb-64" "$@"
"#;

    let (debian_13, folder) = (
        Archive {
            architecture,
            ..apt::RISCV
        },
        kbuild.join("scripts/mod"),
    );
    debian_13.open()?.unpack(&["libc6"], &folder.join("libc"))?;
    Ok(fs::write(folder.join("modpost"), WRAPPER)?)
}
