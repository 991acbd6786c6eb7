//! A root that is Debian with systemd and dpkg, and has nothing of KHV until a test installs it.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Parts;
use crate::cache::{self, fingerprint};
use crate::command::{Run, tool};
use crate::kernel::Kernel;
use crate::workspace::{self, Workspace};
use crate::{apt, cross, files, image, root};

/// `?essential` is apt's pattern for what every Debian has.
const PACKAGES: &[&str] = &[
    "?essential",
    "acl",
    "e2fsprogs",
    "iproute2",
    "kmod",
    "mawk",
    "socat",
    "systemd",
    "systemd-sysv",
    "udev",
];
const BOOT_MODULES: &[&str] = &["virtio_blk", "ext4", "crc32c_generic"];
const MODULES: &[&str] = &["autofs4", "bridge", "loop", "tun"];
/// These would only make each boot slower.
const MASKED: &[&str] = &[
    "getty.target",
    "ldconfig.service",
    "systemd-hwdb-update.service",
    "systemd-journal-catalog-update.service",
];

/// What such a board boots from. Its `/work` holds the files of `work`, among which is the package
/// that the firmware is taken from.
pub(super) fn parts(workspace: &Workspace, work: &Path, extra: &[&str]) -> Result<Parts> {
    let kernel = Kernel::riscv()?;
    let mut agent = cross::programs(workspace)?;
    agent.retain(|program| program.ends_with("khv-board-agent"));
    let first_stage = image::cpio(&workspace::path("xtask/debian/initrd"))?;

    let folder = tempfile::tempdir()?;
    let scratch = folder.path();
    image::ext4(work, &scratch.join("work.img"), 512, &[])?;
    tool("sh")
        .args(["-c", r#"dpkg-deb --extract khv-firmware_*.deb "$0""#])
        .arg(scratch)
        .current_dir(work)
        .capture()?;
    Ok(Parts {
        firmware: scratch.join("usr/lib/khv/fw_dynamic.bin"),
        kernel: kernel.image(),
        // The later archive's /init replaces the usual one.
        initrd: [
            root::initrd(&kernel, BOOT_MODULES, &[("bin", &agent)])?,
            first_stage,
        ]
        .concat(),
        disks: [disk(&kernel, extra)?, scratch.join("work.img")],
        _scratch: Some(folder),
    })
}

/// Running the base system's install scripts would take minutes under emulation, so its packages
/// are unpacked and entered in dpkg's database, and `xtask/debian/root` stands in for the scripts.
fn disk(kernel: &Kernel, extra: &[&str]) -> Result<PathBuf> {
    let packages = apt::RISCV.unpack_as_installed(&[PACKAGES, extra].concat())?;
    let ours = workspace::path("xtask/debian/root");
    let recipe = [include_str!("debian.rs"), include_str!("../image.rs")];
    let inputs = (kernel, &packages, fingerprint(&ours)?, recipe);
    let entry = cache::entry("debian-disk", inputs, |dir| {
        let tree = dir.join("tree");
        image::link_packages(&packages, &tree)?;
        files::overlay(&ours, &tree)?;
        for name in ["passwd", "group"] {
            let master = tree.join(format!("usr/share/base-passwd/{name}.master"));
            files::copy(&master, &tree.join("etc").join(name))?;
        }
        files::symlink("mawk", &tree.join("usr/bin/awk"))?;
        files::symlink(
            "../agent.service",
            &tree.join("etc/systemd/system/multi-user.target.wants/agent.service"),
        )?;
        for unit in MASKED {
            files::symlink("/dev/null", &tree.join("etc/systemd/system").join(unit))?;
        }
        for dir in ["opt/khv", "var/log/journal", "work"] {
            files::make_dir(&tree.join(dir))?;
        }
        kernel.install_modules(MODULES, &tree)?;
        image::ext4(&tree, &dir.join("root.img"), 4096, &["-J", "size=16"])?;
        files::remove_dir(&tree)
    })?;
    Ok(entry.join("root.img"))
}
