//! Where the firmware has what.

use std::ops::Range;
use std::path::Path;

use khv_abi::{FEATURE_LAYOUT, ioctl};
use khv_client::{BoardNode, Result};

use super::resets;
use super::tree::{ROOT_TREE, entries, nodes, strings};

/// Ranges of physical addresses.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The control region. It is empty if the firmware has none.
    pub control: Range<u64>,
    /// The pool.
    pub pool: Vec<Range<u64>>,
    /// What is closed to the root while a sealed guest runs.
    pub guarded: Vec<Range<u64>>,
    /// The second views of memory, which are always closed to it.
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
