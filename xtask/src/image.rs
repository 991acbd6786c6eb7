//! Turns folders into initial RAM disks and file systems. None of it needs root.

use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;

use crate::command::{Run, tool};
use crate::files;

/// The contents of `tree` as an uncompressed initial RAM disk ("newc" cpio), all owned by root.
pub fn cpio(tree: &Path) -> Result<Vec<u8>> {
    let mut archive = Vec::new();
    let mut add = |name: &[u8], mode: u32, data: &[u8]| {
        let (mode, links, name_size) = (mode as usize, 1, name.len() + 1);
        archive.extend(b"070701");
        for field in [
            0,
            mode,
            0,
            0,
            links,
            0,
            data.len(),
            0,
            0,
            0,
            0,
            name_size,
            0,
        ] {
            archive.extend(format!("{field:08x}").as_bytes());
        }
        for part in [&[name, b"\0"].concat(), data] {
            archive.extend_from_slice(part);
            archive.resize(archive.len().next_multiple_of(4), 0);
        }
    };
    for name in files::walk(tree)? {
        let path = tree.join(&name);
        let metadata = fs::symlink_metadata(&path)?;
        let data = match metadata.file_type() {
            kind if kind.is_symlink() => fs::read_link(&path)?.into_os_string().into_vec(),
            kind if kind.is_file() => files::read(&path)?,
            _ => Vec::new(),
        };
        add(name.as_os_str().as_bytes(), metadata.mode(), &data);
    }
    add(b"TRAILER!!!", 0, &[]);
    Ok(archive)
}

/// Makes `image` a sparse ext4 file system of `mebibytes` that holds the contents of `tree`.
pub fn ext4(tree: &Path, image: &Path, mebibytes: u64, options: &[&str]) -> Result<()> {
    tool("mke2fs")
        .args([
            "-q",
            "-t",
            "ext4",
            "-b",
            "4096",
            "-m",
            "0",
            "-E",
            "root_owner=0:0,lazy_itable_init=0",
        ])
        .args(options)
        .arg("-d")
        .args([tree, image])
        .arg(format!("{mebibytes}M"))
        .capture()
        .map(drop)
}

/// Makes `tree` of hard links to unpacked `packages`, without their manuals and translations.
pub(crate) fn link_packages(packages: &Path, tree: &Path) -> Result<()> {
    tool("cp")
        .args(["--archive", "--link"])
        .args([packages, tree])
        .capture()?;
    for unread in ["doc", "locale", "man"] {
        files::remove_dir(&tree.join("usr/share").join(unread))?;
    }
    Ok(())
}

/// Gives `tree` the folders and links that Debian's packages take for granted, and a shell.
pub(crate) fn skeleton(tree: &Path) -> Result<()> {
    for dir in [
        "dev", "etc", "mnt", "proc", "root", "run", "sys", "tmp", "var/tmp",
    ] {
        files::make_dir(&tree.join(dir))?;
    }
    for dir in ["bin", "lib", "sbin"] {
        files::make_dir(&tree.join("usr").join(dir))?;
        files::symlink(Path::new("usr").join(dir), &tree.join(dir))?;
    }
    for applet in ["bin/sh", "bin/env", "sbin/modprobe"] {
        files::symlink("../bin/busybox", &tree.join("usr").join(applet))?;
    }
    files::symlink("../run", &tree.join("var/run"))?;
    files::symlink("../proc/mounts", &tree.join("etc/mtab"))?;
    files::write(
        &tree.join("etc/passwd"),
        "root::0:0::/root:/bin/sh\nnobody:*:65534:65534::/:/bin/sh\n",
    )?;
    files::write(&tree.join("etc/group"), "root:*:0:\nnogroup:*:65534:\n")?;
    files::write(&tree.join("etc/hosts"), "127.0.0.1 localhost\n")
}
