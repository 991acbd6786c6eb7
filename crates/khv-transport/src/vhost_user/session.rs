//! What one frontend has set up, and keeping the workers in step with it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use nix::fcntl::{F_SETFL, OFlag, fcntl};
use nix::libc::{S_IFIFO, S_IFMT, S_IFREG, S_IFSOCK};
use nix::sys::stat::fstat;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap};

use super::inflight::{Geometry, Inflight};
use crate::area::Area;
use crate::config_log::ConfigLog;
use crate::message::F_PROTOCOL_FEATURES;
use crate::runner::Runner;
use crate::signal::event_fd;
use crate::worker::Start;
use crate::{Device, EventFd, Layout, Memory, Notes, Options, QueueConfig, Result, Signal};
use khv_client::Context;

/// `VHOST_F_LOG_ALL`
const F_LOG_ALL: u64 = 1 << 26;
/// One bit of the dirty log stands for this many bytes.
const LOG_PAGE: u64 = 4096;

/// One ring, as the frontend has described it so far.
#[derive(Debug, Default)]
pub(super) struct RingSetup {
    pub layout: Layout,
    pub placed: bool,
    /// `None` until the frontend says. It enables a ring after it has set it up, and frames that
    /// wait there are not to be dropped in between.
    pub enabled: Option<bool>,
    /// The ring runs, and its worker has been told that it is disabled.
    runs_disabled: bool,
    pub kick: Option<EventFd>,
    pub call: Option<EventFd>,
    pub error: Option<EventFd>,
    /// The answer to GET_VRING_BASE.
    pub base: u16,
    /// The layout with which a start was last tried, until the ring is stopped.
    pub started: Option<Layout>,
    /// Its memory has been removed, and is expected back.
    parked: bool,
    pub needs_restart: bool,
    pub call_changed: bool,
}

type Recall = Box<dyn FnMut(&Notes) + Send>;

pub(super) struct Session {
    pub runner: Runner,
    pub rings: Vec<RingSetup>,
    /// Raised when a file that the frontend shared turns out to have shrunk.
    pub alarm: Signal,
    memory: Memory,
    features: u64,
    dirty_log: Option<Area>,
    inflight: Option<Inflight>,
    config_log: ConfigLog,
    notes: Notes,
    recall: Recall,
    /// The configuration space when the frontend last read it.
    pub config_read: Option<Vec<u8>>,
}

impl Session {
    pub fn new(device: Arc<dyn Device>, options: Options, recall: Recall) -> Result<Self> {
        let config_log = Area::private(ConfigLog::WORDS).doing("allocate memory")?;
        Ok(Self {
            rings: (0..device.queue_count())
                .map(|_| RingSetup::default())
                .collect(),
            runner: Runner::new(device, Memory::default(), options),
            alarm: Signal::new().doing("create an eventfd")?,
            memory: Memory::default(),
            features: 0,
            dirty_log: None,
            inflight: None,
            config_log: ConfigLog(config_log),
            notes: Notes::private().doing("allocate memory")?,
            recall,
            config_read: None,
        })
    }

    pub fn offered_features(&self) -> u64 {
        self.runner.offered_features() | F_PROTOCOL_FEATURES | F_LOG_ALL
    }

    pub fn set_features(&mut self, features: u64) -> Result<()> {
        let changed = std::mem::replace(&mut self.features, features) ^ features;
        if changed & F_LOG_ALL != 0 {
            self.share_memory();
        }
        let own = !(F_PROTOCOL_FEATURES | F_LOG_ALL);
        self.runner.set_features(features & own)?;
        // The guest negotiates before it writes, but QEMU tells us of the two in the other order.
        if changed & own != 0 {
            self.replay_config();
        }
        Ok(())
    }

    pub fn write_config(&self, offset: usize, data: &[u8]) {
        self.config_log.record(offset, data);
        self.runner.device().write_config(offset, data);
    }

    fn replay_config(&self) {
        let device = self.runner.device();
        self.config_log
            .replay(|offset, data| device.write_config(offset, data));
    }

    pub fn reset(&mut self) {
        self.runner.reset();
        self.features &= F_LOG_ALL;
        self.config_log.0.clear();
        self.inflight.iter().for_each(Inflight::forget_rings);
        for ring in &mut self.rings {
            (ring.started, ring.kick, ring.base) = (None, None, 0);
        }
    }

    pub fn set_memory(&mut self, table: GuestMemoryMmap) -> Result<(), String> {
        for region in table.iter() {
            if let Some(source) = region.file_offset() {
                check_size(source.file(), source.start(), region.size() as u64)?;
            }
        }
        self.memory = Memory::guarded(table, Some(&self.alarm)).map_err(|e| e.to_string())?;
        // To reshape a region, a frontend removes it and adds another. Its rings wait for that.
        for queue in 0..self.rings.len() {
            let started = self.rings[queue].started;
            if started.is_some_and(|layout| !layout.fits(&self.memory)) {
                self.stop_ring(queue);
                self.rings[queue].parked = true;
            }
        }
        self.share_memory();
        Ok(())
    }

    pub fn set_dirty_log(&mut self, file: OwnedFd, offset: u64, len: u64) -> Result<(), String> {
        let log = (len != 0).then(|| self.map(&File::from(file), offset, len));
        self.dirty_log = log.transpose()?;
        self.share_memory();
        Ok(())
    }

    fn share_memory(&mut self) {
        let memory = self.memory.clone();
        let log = self
            .dirty_log
            .clone()
            .filter(|_| self.features & F_LOG_ALL != 0);
        self.runner.set_memory(match log {
            Some(log) => memory.with_dirty_log(move |address, len| mark(&log, address, len)),
            None => memory,
        });
    }

    fn map(&self, file: &File, offset: u64, len: u64) -> Result<Area, String> {
        check_size(file, offset, len)?;
        // Its words are used as atomics.
        if len == 0 || !offset.is_multiple_of(8) {
            return Err(format!(
                "it shares {len} bytes at offset {offset}, but such an area cannot be empty, and starts at a multiple of 8"
            ));
        }
        let area = Area::map(file, offset, len as usize, Some(&self.alarm));
        area.map_err(|error| format!("cannot map {len} bytes at offset {offset}: {error}"))
    }

    pub fn set_inflight(
        &mut self,
        file: OwnedFd,
        (offset, len): (u64, u64),
        geometry: Geometry,
    ) -> Result<(), String> {
        let area = self.map(&File::from(file), offset, len)?;
        let inflight = Inflight::open(area, geometry, &self.notes).map_err(|e| e.to_string())?;
        let recalled = self.runner.device().recall(&self.notes, inflight.history);
        recalled.map_err(|error| error.to_string())?;
        (self.recall)(&self.notes);

        let earlier = std::mem::replace(&mut self.config_log, inflight.config_log.clone());
        earlier.replay(|offset, data| self.config_log.record(offset, data));
        self.replay_config();
        self.inflight = Some(inflight);
        self.rings
            .iter_mut()
            .for_each(|ring| ring.needs_restart = true);
        Ok(())
    }

    /// Whether any ring has been started.
    pub fn is_running(&self) -> bool {
        self.rings.iter().any(|ring| ring.started.is_some())
    }

    /// Whether a worker could get stuck on a descriptor that the frontend has filled.
    pub fn may_block(&self) -> bool {
        let started = self.rings.iter().filter(|ring| ring.started.is_some());
        started
            .flat_map(|ring| ring.call.iter().chain(&ring.error))
            .any(crate::notifier::blocks)
    }

    pub fn stop_ring(&mut self, queue: usize) {
        let ring = &mut self.rings[queue];
        if ring.started.take().is_some() {
            ring.base = self.runner.stop_queue(queue as u16).unwrap_or(ring.base);
        }
    }

    /// Starts and stops queues to match what the frontend has said. A queue that cannot start is
    /// most often the guest's doing, so it fails alone; then the result is false.
    pub fn apply(&mut self) -> bool {
        let mut all_started = true;
        for queue in 0..self.rings.len() {
            let ring = &mut self.rings[queue];
            // A disabled ring that moves is being set up anew, and waits to be enabled.
            if ring.started.is_some_and(|layout| layout != ring.layout) {
                ring.enabled.take_if(|enabled| !*enabled);
            }
            let disabled =
                ring.enabled == Some(false) && self.runner.device().serves_disabled(queue as u16);
            let served = ring.enabled == Some(true) || disabled;
            let wanted = served && ring.placed && ring.kick.is_some();
            let toggled = std::mem::replace(&mut ring.runs_disabled, disabled) != disabled;
            let call_changed = std::mem::take(&mut ring.call_changed);
            let restart = std::mem::take(&mut ring.needs_restart);
            if !wanted {
                self.stop_ring(queue);
            } else if restart || ring.started != Some(ring.layout) {
                all_started &= self.start_ring(queue, restart);
            } else {
                if call_changed {
                    let call = ring.call.as_ref().and_then(|call| call.try_clone().ok());
                    self.runner.set_call(queue as u16, call);
                }
                if toggled {
                    self.runner.set_enabled(queue as u16, !disabled);
                }
            }
        }
        all_started
    }

    fn start_ring(&mut self, queue: usize, asked: bool) -> bool {
        let ring = &mut self.rings[queue];
        ring.parked &= !asked && !ring.layout.fits(&self.memory);
        if ring.parked {
            return true;
        }
        ring.started = Some(ring.layout);
        let inflight = self.inflight.as_ref();
        let journal = inflight.and_then(|area| area.journal(queue as u16, ring.layout.size));
        let start = ring.config().map(|config| Start {
            enabled: !ring.runs_disabled,
            ..Start::new(config, journal)
        });
        let start = start.doing("duplicate an eventfd");
        let started = start.and_then(|start| self.runner.start(queue as u16, start));
        if let Err(error) = &started {
            tracing::warn!("{error}");
            if let Some(Ok(error)) = ring.error.as_ref().map(EventFd::try_clone) {
                self.runner.report(queue as u16, error);
            }
        }
        started.is_ok()
    }
}

impl RingSetup {
    fn config(&self) -> std::io::Result<QueueConfig> {
        let copy = |fd: &Option<EventFd>| fd.as_ref().map(EventFd::try_clone).transpose();
        Ok(QueueConfig {
            layout: self.layout,
            kick: copy(&self.kick)?.ok_or(std::io::ErrorKind::NotFound)?,
            call: copy(&self.call)?,
            error: copy(&self.error)?,
        })
    }
}

/// Takes over a descriptor that is to be signalled. Some frontends pass pipes, which can fill.
/// An eventfd is left as it is, since the frontend shares its flags and may block on it.
pub(super) fn notifier(file: File) -> EventFd {
    let kind = fstat(&file).map(|stat| stat.st_mode & S_IFMT);
    if let Ok(S_IFIFO | S_IFSOCK) = kind {
        let _ = fcntl(&file, F_SETFL(OFlag::O_NONBLOCK));
    }
    event_fd(file.into())
}

fn check_size(file: &File, offset: u64, len: u64) -> Result<(), String> {
    let stat = fstat(file).map_err(|error| error.to_string())?;
    let regular = stat.st_mode & S_IFMT == S_IFREG;
    let size = stat.st_size as u64;
    if regular && offset.saturating_add(len) > size {
        return Err(format!(
            "it shares {len} bytes at offset {offset} of a file that has only {size}"
        ));
    }
    Ok(())
}

fn mark(log: &Area, address: u64, len: u64) {
    for page in address / LOG_PAGE..(address + len).div_ceil(LOG_PAGE) {
        if let Some(word) = log.get((page / 64) as usize) {
            // Pairs with the frontend's exchange of the word: it then sees the write.
            word.fetch_or((1u64 << (page % 64)).to_le(), Release);
        }
    }
}
