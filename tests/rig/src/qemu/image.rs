//! The guest's kernel and initial RAM disk, made once from Debian's packages and then cached.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xtask::apt::{Archive, BOARD_SUITE};
use xtask::command::{Run, quote, tool};
use xtask::{cache, files, image};

/// The last four only shorten an emulated boot.
pub(super) const COMMAND_LINE: &str =
    "console=ttyS0 quiet panic=0 no_timer_check mitigations=off cryptomgr.notests init_on_alloc=0";

const ARCHIVE: Archive = Archive {
    suite: BOARD_SUITE,
    architecture: "amd64",
};
const INIT: &str = include_str!("init.sh");
const MODULES: [&str; 8] = [
    "virtio_pci",
    "virtio_blk",
    "virtio_net",
    "virtio_console",
    "virtio_balloon",
    "virtio-rng",
    "vmw_vsock_virtio_transport",
    "ext4",
];

/// The cached folder that holds the kernel and the plain initial RAM disk.
pub(super) fn fetch() -> Result<PathBuf> {
    cache::entry("x86-guest", (ARCHIVE, INIT, MODULES), build)
}

/// The kernel, and an initial RAM disk in `folder` that also has the host's `programs`.
pub(super) fn prepare(folder: &Path, programs: &[PathBuf]) -> Result<(PathBuf, PathBuf)> {
    let base = fetch()?;
    let (tree, initrd) = (folder.join("programs"), folder.join("initrd"));
    files::make_dir(&tree)?;
    for program in programs {
        add_program(program, &tree)?;
    }
    // Linux unpacks one archive after another.
    files::write(&initrd, image::cpio(&tree)?)?;
    files::remove_dir(&tree)?;
    let mut end = File::options().append(true).open(&initrd)?;
    io::copy(&mut File::open(base.join("initrd"))?, &mut end)?;
    Ok((base.join("vmlinuz"), initrd))
}

fn build(entry: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(entry)?;
    let (debian, tree) = (scratch.path().join("debian"), scratch.path().join("tree"));
    let apt = ARCHIVE.open()?;
    let package = apt.dependency("linux-image-cloud-amd64", "linux-image-")?;
    apt.unpack(&[&package, "busybox-static"], &debian)?;
    let version = package.trim_start_matches("linux-image-");
    files::copy(
        &debian.join(format!("boot/vmlinuz-{version}")),
        &entry.join("vmlinuz"),
    )?;

    let usr = debian.join("usr");
    tool("depmod").arg("-b").arg(&usr).arg(version).capture()?;
    let plan = tool("modprobe")
        .args([
            "--show-depends",
            "--all",
            "--config",
            "/dev/null",
            "-S",
            version,
            "-d",
        ])
        .arg(&usr)
        .args(MODULES)
        .capture()?;
    let mut seen = HashSet::new();
    let modules = plan
        .lines()
        .filter_map(|line| Some(line.strip_prefix("insmod ")?.trim()));
    // Numbered in the order of loading, and decompressed here, where that is quick.
    for (number, module) in modules.filter(|module| seen.insert(*module)).enumerate() {
        let copy = tree.join(format!("modules/{number:02}.ko.xz"));
        files::copy(module.as_ref(), &copy)?;
        tool("xz").arg("-d").arg(copy).capture()?;
    }
    files::copy(&usr.join("bin/busybox"), &tree.join("bin/busybox"))?;
    files::write(&tree.join("init"), INIT)?;
    fs::set_permissions(
        tree.join("init"),
        tree.join("bin/busybox").metadata()?.permissions(),
    )?;
    files::write(&entry.join("initrd"), image::cpio(&tree)?)
}

fn add_program(program: &Path, tree: &Path) -> Result<()> {
    let find = format!("command -v {}", quote(&program.to_string_lossy()));
    let path = tool("sh").args(["-c", &find]).capture();
    let path = path.with_context(|| format!("{} is not installed", program.display()))?;
    let (path, name) = (
        Path::new(path.trim()),
        program.file_name().context("a program's name")?,
    );
    files::copy(path, &tree.join("usr/local/bin").join(name))?;
    // ldd fails for a static program, which needs nothing more.
    let libraries = tool("ldd").arg(path).capture().unwrap_or_default();
    for library in libraries
        .split_whitespace()
        .filter_map(|word| word.strip_prefix('/'))
    {
        files::copy(&Path::new("/").join(library), &tree.join(library))?;
    }
    Ok(())
}
