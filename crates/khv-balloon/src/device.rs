//! The control plane: features, the configuration space, and what the user can ask.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use khv_options::library::balloon::check_auto;
use khv_transport::slot::Slot;
use khv_transport::{Activation, Device, Handler, Signal};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use crate::cluster::Cluster;
use crate::handler::Mover;
use crate::shared::{
    Counters, F_DEFLATE_ON_OOM, F_MUST_TELL_HOST, F_PAGE_REPORTING, F_STATS_VQ, Shared,
};
use crate::steering::Steering;
use crate::{Error, Goal, PAGE, Settings, Statistics};

/// Offset of the one field that the driver writes.
const ACTUAL: usize = 4;

/// The device. Clones are the same balloon.
#[derive(Clone, Debug)]
pub struct Balloon(Arc<Shared>);

/// A balloon at one moment. Amounts are in bytes, and `None` where they are not known.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether the goal is [`Goal::Auto`].
    pub auto: bool,
    /// The least that the guest can be asked to have.
    pub minimum: u64,
    /// Its memory with an empty balloon.
    pub maximum: Option<u64>,
    /// What it has been asked to have.
    pub target: Option<u64>,
    /// What it has, by its own word.
    pub size: Option<u64>,
    /// What is in the balloon, by its own word.
    pub balloon: u64,
    /// What the cluster keeps for it.
    pub allowance: Option<u64>,
    /// What it holds of the cluster.
    pub held: Option<u64>,
    /// Of that, what it has given up but I/O still refers to.
    pub pinned: Option<u64>,
    /// What the cluster has promised to no guest.
    pub unpromised: Option<u64>,
    /// Whether it is taking back pages that the cluster cannot back yet.
    pub waiting: bool,
    /// All that it has given up since this device was made.
    pub inflated: u64,
    /// All that it has taken back.
    pub deflated: u64,
    /// All that it has reported as free.
    pub reported: u64,
    /// All that it has offered from outside its memory.
    pub ignored: u64,
    /// Its latest statistics, and their age.
    pub statistics: Option<(Statistics, Duration)>,
}

impl Balloon {
    /// A balloon for a VMM's guest, whose pages go back to the host. A goal needs `memory`, the
    /// size of the guest in bytes.
    pub fn new(memory: Option<u64>, settings: Settings) -> Result<Self, Error> {
        if let Some(bytes) = memory.filter(|bytes| !(1..=1 << 32).contains(&(bytes / PAGE))) {
            return Err(Error::invalid(format!(
                "a balloon cannot steer a guest of {}",
                khv_units::Size(bytes)
            ))
            .remedy("give from 4K to 16T"));
        }
        let changed = Signal::new()?;
        let steering = Steering::for_vmm(memory.map(|bytes| bytes / PAGE), changed.clone());
        let balloon = Self::build(None, steering, &settings, changed);
        Goal::first(&settings).map_or(Ok(()), |goal| balloon.set_goal(goal))?;
        Ok(balloon)
    }

    /// A balloon for the VM guest of `slot`, whose pages go back to its cluster.
    ///
    /// If the slot's last balloon had the same first goal, its latest goal holds instead.
    pub fn for_guest(slot: &Slot, settings: Settings) -> Result<Self, Error> {
        let cluster = Arc::new(Cluster::of(slot)?);
        check_auto(settings.auto, settings.stats_interval)?;
        let changed = Signal::new()?;
        let steering =
            Steering::for_guest(cluster.clone(), slot.keepsake(), &settings, changed.clone())?;
        Ok(Self::build(Some(cluster), steering, &settings, changed))
    }

    fn build(
        cluster: Option<Arc<Cluster>>,
        steering: Steering,
        settings: &Settings,
        changed: Signal,
    ) -> Self {
        let mut features = F_MUST_TELL_HOST | F_STATS_VQ;
        let elastic = cluster.is_none() || settings.auto;
        if settings.deflate_on_oom.unwrap_or(elastic) {
            features |= F_DEFLATE_ON_OOM;
        }
        if cluster.is_none() && settings.free_page_reporting != Some(false) {
            features |= F_PAGE_REPORTING;
        }
        Self(Arc::new(Shared {
            cluster,
            counters: Counters::default(),
            features,
            stats_interval: settings.stats_interval,
            changed,
            steering: Mutex::new(steering),
            statistics: Mutex::default(),
        }))
    }

    /// Gives the guest a new goal, and does not wait for it to get there.
    pub fn set_goal(&self, goal: Goal) -> Result<(), Error> {
        check_auto(goal == Goal::Auto, self.0.stats_interval)?;
        match goal {
            Goal::Size(bytes) => self.0.steering().set_size(bytes),
            Goal::Auto => self.0.steering().set_auto(),
        }
    }

    /// Where the guest is now. Fails once a guest of KHV has been destroyed.
    pub fn status(&self) -> Result<Status, Error> {
        let (steering, counters) = (self.0.steering(), &self.0.counters);
        let usage = self.0.cluster.as_ref().map(|it| it.usage()).transpose()?;
        let bytes = |pages: u32| u64::from(pages) * PAGE;
        let if_known = |pages: u64| steering.maximum.map(|_| pages * PAGE);
        Ok(Status {
            auto: steering.auto,
            minimum: steering.minimum * PAGE,
            maximum: steering.maximum.map(|pages| pages * PAGE),
            target: if_known(steering.target),
            size: if_known(steering.size()),
            balloon: bytes(steering.actual),
            allowance: usage.map(|usage| bytes(usage.allowance)),
            held: usage.map(|usage| bytes(usage.held)),
            pinned: usage.map(|usage| bytes(usage.pinned)),
            unpromised: usage.map(|usage| bytes(usage.unpromised)),
            waiting: counters.waiting.load(Relaxed),
            inflated: counters.inflated.load(Relaxed),
            deflated: counters.deflated.load(Relaxed),
            reported: counters.reported.load(Relaxed),
            ignored: counters.ignored.load(Relaxed),
            statistics: (*self.0.statistics()).map(|(figures, at)| (figures, at.elapsed())),
        })
    }
}

impl Device for Balloon {
    fn id(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    fn features(&self) -> u64 {
        self.0.features
    }

    fn queue_count(&self) -> u16 {
        match self.0.features & F_PAGE_REPORTING {
            0 => 3,
            _ => 5,
        }
    }

    fn config(&self) -> Vec<u8> {
        let steering = self.0.steering();
        let fields = [steering.wanted(), steering.actual];
        fields.map(u32::to_le_bytes).concat()
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        let mut steering = self.0.steering();
        let mut actual = steering.actual.to_le_bytes();
        for (at, byte) in (ACTUAL..).zip(&mut actual) {
            let written = at.checked_sub(offset).and_then(|index| data.get(index));
            *byte = *written.unwrap_or(byte);
        }
        if let Err(error) = steering.set_actual(u32::from_le_bytes(actual)) {
            tracing::warn!("cannot change the guest's allowance: {error}");
        }
    }

    fn config_changed(&self) -> Option<&Signal> {
        Some(&self.0.changed)
    }

    fn reset(&self) {
        // This fails only for a guest that is gone.
        let _ = self.0.steering().reset();
        *self.0.statistics() = None;
        self.0.counters.waiting.store(false, Relaxed);
    }

    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
        Ok(Box::new(Mover::new(self.0.clone(), activation)))
    }
}
