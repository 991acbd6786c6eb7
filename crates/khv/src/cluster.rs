//! Clusters: memory of the pool that VM guests share, page by page.

use khv_abi::ioctl::{self, Clusters, CreateCluster, DestroyCluster, Usage};
use khv_abi::refusal::{REFUSED_NO_MEMORY, REFUSED_PMP_ENTRIES};
use khv_abi::vm::VM_PAGE_SIZE;
use khv_units::Size;
use serde::Serialize;

use crate::spec::check_size;
use crate::sys::Lock;
use crate::{Board, Context, Error, Guest, Name, Result, refusal};

/// A range of physical addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Range {
    /// The first address.
    pub base: u64,
    /// How many bytes.
    pub size: u64,
}

/// One cluster. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cluster {
    /// The module's number for it.
    #[serde(skip)]
    pub number: u64,
    /// Its name.
    pub name: String,
    /// All its memory.
    pub memory: u64,
    /// Where that is.
    pub ranges: Vec<Range>,
    /// What the hypervisor keeps for itself.
    pub hypervisor: u64,
    /// What backs no guest's page just now.
    pub free: u64,
    /// What no guest has been promised, and so a new one can be.
    pub unpromised: u64,
    /// The guests that live in it.
    pub guests: Vec<u32>,
}

/// How a VM guest's memory is backed. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Backing {
    /// What the cluster always keeps for it.
    pub minimum: u64,
    /// What the cluster keeps for it now.
    pub allowance: u64,
    /// What it holds of that.
    pub held: u64,
    /// What its balloon has given up.
    pub ballooned: u64,
    /// What it has never touched.
    pub untouched: u64,
    /// Of how many physically contiguous runs its memory consists.
    pub extents: u32,
    /// Exits to the hypervisor since its last start.
    #[serde(skip)]
    pub exits: u64,
}

impl Board {
    /// Every cluster.
    pub fn clusters(&self) -> Result<Vec<Cluster>> {
        let mut list = Clusters::default();
        ioctl::call(&self.file, &mut list).context(|| "cannot list the clusters")?;
        let existing = (1..)
            .zip(list.clusters)
            .filter(|(_, info)| info.name[0] != 0);
        let clusters = existing.map(|(number, info)| {
            let ranges = info.ranges.iter().filter(|range| range.size != 0);
            let mut guests = self.guests()?;
            guests.retain(|guest| guest.status().is_ok_and(|status| status.cluster == number));
            Ok(Cluster {
                number,
                name: crate::sys::text(&info.name),
                memory: ranges.clone().map(|range| range.size).sum(),
                ranges: ranges
                    .map(|range| Range {
                        base: range.base,
                        size: range.size,
                    })
                    .collect(),
                hypervisor: info.hypervisor,
                free: info.free,
                unpromised: info.unpromised,
                guests: guests.iter().map(Guest::number).collect(),
            })
        });
        clusters.collect()
    }

    /// The cluster with this name.
    pub fn cluster(&self, name: &Name) -> Result<Cluster> {
        let found = self
            .clusters()?
            .into_iter()
            .find(|cluster| cluster.name == name.as_str());
        found.ok_or_else(|| {
            Error::new(format!("there is no cluster {name}"))
                .remedy(format!("`khv cluster list` shows them, and `khv cluster create {name} --memory SIZE` makes it"))
        })
    }

    /// Sets `memory` bytes of the pool aside, with a hypervisor in them.
    pub fn create_cluster(&self, name: &Name, memory: u64) -> Result<()> {
        let create = || {
            check_size("memory", memory)?;
            let mut request = CreateCluster {
                size: memory,
                ..Default::default()
            };
            request.name[..name.as_str().len()].copy_from_slice(name.as_str().as_bytes());
            let outcome = ioctl::call(&self.file, &mut request);
            let lack = match request.refusal.reason {
                REFUSED_NO_MEMORY => {
                    format!("only {} of the pool is free", Size(request.refusal.detail))
                }
                REFUSED_PMP_ENTRIES => {
                    "the free memory is in more ranges than PMP entries can fence".into()
                }
                _ => return self.check(outcome, request.refusal),
            };
            Err(
                Error::new(format!("it asks for {}, but {lack}", Size(memory)))
                    .remedy(refusal::memory_holders(self, "ask for less")),
            )
        };
        create().context(|| format!("cannot create cluster {name}"))
    }

    /// Returns the memory of a cluster that has no guest to the pool.
    pub fn destroy_cluster(&self, name: &Name) -> Result<()> {
        // Else its number could pass to another cluster while a command holds it.
        let _names = Lock::exclusive(&self.file)?;
        let mut request = DestroyCluster {
            cluster: self.cluster(name)?.number,
            ..Default::default()
        };
        let outcome = ioctl::call(&self.file, &mut request);
        self.check(outcome, request.refusal)
            .context(|| format!("cannot destroy cluster {name}"))
    }
}

impl Guest {
    /// How its memory is backed, if it is a VM guest.
    pub fn backing(&self) -> Option<Backing> {
        let mut usage = Usage::default();
        ioctl::call(&self.file, &mut usage).ok()?;
        let bytes = |pages: u32| u64::from(pages) * VM_PAGE_SIZE;
        Some(Backing {
            minimum: bytes(usage.minimum),
            allowance: bytes(usage.allowance),
            held: bytes(usage.held),
            ballooned: bytes(usage.holes),
            untouched: bytes(usage.lazy),
            extents: usage.extents,
            exits: usage.exits,
        })
    }
}
