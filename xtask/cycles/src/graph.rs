//! Finds the cycles among a crate's modules.
//!
//! Modules are compared with their siblings, each taken with all that is inside it. So two folders
//! that use each other are a cycle, even if no two of their files are. The code that a parent has
//! of its own counts as one more sibling of its children.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::parse::{Modules, Segments};
use crate::resolve;

/// A module that depends on a sibling, and that sibling.
type Edge = (Segments, Segments);

/// Modules of which each depends on all the others. For each edge, it has the items that are used.
pub struct Cycle(BTreeMap<Edge, BTreeSet<String>>);

/// Every cycle of the crate.
pub fn cycles(modules: &Modules) -> Vec<Cycle> {
    // The edges among each module's children.
    let mut families = BTreeMap::<Segments, BTreeMap<Edge, BTreeSet<String>>>::new();
    for (from, module) in modules {
        let used = module
            .mentions
            .iter()
            .filter_map(|path| resolve::item(modules, from, path));
        for (to, item) in used.filter(|(to, _)| to != from) {
            let shared = from
                .iter()
                .zip(&to)
                .take_while(|(one, other)| one == other)
                .count();
            let sibling = |path: &[String]| path[..path.len().min(shared + 1)].to_vec();
            let family = families.entry(from[..shared].to_vec()).or_default();
            let uses = family.entry((sibling(from), sibling(&to))).or_default();
            uses.insert(format!("{} uses {}::{item}", name(from), name(&to)));
        }
    }
    families.values().flat_map(among).collect()
}

fn among(edges: &BTreeMap<Edge, BTreeSet<String>>) -> impl Iterator<Item = Cycle> + use<> {
    // The members of one cycle all reach the same modules, and no other cycle's members do.
    let mut cycles = BTreeMap::<BTreeSet<Segments>, BTreeMap<_, _>>::new();
    for (edge @ (from, to), uses) in edges {
        let reached = reachable(edges.keys(), to);
        if reached.contains(from) {
            cycles
                .entry(reached)
                .or_default()
                .insert(edge.clone(), uses.clone());
        }
    }
    cycles.into_values().map(Cycle)
}

fn reachable<'a>(
    edges: impl Iterator<Item = &'a Edge> + Clone,
    start: &'a Segments,
) -> BTreeSet<Segments> {
    let (mut reached, mut next) = (BTreeSet::new(), vec![start]);
    while let Some(module) = next.pop() {
        if reached.insert(module.clone()) {
            next.extend(edges.clone().filter(|it| it.0 == *module).map(|it| &it.1));
        }
    }
    reached
}

fn name(module: &[String]) -> String {
    if module.is_empty() {
        "crate".into()
    } else {
        module.join("::")
    }
}

impl fmt::Display for Cycle {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let members = BTreeSet::from_iter(self.0.keys().map(|(from, _)| name(from)));
        write!(
            out,
            "a cycle between {}",
            Vec::from_iter(members).join(", ")
        )?;
        self.0
            .values()
            .flatten()
            .try_for_each(|edge| write!(out, "\n  {edge}"))
    }
}
