//! A device-tree overlay for this board, which serves both the firmware's tree and Linux's.

use std::ops::Range;
use std::path::Path;

use khv_client::Result;

use crate::board::layout::Layout;
use crate::board::resets;
use crate::boot::node::Cell::{Link, Number};
use crate::boot::node::Node;
use crate::boot::tree::bus;

const PAGE: u64 = 4096;

/// Its source. It reserves the regions of `layout`, and guards what that does and every reset in `tree`.
pub fn source(tree: &Path, layout: &Layout) -> String {
    overlay(tree, layout, "__").to_string()
}

/// The same, as a .dtbo file.
pub fn blob(tree: &Path, layout: &Layout) -> Result<Vec<u8>> {
    // vm-fdt lets no name begin with an underscore, so those are put in afterwards.
    let mut blob = overlay(tree, layout, "Z+").flatten()?;
    for word in blob.as_chunks_mut::<4>().0 {
        if [b"Z+ov", b"Z+lo"].contains(&&*word) {
            word[..2].fill(b'_');
        }
    }
    Ok(blob)
}

fn overlay(tree: &Path, layout: &Layout, underscores: &str) -> Node {
    let special = |name| Node::new(format!("{underscores}{name}__"));
    let pool = layout.pool.iter().map(|it| ("khv-pool", it));
    let regions = (1..).zip([("khv-control", &layout.control)].into_iter().chain(pool));
    let regions = Vec::from_iter(regions.map(|(phandle, (name, range))| {
        Node::at(name, range.start, range.end - range.start)
            .labelled(format!("khv{phandle}"), phandle)
    }));
    let count = regions.len() as u32;
    let resets = resets::find(tree).into_iter().flat_map(|it| it.registers);
    let numbers = |ranges: &[Range<u64>]| {
        Vec::from_iter(ranges.iter().flat_map(|it| [it.start, it.end - it.start]))
    };
    let khv = Node::new("khv")
        .text("compatible", "khv,root")
        .cells("memory-region", (1..=count).map(Link))
        .addresses(
            "khv,guarded",
            numbers(&whole_pages(resets.chain(layout.guarded.clone()))),
        )
        .addresses("khv,aliases", numbers(&layout.aliases));
    // Tells whoever applies it which cells hold its own phandles.
    let fixups = Node::new("khv").cells("memory-region", (0..count).map(|it| Number(4 * it)));

    let added = [bus("reserved-memory").flag("ranges").with(regions), khv];
    let fragment = || Node::new("fragment@0");
    Node::new("").with([
        fragment()
            .text("target-path", "/")
            .with([special("overlay").with(added)]),
        special("local_fixups").with([fragment().with([special("overlay").with([fixups])])]),
    ])
}

/// The pages that the ranges lie in, as few ranges as can be.
fn whole_pages(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut pages = Vec::from_iter(
        ranges.map(|it| it.start / PAGE * PAGE..it.end.div_ceil(PAGE).saturating_mul(PAGE)),
    );
    pages.sort_by_key(|it| it.start);
    pages.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    pages
}
