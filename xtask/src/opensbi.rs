//! OpenSBI trees other than Debian 13's, and the patches that fit each version.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cache::{self, fingerprint};
use crate::{files, workspace};

/// Major and minor.
pub type Version = (u32, u32);

/// Those that KHV has patches for.
pub(crate) const RELEASES: [Version; 3] = [(1, 6), (1, 8), (1, 9)];

/// The version of the OpenSBI in `tree`.
pub fn version(tree: &Path) -> Result<Version> {
    let wrong = || format!("{} is not OpenSBI's source", tree.display());
    let header = files::read(&tree.join("include/sbi/sbi_version.h")).with_context(wrong)?;
    let header = String::from_utf8_lossy(&header);
    let number = |part: &str| {
        let (_, rest) = header.split_once(&format!("#define OPENSBI_VERSION_{part}"))?;
        rest.split_whitespace().next()?.parse().ok()
    };
    let (major, minor) = number("MAJOR").zip(number("MINOR")).with_context(wrong)?;
    ensure!(
        RELEASES.contains(&(major, minor)),
        "{} is OpenSBI {major}.{minor}\n  KHV has patches for {}",
        tree.display(),
        RELEASES
            .map(|(major, minor)| format!("{major}.{minor}"))
            .join(", ")
    );
    Ok((major, minor))
}

/// A cached copy of a user's tree, without its history and its build.
pub(crate) fn snapshot(tree: &Path) -> Result<PathBuf> {
    version(tree)?;
    let mut parts = files::list(tree)?;
    parts.retain(|part| !part.ends_with(".git") && !part.ends_with("build"));
    let inputs = parts
        .iter()
        .map(|it| Ok((it.file_name(), fingerprint(it)?)));
    cache::entry(
        "opensbi-source",
        inputs.collect::<Result<Vec<_>>>()?,
        |dir| {
            parts.iter().try_for_each(|part| {
                let copy = dir.join(part.strip_prefix(tree)?);
                match part.is_dir() {
                    true => files::overlay(part, &copy),
                    false => files::copy(part, &copy),
                }
            })
        },
    )
}

/// The patches for a version, in order. One in a folder such as `firmware/patches/1.8` replaces
/// the patch of the same name from that version on.
pub(crate) fn patches(version: Version) -> Result<Vec<PathBuf>> {
    let top = workspace::path("firmware/patches");
    let since = |folder: &Path| {
        let (major, minor) = folder.file_name()?.to_str()?.split_once('.')?;
        major.parse().ok().zip(minor.parse().ok())
    };
    let mut folders = BTreeMap::from([((0, 0), top.clone())]);
    folders.extend((files::list(&top)?.into_iter()).filter_map(|it| Some((since(&it)?, it))));

    let mut patches = BTreeMap::new();
    for (_, folder) in folders.range(..=version) {
        for patch in files::list(folder)? {
            if patch.extension().is_some_and(|end| end == "patch") {
                patches.insert(patch.strip_prefix(folder)?.to_owned(), patch);
            }
        }
    }
    Ok(patches.into_values().collect())
}
