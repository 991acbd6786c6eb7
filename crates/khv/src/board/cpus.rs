//! The CPUs that every guest sees: what the board's usable harts have in common, since a guest's
//! hart may be any of them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use khv_abi::MAX_GUEST_HARTS;
use khv_client::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use super::harts;
use super::tree::{number, strings};

const BLOCK_SIZES: [(&str, &str); 3] = [
    ("zicbom", "riscv,cbom-block-size"),
    ("zicbop", "riscv,cbop-block-size"),
    ("zicboz", "riscv,cboz-block-size"),
];

/// A guest's possible CPUs, all alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpus {
    /// How many the board could lend.
    pub count: u32,
    /// Ticks of `time` in a second.
    pub timebase: u32,
    /// Extensions, the single letters first.
    pub extensions: Vec<String>,
    /// Such as `riscv,sv39`.
    pub mmu: Option<String>,
    /// Cache-block sizes, by their properties' names.
    pub block_sizes: BTreeMap<String, u32>,
}

impl Cpus {
    /// Reads the harts in the mask `usable` from a device tree in its folder form.
    pub fn read(tree: &Path, usable: u64) -> Result<Self> {
        let cpus = tree.join("cpus");
        let mut common: Option<Self> = None;
        for entry in fs::read_dir(&cpus).context(|| format!("cannot read {}", cpus.display()))? {
            let node = entry?.path();
            let is_cpu = strings(&node, "device_type") == ["cpu"];
            if is_cpu && number(&node, "reg").is_some_and(|id| harts::ids(usable).any(|u| u == id))
            {
                let hart = Self::read_hart(&cpus, &node)?;
                common = Some(match common {
                    Some(common) => common.intersect(&hart),
                    None => hart,
                });
            }
        }
        let mut common = common.ok_or_else(|| {
            Error::invalid(format!(
                "{} describes none of the harts that can be lent",
                cpus.display()
            ))
        })?;
        // The root always keeps one.
        common.count = (usable.count_ones() - 1).clamp(1, MAX_GUEST_HARTS);
        for (extension, property) in BLOCK_SIZES {
            if !common.block_sizes.contains_key(property) {
                common.extensions.retain(|name| name != extension);
            }
        }
        Ok(common)
    }

    fn read_hart(cpus: &Path, node: &Path) -> Result<Self> {
        let missing = |what| Error::invalid(format!("{} has no {what}", node.display()));
        let mut extensions = strings(node, "riscv,isa-extensions");
        if extensions.is_empty() {
            extensions = split_isa(
                strings(node, "riscv,isa")
                    .first()
                    .ok_or(missing("riscv,isa"))?,
            );
        }
        extensions.retain(|name| open_to_guests(name));
        extensions.sort_by_key(|name| name.len() > 1);
        Ok(Self {
            count: 1,
            timebase: number(cpus, "timebase-frequency")
                .or_else(|| number(node, "timebase-frequency"))
                .ok_or(missing("timebase-frequency"))?,
            extensions,
            mmu: strings(node, "mmu-type").pop(),
            block_sizes: BLOCK_SIZES
                .iter()
                .filter_map(|(_, name)| Some((name.to_string(), number(node, name)?)))
                .collect(),
        })
    }

    fn intersect(mut self, other: &Self) -> Self {
        self.extensions
            .retain(|name| other.extensions.contains(name));
        self.block_sizes
            .retain(|name, size| other.block_sizes.get(name) == Some(size));
        // "riscv,none" < "riscv,sv39" < "riscv,sv48" < "riscv,sv57", and each implies those before.
        self.mmu = self.mmu.min(other.mmu.clone());
        self
    }

    /// Whether they have this extension.
    pub fn has(&self, extension: &str) -> bool {
        self.extensions.iter().any(|it| it == extension)
    }

    /// What is left for a VM guest. Most supervisor extensions and some others need the hypervisor's
    /// help, so one that is not known to work is left out.
    pub(crate) fn in_vm(mut self) -> Self {
        const SUPERVISOR: [&str; 14] = [
            "ssccptr",
            "sscounterenw",
            "ssnpm",
            "sstc",
            "sstvala",
            "sstvecd",
            "ssu64xl",
            "svade",
            "svadu",
            "svbare",
            "svinval",
            "svnapot",
            "svpbmt",
            "svvptc",
        ];
        // The entropy source, which `zk` includes, landing pads, shadow stacks and the jump table.
        const TRAPPING: [&str; 5] = ["zk", "zkr", "zicfilp", "zicfiss", "zcmt"];

        self.extensions.retain(|name| match name.as_bytes() {
            [b's', ..] => SUPERVISOR.contains(&name.as_str()),
            [b'h'] | [b'x', ..] => false,
            _ => !TRAPPING.contains(&name.as_str()),
        });
        self
    }

    /// The extensions in the older form, such as `rv64imac_zicsr`.
    pub fn isa(&self) -> String {
        self.extensions
            .iter()
            .fold("rv64".into(), |isa: String, name| match name.len() {
                1 => isa + name,
                _ => isa + "_" + name,
            })
    }
}

/// A guest has no M-mode, no debug triggers, and a PLIC where the board may have the AIA.
fn open_to_guests(extension: &str) -> bool {
    let closed = ["s", "u", "ssaia", "ssccfg", "sscsrind", "ssdbltrp"];
    !(extension.starts_with("sm") || extension.starts_with("sd") || closed.contains(&extension))
}

/// Splits a `riscv,isa` string. By its binding, `i` there implies four later extensions.
fn split_isa(isa: &str) -> Vec<String> {
    let isa = isa.to_ascii_lowercase();
    let isa = isa.strip_prefix("rv64").unwrap_or(&isa);
    let (letters, named) = isa.split_at(isa.find(['_', 'z', 's', 'x']).unwrap_or(isa.len()));
    let letters = letters.replace('g', "imafd");
    let letters = letters
        .chars()
        .filter(|&c| c.is_ascii_lowercase() && c != 'p');
    let mut extensions: Vec<_> = letters.map(String::from).collect();
    for name in ["zicntr", "zicsr", "zifencei", "zihpm"]
        .into_iter()
        .chain(named.split('_'))
    {
        // Old trees end in "su", which are privilege modes.
        if !name.is_empty() && name != "su" && !extensions.iter().any(|known| known == name) {
            extensions.push(name.into());
        }
    }
    extensions
}
