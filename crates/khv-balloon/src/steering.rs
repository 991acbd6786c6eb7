//! The guest's target, and the allowance behind it. Counts are of pages.
//!
//! A deflation cannot be refused, so the allowance is never below the target: it is raised before
//! the guest hears of more memory, and lowered only after the guest has given pages up.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use khv_options::library::balloon::check_size;
use khv_transport::Signal;
use khv_transport::slot::Keepsake;
use khv_units::Size;

use crate::cluster::Cluster;
use crate::policy::{Observation, Policy};
use crate::{Error, Goal, PAGE, Settings, Statistics};

/// Words of the keepsake: the goal that the daemon was started with, and the target since.
const FIRST_GOAL: usize = 0;
const TARGET: usize = 1;
/// In either word.
const AUTO: u64 = 1 << 63;

/// The pages that Linux may be taking back when it is told to stop.
const BATCH: u64 = 256;

#[derive(Debug)]
pub(crate) struct Steering {
    pub minimum: u64,
    pub maximum: Option<u64>,
    /// The size that the guest has been told to have.
    pub target: u64,
    pub auto: bool,
    /// How many pages the guest says are in the balloon.
    pub actual: u32,
    policy: Policy,
    cluster: Option<Arc<Cluster>>,
    keepsake: Option<Keepsake>,
    changed: Signal,
}

impl Steering {
    pub fn for_vmm(maximum: Option<u64>, changed: Signal) -> Self {
        let all = maximum.unwrap_or(0);
        Self {
            minimum: 0,
            maximum,
            target: all,
            auto: false,
            actual: 0,
            policy: Policy::new(0, all, None),
            cluster: None,
            keepsake: None,
            changed,
        }
    }

    /// Goes on where a predecessor stopped, if that was started with the same goal.
    pub fn for_guest(
        cluster: Arc<Cluster>,
        keepsake: Keepsake,
        settings: &Settings,
        changed: Signal,
    ) -> Result<Self, Error> {
        let (usage, maximum) = (cluster.usage()?, cluster.maximum());
        let headroom = settings.headroom.map(|bytes| bytes / PAGE);
        let mut this = Self {
            minimum: usage.minimum.into(),
            target: usage.allowance.into(),
            policy: Policy::new(usage.minimum.into(), maximum, headroom),
            cluster: Some(cluster),
            keepsake: Some(keepsake.clone()),
            ..Self::for_vmm(Some(maximum), changed)
        };
        let first_goal = match Goal::first(settings) {
            None => 0,
            Some(Goal::Size(bytes)) => bytes.div_ceil(PAGE),
            Some(Goal::Auto) => AUTO,
        };
        let kept = keepsake[TARGET].load(SeqCst);
        if kept != 0 && keepsake[FIRST_GOAL].load(SeqCst) == first_goal {
            this.auto = kept & AUTO != 0;
            this.approach(kept & !AUTO)?;
        } else if let Some(Goal::Size(bytes)) = Goal::first(settings) {
            this.set_size(bytes)?;
        } else {
            this.auto = settings.auto;
            let booting = this.auto && usage.lazy != 0;
            this.approach(
                this.target
                    .max(if booting { this.policy.at_boot() } else { 0 }),
            )?;
        }
        keepsake[FIRST_GOAL].store(first_goal, SeqCst);
        Ok(this)
    }

    /// How many pages should be in the balloon.
    pub fn wanted(&self) -> u32 {
        self.maximum.map_or(0, |all| (all - self.target) as u32)
    }

    /// What the guest has, by its own word.
    pub fn size(&self) -> u64 {
        self.maximum.unwrap_or(0).saturating_sub(self.actual.into())
    }

    pub fn set_auto(&mut self) -> Result<(), Error> {
        self.cluster.as_ref().ok_or(
            Error::invalid("only a guest of a cluster can be sized automatically")
                .remedy("give a size"),
        )?;
        self.auto = true;
        Ok(self.announce(self.target)?)
    }

    /// Sets exactly this size, or changes nothing.
    pub fn set_size(&mut self, bytes: u64) -> Result<(), Error> {
        let unknown = || {
            Error::invalid("the size of the guest's memory is not known")
                .remedy("start khv-balloon with --memory SIZE")
        };
        check_size(
            bytes,
            self.minimum * PAGE,
            self.maximum.ok_or_else(unknown)? * PAGE,
        )?;
        let pages = bytes.div_ceil(PAGE);
        // Asking alone could back lazy pages, which cannot be undone.
        let room = self.room()?;
        let granted = if pages <= room {
            self.reserve(pages)?
        } else {
            room
        };
        if granted < pages {
            self.release(0)?;
            let problem = format!(
                "the cluster cannot back {}: it has {} for this guest",
                Size(bytes),
                Size(granted * PAGE)
            );
            return Err(Error::new(crate::ErrorKind::NoMemory, problem)
                .remedy("ask for less, or first shrink another guest with `khv balloon`"));
        }
        self.auto = false;
        Ok(self.announce(pages)?)
    }

    /// The device was reset, so the balloon is empty, and the guest may be about to boot again.
    pub fn reset(&mut self) -> io::Result<()> {
        self.actual = 0;
        if self.auto && self.target < self.policy.at_boot() {
            return self.approach(self.policy.at_boot());
        }
        // The handler may not have got to it.
        self.release(0).map(drop)
    }

    /// The guest has written `actual`.
    pub fn set_actual(&mut self, actual: u32) -> io::Result<()> {
        let deflated = actual < self.actual;
        self.actual = actual;
        if self.auto && deflated && self.size() > self.target {
            let wanted = self.policy.after_oom(self.size());
            self.approach(wanted)?;
        } else if actual == self.wanted() {
            // Whoever sees that the guest has shrunk can count on the memory.
            self.release(0)?;
        }
        Ok(())
    }

    /// Follows statistics that were taken at some time since the guest had `size_then`. Says
    /// whether the target changed.
    pub fn follow(&mut self, statistics: &Statistics, size_then: u64) -> io::Result<bool> {
        let Some(free) = statistics.free().filter(|_| self.auto) else {
            return Ok(false);
        };
        let seen = Observation {
            // Of the two, this errs towards more memory.
            size: self.size().max(size_then),
            free: free / PAGE,
            available: statistics.available().unwrap_or(free) / PAGE,
            target: self.target,
            room: self.room()?,
        };
        let wanted = self.policy.decide(seen, Instant::now());
        if let Some(wanted) = wanted {
            tracing::debug!("aiming for {wanted} pages: {seen:?}");
            self.approach(wanted)?;
        }
        Ok(wanted.is_some())
    }

    /// Gives up the allowance that neither the target nor the guest's frames need, but for `slack`
    /// more frames. Says whether I/O still pins some, so that it is worth trying again.
    pub fn release(&self, slack: u64) -> io::Result<bool> {
        let Some(cluster) = &self.cluster else {
            return Ok(false);
        };
        let usage = cluster.usage()?;
        let frames = u64::from(usage.held - usage.pinned);
        let allowance = u64::from(usage.allowance);
        // Compaction gives up one page and then takes another, also while the guest shrinks.
        let slack = slack.max((frames > self.target).into());
        let kept = match usage.lazy {
            0 => (frames + slack).max(self.target).min(allowance),
            // Linux clears a page before it gives it up, so even inflating takes frames.
            _ => allowance,
        };
        if kept < allowance || usage.pinned != 0 {
            cluster.allow(kept)?;
        }
        Ok(usage.pinned != 0)
    }

    fn room(&self) -> io::Result<u64> {
        let Some(cluster) = &self.cluster else {
            return Ok(u64::MAX);
        };
        let usage = cluster.usage()?;
        Ok(u64::from(usage.allowance) + u64::from(usage.unpromised))
    }

    /// How many of `pages` the cluster keeps for the guest from now on.
    fn reserve(&self, pages: u64) -> io::Result<u64> {
        match &self.cluster {
            Some(cluster) if pages > cluster.usage()?.allowance.into() => cluster.allow(pages),
            _ => Ok(pages),
        }
    }

    fn approach(&mut self, pages: u64) -> io::Result<()> {
        self.announce(self.reserve(pages)?.min(pages))
    }

    fn announce(&mut self, target: u64) -> io::Result<()> {
        let deflating = self.actual > self.wanted();
        if let Some(keepsake) = &self.keepsake {
            keepsake[TARGET].store(target | if self.auto { AUTO } else { 0 }, SeqCst);
        }
        if std::mem::replace(&mut self.target, target) != target {
            self.changed.raise();
        }
        self.release(if deflating { BATCH } else { 0 }).map(drop)
    }
}
