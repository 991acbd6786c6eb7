//! The emulated root's files: a large disk that rarely changes, and a small RAM disk that holds
//! everything built from the checkout.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::kernel::Kernel;
use crate::{apt, cache, files, image, workspace};

/// The root's programs. The sample guest takes some of them.
pub const PACKAGES: &[&str] = &[
    "busybox",
    "e2fsprogs",
    "fio",
    "iperf3",
    "iproute2",
    "rt-tests",
    "socat",
    "strace",
];

const MODULES: &[&str] = &[
    "act_mirred",
    "bridge",
    "cls_matchall",
    "dummy",
    "e1000e",
    "fuse",
    "igb",
    "kvm",
    "loop",
    "macvtap",
    "nvme",
    "sch_ingress",
    "sch_netem",
    "tun",
    "veth",
    "vhost_net",
    "vhost_vsock",
    "virtio_mmio",
    "virtio_net",
    "virtio_rng",
];

/// The root's disk, with `extra` Debian packages.
pub fn disk(kernel: &Kernel, extra: &[&str]) -> Result<PathBuf> {
    let packages = apt::RISCV.unpack_with_dependencies(&[PACKAGES, extra].concat())?;
    let recipe = [include_str!("root.rs"), include_str!("image.rs")];
    let entry = cache::entry("root-disk", (kernel, &packages, recipe), |dir| {
        let tree = dir.join("tree");
        image::link_packages(&packages, &tree)?;
        image::skeleton(&tree)?;
        for dir in ["opt/khv", "usr/share/khv", "work"] {
            files::make_dir(&tree.join(dir))?;
        }
        kernel.install_modules(MODULES, &tree)?;
        // What is written to it is thrown away, so a journal would only cost time.
        image::ext4(
            &tree,
            &dir.join("root.img"),
            8192,
            &["-O", "^has_journal", "-N", "131072"],
        )?;
        files::remove_dir(&tree)
    })?;
    Ok(entry.join("root.img"))
}

/// Debian's static busybox.
pub fn busybox() -> Result<PathBuf> {
    Ok(apt::RISCV
        .unpack(&["busybox-static"])?
        .join("usr/bin/busybox"))
}

/// The root's initial RAM disk. `payload` lists folders of `/opt/khv`, and the files for each.
pub fn initrd(
    kernel: &Kernel,
    modules: &[&str],
    payload: &[(&str, &[PathBuf])],
) -> Result<Vec<u8>> {
    let busybox = busybox()?;
    let recipe = [include_str!("root.rs"), include_str!("image.rs")];
    let base = cache::entry("root-initrd", (kernel, modules, &busybox, recipe), |tree| {
        image::skeleton(tree)?;
        files::copy(&busybox, &tree.join("usr/bin/busybox"))?;
        kernel.install_modules(modules, tree)
    })?;
    let tree = tempfile::tempdir()?;
    let tree = tree.path();
    files::overlay(&workspace::path("xtask/root"), tree)?;
    for (dir, paths) in payload {
        for path in *paths {
            let name = path
                .file_name()
                .context("a file of the payload has no name")?;
            files::copy(path, &tree.join(Path::new("opt/khv").join(dir).join(name)))?;
        }
    }
    // The kernel unpacks one archive after the other.
    Ok([image::cpio(&base)?, image::cpio(tree)?].concat())
}
