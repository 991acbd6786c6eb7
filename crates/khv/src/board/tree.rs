//! Reading the root's device tree, in the folder form in which Linux shows it.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Where Linux shows it.
pub const ROOT_TREE: &str = "/sys/firmware/devicetree/base";

pub(crate) fn strings(node: &Path, property: &str) -> Vec<String> {
    let bytes = fs::read(node.join(property)).unwrap_or_default();
    String::from_utf8_lossy(&bytes)
        .split_terminator('\0')
        .map(String::from)
        .collect()
}

/// A property of one cell, or of two whose value fits in one.
pub(crate) fn number(node: &Path, property: &str) -> Option<u32> {
    match fs::read(node.join(property)).ok()?[..] {
        [a, b, c, d] | [0, 0, 0, 0, a, b, c, d] => Some(u32::from_be_bytes([a, b, c, d])),
        _ => None,
    }
}

/// A property's cells, or none if the node lacks it.
pub(crate) fn cells(node: &Path, property: &str) -> Vec<u32> {
    let bytes = fs::read(node.join(property)).unwrap_or_default();
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|it| u32::from_be_bytes(*it))
        .collect()
}

/// A property's entries, each of numbers that have these many cells. A longer one gives its last 64 bits.
pub(crate) fn entries<const N: usize>(
    node: &Path,
    property: &str,
    widths: [usize; N],
) -> Vec<[u64; N]> {
    let entry = |entry: &[u32]| {
        let mut cells = entry.iter();
        widths.map(|width| {
            (cells.by_ref().take(width)).fold(0, |sum: u64, &it| sum << 32 | u64::from(it))
        })
    };
    let length = widths.iter().sum::<usize>().max(1);
    cells(node, property)
        .chunks_exact(length)
        .map(entry)
        .collect()
}

/// The cells of an address and of a size among a node's children.
fn widths(node: &Path) -> [usize; 2] {
    [("#address-cells", 2), ("#size-cells", 1)]
        .map(|(name, usual)| number(node, name).unwrap_or(usual) as usize)
}

/// The node's parent, unless it is the root.
pub(crate) fn parent(node: &Path) -> Option<&Path> {
    // Only the root has the CPUs.
    node.parent().filter(|_| !node.join("cpus").is_dir())
}

/// A bus's `ranges` or `dma-ranges`: the address on the bus, that on its parent, and the size.
pub(crate) fn windows(bus: &Path, property: &str) -> Vec<[u64; 3]> {
    let ([own, size], [outer, _]) = (widths(bus), widths(parent(bus).unwrap_or(bus)));
    entries(bus, property, [own, outer, size])
}

/// Where harts find a node's registers. A device on a bus such as I2C has none.
pub fn registers(node: &Path) -> Vec<Range<u64>> {
    let Some(bus) = parent(node) else {
        return Vec::new();
    };
    let place = |[address, size]: [u64; 2]| {
        let base = translate(bus, address).filter(|_| size != 0)?;
        Some(base..base.saturating_add(size))
    };
    entries(node, "reg", widths(bus))
        .into_iter()
        .filter_map(place)
        .collect()
}

fn translate(bus: &Path, address: u64) -> Option<u64> {
    let Some(outer) = parent(bus) else {
        return Some(address);
    };
    let windows = windows(bus, "ranges");
    let through = |&[own, outer, size]: &[u64; 3]| {
        outer.checked_add(address.checked_sub(own).filter(|&it| it < size)?)
    };
    match windows.is_empty() {
        true => translate(outer, bus.join("ranges").exists().then_some(address)?),
        false => translate(outer, windows.iter().find_map(through)?),
    }
}

/// A node and all that are below it, in a fixed order.
pub(crate) fn nodes(node: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(node).into_iter().flatten().flatten();
    let mut children = Vec::from_iter(children.map(|it| it.path()).filter(|it| it.is_dir()));
    children.sort();
    std::iter::once(node.to_owned())
        .chain(children.iter().flat_map(|it| nodes(it)))
        .collect()
}

/// A node's path within `tree`, as device trees write it.
pub(crate) fn path_in(tree: &Path, node: &Path) -> String {
    format!("/{}", node.strip_prefix(tree).unwrap_or(node).display())
}
