//! How often an image's tables point to each cluster, which is what its refcount should be.

use std::collections::HashMap;
use std::ops::Range;

/// Clusters are kept in groups of this many, so that a sparse file takes little memory.
const GROUP: u64 = 64;

/// An active table says that nothing shares the cluster, or that something does.
const SOLE: u16 = 1 << 15;
const SHARED: u16 = 1 << 14;
/// The rest counts, and stops at this.
const MANY: u16 = SHARED - 1;

#[derive(Default)]
pub(super) struct Tally {
    groups: Vec<[u16; GROUP as usize]>,
    /// Each group's index above, by its number.
    indices: HashMap<u64, usize>,
    /// The pair of those that was last used.
    last: Option<(u64, usize)>,
}

impl Tally {
    fn index(&mut self, cluster: u64) -> Option<usize> {
        let group = cluster / GROUP;
        if self.last.is_none_or(|last| last.0 != group) {
            self.last = Some((group, *self.indices.get(&group)?));
        }
        self.last.map(|last| last.1)
    }

    pub fn add(&mut self, cluster: u64, times: u64, sole: Option<bool>) {
        let index = self.index(cluster).unwrap_or_else(|| {
            self.indices.insert(cluster / GROUP, self.groups.len());
            self.groups.push([0; _]);
            self.groups.len() - 1
        });
        let state = &mut self.groups[index][(cluster % GROUP) as usize];
        let count = (u64::from(*state & MANY) + times).min(MANY.into()) as u16;
        let claim = sole.map_or(0, |sole| if sole { SOLE } else { SHARED });
        *state = *state & !MANY | claim | count;
    }

    fn state(&mut self, cluster: u64) -> u16 {
        let index = self.index(cluster);
        index.map_or(0, |index| self.groups[index][(cluster % GROUP) as usize])
    }

    /// Ranges that hold every cluster that is used.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        let groups = self.indices.keys();
        groups.map(|it| it * GROUP..(it + 1) * GROUP).collect()
    }

    /// Whether a refcount is right or too high. A write to the image can then destroy nothing.
    pub fn allows(&mut self, cluster: u64, refcount: u64) -> bool {
        let state = self.state(cluster);
        let uses = state & MANY;
        let false_claim = if uses == 1 { SHARED } else { SOLE };
        refcount >= uses.into() && state & false_claim == 0
    }

    /// A refcount without what has leaked.
    pub fn correct(&mut self, cluster: u64, refcount: u64) -> u64 {
        match self.state(cluster) & MANY {
            MANY => refcount,
            uses => refcount.min(uses.into()),
        }
    }
}
