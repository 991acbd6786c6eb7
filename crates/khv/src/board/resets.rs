//! What can reset the machine, and so end a sealed guest and leave its secrets in memory.

use std::ops::Range;
use std::path::{Path, PathBuf};

use khv_client::{Error, ErrorKind, Result};

use super::tree::{cells, nodes, number, parent, path_in, registers, strings};

/// A way to reset or switch off the machine.
#[derive(Clone, Debug)]
pub struct Reset {
    /// The node that tells of it.
    pub node: String,
    /// The registers through which harts reach it. There are none if it cannot be guarded.
    pub registers: Vec<Range<u64>>,
}

/// Every way that a tree tells of. A disabled node counts, as its hardware is still there.
pub fn find(tree: &Path) -> Vec<Reset> {
    let all = nodes(tree);
    let linked = |node: &Path, property| {
        let phandle = *cells(node, property).first()?;
        all.iter()
            .find(|it| number(it, "phandle") == Some(phandle))
            .cloned()
    };
    let reset = |node: &PathBuf| {
        let name = node.file_name()?.to_string_lossy();
        let names = [vec![name.into_owned()], strings(node, "compatible")].concat();
        let is = |words: &[&str]| {
            names
                .iter()
                .any(|name| words.iter().any(|it| name.contains(it)))
        };
        let through = if is(&["gpio-restart", "gpio-poweroff", "wdt-gpio"]) {
            linked(node, "gpios")
        } else if is(&["syscon-reboot", "syscon-poweroff"]) && !is(&["reboot-mode"]) {
            linked(node, "regmap").or(Some(node.clone()))
        } else if node.join("cpu-supply").exists() {
            // A fixed regulator has no registers, and cannot be switched.
            Some(linked(node, "cpu-supply").filter(|it| !reach(it).is_empty())?)
        } else if node.join("system-power-controller").exists()
            || node.join("reg").exists() && is(&["watchdog", "wdt", "pmic@", "sifive,test0"])
        {
            Some(node.clone())
        } else {
            return None;
        };
        Some(Reset {
            node: path_in(tree, node),
            registers: through.as_deref().map(reach).unwrap_or_default(),
        })
    };
    // They share a page with its clock controller, which Linux cannot do without.
    let is_k1 = strings(tree, "compatible")
        .iter()
        .any(|it| it.starts_with("spacemit,k1"));
    let vectors = is_k1.then(|| Reset {
        node: "the K1's reset vectors".into(),
        registers: Vec::new(),
    });
    all.iter().filter_map(reset).chain(vectors).collect()
}

/// Controllers of clocks and power that can stop every hart, and that Linux cannot run without.
pub fn unguardable(tree: &Path) -> Vec<String> {
    const KNOWN: [&str; 5] = [
        "starfive,jh7110-syscrg",
        "starfive,jh7110-sys-syscon",
        "starfive,jh7110-pmu",
        "sifive,fu540-c000-prci",
        "sifive,fu740-c000-prci",
    ];

    let is_known = |node: &&PathBuf| {
        strings(node, "compatible")
            .iter()
            .any(|it| KNOWN.contains(&it.as_str()))
    };
    nodes(tree)
        .iter()
        .filter(is_known)
        .map(|it| path_in(tree, it))
        .collect()
}

/// The node's registers, or those of the controller of its bus.
fn reach(node: &Path) -> Vec<Range<u64>> {
    let mut outwards = std::iter::successors(Some(node), |it| parent(it)).map(registers);
    outwards.find(|it| !it.is_empty()).unwrap_or_default()
}

/// Refuses a seal while any way that the tree tells of lies outside the `guarded` ranges.
pub fn check(tree: &Path, guarded: &[Range<u64>]) -> Result<()> {
    let is_guarded = |own: &Range<u64>| {
        guarded
            .iter()
            .any(|it| it.start <= own.start && own.end <= it.end)
    };
    let mut open = find(tree);
    open.retain(|it| it.registers.is_empty() || !it.registers.iter().all(is_guarded));
    let words = Vec::from_iter(open.iter().map(|it| match it.registers.first() {
        Some(first) => format!("{} (at {:#x})", it.node, first.start),
        None => it.node.clone(),
    }));
    if words.is_empty() {
        return Ok(());
    }
    let problem = format!(
        "the root could reset a sealed guest through {}",
        words.join(", ")
    );
    Err(Error::new(ErrorKind::Unsupported, problem).remedy(match open.iter().any(|it| it.registers.is_empty()) {
 true => "run the guest without a seal",
 false => "apply the overlay from `khv board overlay` to the firmware's device tree (docs/boards.md)",
}))
}
