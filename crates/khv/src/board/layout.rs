//! Where the firmware has what.

use std::fs;
use std::ops::Range;
use std::path::Path;

use khv_abi::{FEATURE_LAYOUT, ioctl};
use khv_client::{BoardNode, Error, ErrorKind, Result};

use super::resets;
use super::tree::{ROOT_TREE, entries, nodes, strings};

/// Ranges of physical addresses.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The control region. It is empty if the firmware has none.
    pub control: Range<u64>,
    /// The pool.
    pub pool: Vec<Range<u64>>,
    /// What the root cannot write while a sealed guest runs.
    pub guarded: Vec<Range<u64>>,
    /// The second views of memory, which are always closed to the root.
    pub aliases: Vec<Range<u64>>,
}

fn used(list: &[ioctl::Range]) -> Vec<Range<u64>> {
    let used = list.iter().take_while(|it| it.size != 0);
    used.map(|it| it.base..it.base + it.size).collect()
}

impl Layout {
    /// Asks the module, which answers even where no guest can run.
    pub fn read(board: &BoardNode) -> Result<Self> {
        let layout: ioctl::Layout = board.query()?;
        Ok(Self {
            control: used(&[layout.control]).pop().unwrap_or_default(),
            pool: used(&layout.pool),
            guarded: used(&layout.guarded),
            aliases: used(&layout.aliases),
        })
    }
}

/// A governor that changes the CPUs' voltage would write to a guarded register, and fault.
pub(crate) fn check_governors() -> Result<()> {
    let cpus = nodes(&Path::new(ROOT_TREE).join("cpus"));
    let policies = fs::read_dir("/sys/devices/system/cpu/cpufreq")
        .into_iter()
        .flatten()
        .flatten();
    let mut governors =
        policies.filter_map(|it| fs::read_to_string(it.path().join("scaling_governor")).ok());
    match governors.find(|it| !["performance", "powersave", "userspace"].contains(&it.trim())) {
        Some(name) if cpus.iter().any(|it| it.join("cpu-supply").exists()) => {
            let problem = format!(
                "the governor {} changes the CPUs' voltage, which a seal forbids",
                name.trim()
            );
            Err(Error::new(ErrorKind::Busy, problem).remedy(
                "echo performance | tee /sys/devices/system/cpu/cpufreq/*/scaling_governor",
            ))
        }
        _ => Ok(()),
    }
}

/// Refuses a board on which the root could reset a sealed guest.
pub(crate) fn check_resets(board: &BoardNode) -> Result<()> {
    let tree = Path::new(ROOT_TREE);
    if board.has(FEATURE_LAYOUT) {
        return resets::check(tree, &Layout::read(board)?.guarded);
    }
    // Firmware that cannot tell is taken to have the same node as Linux.
    let ours = nodes(tree)
        .into_iter()
        .filter(|it| strings(it, "compatible") == ["khv,root"]);
    let guarded = ours.flat_map(|node| entries(&node, "khv,guarded", [2, 2]));
    resets::check(
        tree,
        &Vec::from_iter(guarded.map(|[base, size]| base..base.saturating_add(size))),
    )
}
