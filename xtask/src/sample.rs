//! The sample guest: Debian's kernel, an initial RAM disk, and a root file system.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cache::{self, fingerprint};
use crate::command::{Run, tool};
use crate::kernel::{GUEST_MODULE, Kernel};
use crate::workspace::Workspace;
use crate::{apt, files, image, root, workspace};

const MODULES: &[&str] = &[
    "crc32c_generic",
    "ext4",
    "fixed",
    "nvme",
    "sunxi_wdt",
    "virtio_balloon",
    "virtio_blk",
    "virtio_console",
    "virtio_mmio",
    "virtio_net",
    "virtio_rng",
    "virtiofs",
    "vmw_vsock_virtio_transport",
];

/// Drivers that only `rootfs.img` has. With them the RAM disk would not unpack in 128 MiB.
const LARGE_MODULES: &[&str] = &["e1000e", "igb"];

/// What `rootfs.img` has beyond the RAM disk, as names in the root's `/usr/bin`.
const PROGRAMS: &[&str] = &[
    "cyclictest",
    "fio",
    "hackbench",
    "iperf3",
    "oslat",
    "pi_stress",
    "signaltest",
    "socat",
];

const ROOTFS_MEBIBYTES: u64 = 256;

/// Those of the board's `programs` that are for guests.
pub fn own_programs(programs: &[PathBuf]) -> Vec<&PathBuf> {
    let is_own = |path: &&PathBuf| path.ends_with("khv-agent") || path.ends_with("khv-hartd");
    programs.iter().filter(is_own).collect()
}

/// The disk that the root mounts on `/usr/share/khv`. `programs` go into the guest's `/usr/bin`.
pub fn disk(workspace: &Workspace, kernel: &Kernel, programs: &[&PathBuf]) -> Result<PathBuf> {
    let channels = kernel.khv_module(workspace)?.with_file_name(GUEST_MODULE);
    let scripts = workspace::path("xtask/guest");
    let rescan = workspace::path("packaging/guest/usr/bin/khv-rescan");
    let programs = [programs, &[&rescan]].concat();
    let packages = apt::RISCV.unpack_with_dependencies(root::PACKAGES)?;
    let busybox = root::busybox()?;
    let built = programs
        .iter()
        .map(|path| fingerprint(path))
        .collect::<Result<Vec<_>>>()?;
    let recipe = [include_str!("sample.rs"), include_str!("image.rs")];
    let inputs = (
        kernel,
        &packages,
        &busybox,
        fingerprint(&scripts)?,
        built,
        fingerprint(&channels)?,
        recipe,
    );
    let entry = cache::entry("sample-guest", inputs, |dir| {
        let (tree, share) = (dir.join("tree"), dir.join("share"));
        image::skeleton(&tree)?;
        for program in programs.iter().chain([&&busybox]) {
            let name = program.file_name().context("a program has no name")?;
            files::copy(program, &tree.join("usr/bin").join(name))?;
        }
        kernel.add_module(&channels, &tree)?;
        kernel.install_modules(MODULES, &tree)?;
        files::overlay(&scripts, &tree)?;
        files::symlink("../../init", &tree.join("usr/sbin/init"))?;
        files::symlink("../bin/busybox", &tree.join("usr/sbin/poweroff"))?;
        files::write(&share.join("initrd.img"), image::cpio(&tree)?)?;

        kernel.install_modules(LARGE_MODULES, &tree)?;
        install_programs(&packages, &tree)?;
        image::ext4(
            &tree,
            &share.join("rootfs.img"),
            ROOTFS_MEBIBYTES,
            &["-J", "size=4", "-N", "8192", "-L", "khv-guest"],
        )?;
        files::copy(&kernel.image(), &share.join("Image"))?;
        files::symlink("/opt/khv/tests", &share.join("tests"))?;
        image::ext4(
            &share,
            &dir.join("share.img"),
            1024,
            &["-O", "^has_journal", "-N", "1024"],
        )?;
        files::copy(&share.join("initrd.img"), &dir.join("initrd.img"))?;
        files::remove_dir(&tree)?;
        files::remove_dir(&share)
    })?;
    Ok(entry.join("share.img"))
}

/// Copies [`PROGRAMS`] and only the libraries that they load: their packages bring far more.
fn install_programs(packages: &Path, tree: &Path) -> Result<()> {
    const LIBRARIES: &str = "usr/lib/riscv64-linux-gnu";
    const LOADER: &str = "ld-linux-riscv64-lp64d.so.1";

    let libraries = files::walk(&packages.join(LIBRARIES))?;
    let mut wanted = Vec::from_iter(PROGRAMS.iter().map(|name| Path::new("usr/bin").join(name)));
    // The C library loads this one by itself, to cancel a thread.
    wanted.push(Path::new(LIBRARIES).join("libgcc_s.so.1"));
    let mut copied = BTreeSet::new();
    while let Some(file) = wanted.pop() {
        if !copied.insert(file.clone()) {
            continue;
        }
        files::copy(&packages.join(&file), &tree.join(&file))?;
        let dynamic = tool("riscv64-linux-gnu-readelf")
            .arg("--dynamic")
            .arg(tree.join(&file))
            .capture()?;
        for name in dynamic
            .lines()
            .filter_map(|line| line.split_once("Shared library: [")?.1.strip_suffix(']'))
        {
            let library = libraries.iter().find(|path| path.ends_with(name));
            let library = library.with_context(|| {
                format!("{} needs {name}, which no package has", file.display())
            })?;
            wanted.push(Path::new(LIBRARIES).join(library));
        }
    }
    files::symlink(
        Path::new("/").join(LIBRARIES).join(LOADER),
        &tree.join("usr/lib").join(LOADER),
    )
}
