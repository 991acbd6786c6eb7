//! What the guest's kernel tells of its machine.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use khv_client::{Context, Result};

const TREE: &str = "/sys/firmware/devicetree/base";

fn is_compatible(node: &Path, name: &[u8]) -> bool {
    let names = fs::read(node.join("compatible")).unwrap_or_default();
    names.split(|&byte| byte == 0).any(|it| it == name)
}

pub fn entries(folder: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

pub fn is_guest() -> bool {
    is_compatible(Path::new(TREE), b"khv,guest")
}

/// The address of the registers of the node under `/soc` that is compatible with `name`.
pub fn address_of(name: &[u8]) -> Option<u64> {
    let node = entries(&format!("{TREE}/soc")).find(|node| is_compatible(node, name))?;
    Some(u64::from_be_bytes(
        *fs::read(node.join("reg")).ok()?.first_chunk()?,
    ))
}

/// A sealed guest has devices only through its shared memory. The tree that lists that is part of
/// the guest's digest, so the root cannot hide it unnoticed.
pub fn is_sealed() -> Result<bool> {
    let nodes = match fs::read_dir(format!("{TREE}/reserved-memory")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        nodes => nodes.and_then(Iterator::collect::<Result<Vec<_>, _>>),
    };
    let nodes = nodes.doing("tell whether this guest is sealed")?;
    Ok((nodes.iter()).any(|node| is_compatible(&node.path(), b"khv,shared-memory")))
}
