//! [`Board`]: requests that concern no one guest.

use std::ops::Deref;

use khv_abi::MEMORY_GRAIN;
use khv_abi::ioctl::{CreateCluster, DestroyCluster, Plain, Refusable, SetPool, Status};
use khv_abi::refusal::{REFUSED_NO_MEMORY, REFUSED_PMP_ENTRIES};
use khv_client::{BoardNode, Context, Error, ErrorKind, GuestNode, Name, Place, Result};
use khv_units::Size;

use super::census::{self, Cluster};
use super::lock::Lock;
use super::{harts, holders};

/// The board. It has all the methods of its [`BoardNode`] too.
#[derive(Debug)]
pub struct Board(BoardNode);

impl Deref for Board {
    type Target = BoardNode;

    fn deref(&self) -> &BoardNode {
        &self.0
    }
}

impl Board {
    /// Opens the board, or says why it cannot run guests.
    pub fn open() -> Result<Self> {
        BoardNode::open().map(Self)
    }

    /// Makes a request. A refusal names who holds what was asked for.
    pub fn ask<R: Plain + Refusable>(&self, request: R) -> Result<R> {
        self.0
            .ask(request)
            .map_err(|error| self.name_holders(error))
    }

    pub(crate) fn name_holders(&self, error: Error) -> Error {
        holders::name_holders(self, error)
    }

    pub(crate) fn nodes(&self) -> Result<Vec<GuestNode>> {
        census::guests(self)
    }

    pub(crate) fn statuses(&self) -> Result<Vec<(u32, Status)>> {
        census::statuses(self)
    }

    /// A guest's name, if it has one.
    pub fn name(&self, guest: u32) -> Option<Name> {
        census::name(self, guest)
    }

    /// Such as `guest 1` or `guest 2 (web)`.
    pub fn title(&self, guest: u32) -> String {
        census::title(self, guest)
    }

    /// The mask of the harts that could run a guest.
    pub fn usable_harts(&self) -> Result<u64> {
        let usable = self
            .harts()?
            .into_iter()
            .filter(|it| it.place != Place::Unusable);
        Ok(harts::mask(usable.map(|it| it.hart)))
    }

    /// Moves harts between the root and the pool until `spare` wait there for any guest.
    pub fn set_pool(&self, spare: u32) -> Result<()> {
        let request = SetPool {
            spare: spare.into(),
            ..Default::default()
        };
        (self.ask(request).map(drop))
            .context(|| format!("cannot keep {} in the pool", harts::count(spare)))
    }

    /// Every cluster.
    pub fn clusters(&self) -> Result<Vec<Cluster>> {
        census::clusters(self)
    }

    /// The cluster with this name.
    pub fn cluster(&self, name: &Name) -> Result<Cluster> {
        let mut clusters = self.clusters()?.into_iter();
        clusters.find(|it| it.name == name.as_str()).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no cluster {name}"))
                .remedy(format!("`khv cluster list` shows them, and `khv cluster create {name} --memory SIZE` makes it"))
        })
    }

    /// Sets `memory` bytes of the pool aside, with a hypervisor in them.
    pub fn create_cluster(&self, name: &Name, memory: u64) -> Result<()> {
        let mut request = CreateCluster {
            size: memory,
            ..Default::default()
        };
        request.name[..name.as_str().len()].copy_from_slice(name.as_str().as_bytes());
        let explain = |error: Error| {
            let lack = match error.refusal().reason {
                REFUSED_NO_MEMORY => {
                    format!("only {} of the pool is free", Size(error.refusal().detail))
                }
                REFUSED_PMP_ENTRIES => {
                    "the free memory is in more ranges than PMP entries can fence".into()
                }
                _ => return error,
            };
            (error.reworded(format!("it asks for {}, but {lack}", Size(memory))))
                .remedy(holders::of_memory(self, "ask for less"))
        };
        check_size("memory", memory)
            .and_then(|()| self.ask(request).map(drop).map_err(explain))
            .context(|| format!("cannot create cluster {name}"))
    }

    /// Returns the memory of a cluster that has no guest to the pool.
    pub fn destroy_cluster(&self, name: &Name) -> Result<()> {
        // Else its number could pass to another cluster while a command holds it.
        let _names = Lock::exclusive(self.file())?;
        let request = DestroyCluster {
            cluster: self.cluster(name)?.number,
            ..Default::default()
        };
        (self.ask(request).map(drop)).context(|| format!("cannot destroy cluster {name}"))
    }
}

pub(crate) fn check_size(what: &str, size: u64) -> Result<()> {
    if size != 0 && size.is_multiple_of(MEMORY_GRAIN) {
        return Ok(());
    }
    let problem = format!(
        "its {what} must be a multiple of 2 MiB, and {} is not",
        Size(size)
    );
    Err(Error::invalid(problem).remedy(match size {
        1..0x1_0000 => format!("a bare number counts bytes: did you mean {size}M?"),
        _ => format!(
            "ask for {}M",
            ((size / MEMORY_GRAIN).max(1) * MEMORY_GRAIN) >> 20
        ),
    }))
}
