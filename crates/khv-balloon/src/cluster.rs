//! A VM guest's pages and allowance, which the module keeps. Every request can be repeated.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use khv_abi::ioctl::{self, Allow, MAX_RUNS, MovePages, Run, Status, Usage};
use khv_abi::refusal::REFUSED_CLUSTER_FULL;
use khv_transport::slot::Slot;

use crate::{Error, PAGE};

/// One guest's view of its cluster. Counts are of pages.
#[derive(Debug)]
pub(crate) struct Cluster {
    node: OwnedFd,
    /// The guest's own numbers for its pages.
    memory: Range<u64>,
}

impl Cluster {
    pub fn of(slot: &Slot) -> Result<Self, Error> {
        let mut status = Status::default();
        ioctl::call(slot, &mut status)?;
        if status.cluster == 0 {
            return Err(Error::new(crate::ErrorKind::Unsupported, "this is a bare-metal guest, whose memory is one range that it cannot lend")
.remedy("make it a VM guest: khv cluster create NAME --memory SIZE, then khv create --cluster NAME"));
        }
        let first = status.memory_base / PAGE;
        Ok(Self {
            node: slot.as_fd().try_clone_to_owned()?,
            memory: first..first + status.memory_size / PAGE,
        })
    }

    pub fn maximum(&self) -> u64 {
        self.memory.end - self.memory.start
    }

    pub fn usage(&self) -> io::Result<Usage> {
        let mut usage = Usage::default();
        ioctl::call(&self.node, &mut usage)?;
        Ok(usage)
    }

    /// Brings the allowance as near to `pages` as can be, and returns it.
    pub fn allow(&self, pages: u64) -> io::Result<u64> {
        let mut request = Allow {
            pages,
            ..Allow::default()
        };
        ioctl::call(&self.node, &mut request)?;
        Ok(request.pages)
    }

    /// Takes the pages from the guest, and returns how many of them are not in its memory.
    pub fn give_up(&self, runs: &[Range<u64>]) -> io::Result<u64> {
        self.move_pages(ioctl::PAGES_GIVE_UP, runs)?;
        let named: u64 = runs.iter().map(|run| run.end - run.start).sum();
        let moved: u64 = self.inside(runs).map(|run| u64::from(run.count)).sum();
        Ok(named - moved)
    }

    /// Gives the pages frames, and says whether the cluster had enough for all.
    pub fn take_back(&self, runs: &[Range<u64>]) -> io::Result<bool> {
        self.move_pages(ioctl::PAGES_TAKE_BACK, runs)
    }

    fn inside(&self, runs: &[Range<u64>]) -> impl Iterator<Item = Run> {
        let Range { start, end } = self.memory;
        let index = move |page: u64| (page.clamp(start, end) - start) as u32;
        let clipped = runs.iter().map(move |run| Run {
            first: index(run.start),
            count: index(run.end) - index(run.start),
        });
        clipped.filter(|run| run.count != 0)
    }

    fn move_pages(&self, action: u32, runs: &[Range<u64>]) -> io::Result<bool> {
        for batch in Vec::from_iter(self.inside(runs)).chunks(MAX_RUNS) {
            let mut request = MovePages {
                action,
                count: batch.len() as u32,
                ..MovePages::default()
            };
            request.runs[..batch.len()].copy_from_slice(batch);
            match ioctl::call(&self.node, &mut request) {
                Err(_) if request.refusal.reason == REFUSED_CLUSTER_FULL => return Ok(false),
                result => result?,
            }
        }
        Ok(true)
    }
}
