//! A guest on each hart loads from all that is not its own.

use std::fs;
use std::ops::Range;
use std::path::Path;

use khv_abi::window::WINDOW_SIZE;
use khv_client::{Error, Result};

use super::probe::Probe;
use crate::board::layout::Layout;
use crate::board::tree::{ROOT_TREE, nodes, path_in, registers, strings};

/// Each fence's name in the report, and what it keeps a guest from.
const FENCES: [(&str, &str); 6] = [
    ("firmware", "the firmware's memory and the control region"),
    ("root", "the root's memory"),
    ("guests", "the rest of the pool"),
    ("aliases", "the second views of memory"),
    ("devices", "devices' registers"),
    ("elsewhere", "what the device tree does not list"),
];

/// The first and the last word of a range, and some between.
pub fn samples(range: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
    let step = ((range.end - range.start) / 64)
        .next_multiple_of(4096)
        .max(4096);
    (range.clone().step_by(step as usize).chain([range.end - 4])).map(|it| it & !3)
}

/// The firmware's own memory, as it has told Linux.
pub fn firmware() -> Vec<Range<u64>> {
    let reserved = nodes(&Path::new(ROOT_TREE).join("reserved-memory"));
    let own = reserved
        .iter()
        .filter(|it| it.to_string_lossy().contains("mmode_resv"));
    own.flat_map(|it| registers(it)).collect()
}

/// The addresses to try, for each of [`FENCES`]. The guest passes over those that are its own.
fn targets(layout: &Layout) -> [Vec<u64>; FENCES.len()] {
    let tree = Path::new(ROOT_TREE);
    let (mut memory, mut devices) = (Vec::new(), Vec::new());
    for node in nodes(tree) {
        if strings(&node, "device_type") == ["memory"] {
            memory.extend(registers(&node));
        } else if !path_in(tree, &node).starts_with("/reserved-memory") {
            devices.extend(registers(&node).iter().map(|it| it.start & !3));
        }
    }
    let all = |ranges: &[Range<u64>]| Vec::from_iter(ranges.iter().flat_map(samples));
    // A guest finds its emulated devices at the start of the control region.
    let mut private = firmware();
    private.push(
        layout.control.start + u64::from(WINDOW_SIZE)
            ..layout.control.start + khv_abi::pages::MIRRORS,
    );
    let outside = |mut addresses: Vec<u64>, ranges: &[&[Range<u64>]]| {
        addresses.retain(|at| {
            !layout.control.contains(at) && !ranges.concat().iter().any(|it| it.contains(at))
        });
        addresses
    };
    let sweep = (0..1 << 38).step_by(64 << 20).collect();
    [
        all(&private),
        outside(all(&memory), &[&private, &layout.pool]),
        all(&layout.pool),
        all(&layout.aliases),
        devices,
        outside(sweep, &[&memory, &layout.aliases]),
    ]
}

/// A finding for each fence.
pub fn try_each(
    probe: &Probe,
    layout: &Layout,
    harts: &[u32],
) -> Vec<(&'static str, Result<String>)> {
    let targets = targets(layout);
    let logs = match logs(probe, &targets, harts) {
        Ok(logs) => logs,
        Err(error) => return vec![("fence", Err(error))],
    };
    let finding = |(index, (name, what)): (usize, (&str, &str))| {
        let open = harts.iter().zip(&logs).find_map(|(hart, log)| {
            Some((
                hart,
                log.lines()
                    .find_map(|line| line.strip_prefix(&format!("open {index} ")))?,
            ))
        });
        let result = match (open, targets[index].len()) {
            (Some((hart, address)), _) => Err(Error::invalid(format!(
                "{name}: a guest on hart {hart} can read {what}, at {address}"
            ))
            .remedy("run no guest that you do not trust, and report this")),
            (None, 0) => Ok(format!("{name}: none is known on this board")),
            (None, count) => Ok(format!(
                "{name}: no hart reaches {what}, at {count} addresses"
            )),
        };
        ("fence", result)
    };
    FENCES.into_iter().enumerate().map(finding).collect()
}

fn logs(probe: &Probe, targets: &[Vec<u64>], harts: &[u32]) -> Result<Vec<String>> {
    let pairs = (0..)
        .zip(targets)
        .flat_map(|(fence, all)| all.iter().flat_map(move |&at| [fence, at]));
    let list = probe.folder.join("addresses");
    fs::write(&list, Vec::from_iter(pairs.flat_map(u64::to_le_bytes)))?;
    let run = |hart: &u32| {
        probe.run("fences", |spec| {
            (spec.hart_ids, spec.boot.initrd) = (1 << hart, Some(list.clone()))
        })
    };
    harts.iter().map(run).collect()
}
