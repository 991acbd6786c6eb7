//! Whether a write may complete before it is durable (virtio 1.2, 5.2.6.2).
//!
//! A driver that was shown write-through sends no flushes, so the disk must never cache behind its
//! back. The hard part is to know what it was shown. QEMU reads the configuration once, when it
//! starts, and answers the guest from that copy through every reset and reconnection. It tells a
//! migration's target nothing, and qemu-storage-daemon always shows write-through.
//!
//! So the mode is kept in the guest's notes. Where there are none and the guest may have been shown
//! another mode, writes are flushed until the driver sends a flush, which shows that it expects a
//! cache.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use khv_transport::{Activation, Notes};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_FLUSH};

use crate::image::ImageFile;

const NOTE: &str = "write-cache";
/// QEMU drops the notes at a reset, and has new ones only when the next driver starts. For a daemon
/// that starts in between, this says that the image's last frontend may show write-through.
const ATTRIBUTE: &str = "user.khv.write-through";

/// What we know of the mode that the guest was shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Knowledge {
    /// No queue has started yet.
    #[default]
    Open,
    /// It is ours, unless a queue turns out to have run elsewhere.
    Assumed,
    /// The guest or its notes have said.
    Told,
    /// It may be write-through.
    Doubted,
}

#[derive(Debug, Default)]
struct State {
    knowledge: Knowledge,
    /// A guest chose the mode, so it holds against a successor's `--write-cache`.
    chosen: bool,
    /// A vhost-user frontend stands between us and the guest.
    frontend: bool,
    /// That frontend has read the configuration from this daemon.
    shown: bool,
    /// Without CONFIG_WCE a driver cannot see the mode, and assumes a cache (5.2.5.1).
    driver_sees_mode: bool,
    /// Whether the image has [`ATTRIBUTE`], once we have set or removed it for this frontend.
    marked: Option<bool>,
    notes: Option<Notes>,
}

/// The cache mode of a disk.
///
/// The atomics are relaxed. The driver learns of a change before it sends a request that relies on
/// it, and the acquire of the available index orders that.
#[derive(Debug)]
pub(crate) struct WriteCache {
    image: Arc<ImageFile>,
    /// The mode in the configuration space.
    writeback: AtomicBool,
    driver_flushes: AtomicBool,
    /// The mode is in doubt, and this driver has not flushed yet.
    cautious: AtomicBool,
    state: Mutex<State>,
}

impl WriteCache {
    pub fn new(image: Arc<ImageFile>, writeback: bool) -> Self {
        Self {
            image,
            writeback: writeback.into(),
            driver_flushes: true.into(),
            cautious: false.into(),
            state: Mutex::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether each write must be flushed before it completes.
    #[inline]
    pub fn writes_through(&self) -> bool {
        !self.writeback.load(Relaxed)
            || !self.driver_flushes.load(Relaxed)
            || self.cautious.load(Relaxed)
    }

    /// The driver has sent a flush.
    #[inline]
    pub fn note_flush(&self) {
        // Every queue reads this line, so it is written only to change it.
        if self.cautious.load(Relaxed) {
            self.cautious.store(false, Relaxed);
        }
    }

    /// The mode for the configuration space. Doubt does not show: a frontend would keep that for
    /// the next driver, after this one's flush has ended the caution.
    pub fn shown_mode(&self) -> bool {
        self.writeback.load(Relaxed)
    }

    /// The frontend reads the configuration. If it `copies` all of it when its driver already
    /// runs, that driver was answered from a copy that came from elsewhere.
    pub fn config_requested(&self, copies: bool) {
        let mut state = self.state();
        let first = !std::mem::replace(&mut state.shown, true);
        if first && copies && state.knowledge == Knowledge::Assumed {
            state.knowledge = Knowledge::Doubted;
            self.cautious.store(state.driver_sees_mode, Relaxed);
            self.save(&mut state);
        }
    }

    /// The driver has switched the mode.
    pub fn choose(&self, writeback: bool) {
        let mut state = self.state();
        (state.knowledge, state.chosen) = (Knowledge::Told, true);
        self.writeback.store(writeback, Relaxed);
        self.cautious.store(false, Relaxed);
        self.save(&mut state);
    }

    /// A driver that cannot flush relies on every write being durable.
    pub fn negotiated(&self, features: u64) {
        let flushes = features & 1 << VIRTIO_BLK_F_FLUSH != 0;
        self.driver_flushes.store(flushes, Relaxed);
    }

    /// The mode outlasts a reset, because QEMU goes on showing it. Doubt does so only behind a
    /// frontend: without one, the next driver reads the mode from us.
    pub fn reset(&self) {
        self.driver_flushes.store(true, Relaxed);
        self.cautious.store(false, Relaxed);
        let mut state = self.state();
        if !state.frontend && state.knowledge == Knowledge::Doubted {
            state.knowledge = Knowledge::Open;
        }
    }

    pub fn frontend_changed(&self, present: bool) {
        let mut state = self.state();
        *state = State {
            chosen: state.chosen,
            frontend: present,
            ..State::default()
        };
    }

    /// Takes up the mode in `notes`, and keeps it there. `in_use` says that a driver is running.
    pub fn recall(&self, notes: &Notes, in_use: bool) {
        let mut state = self.state();
        if state.knowledge != Knowledge::Told {
            match notes.get(NOTE).as_deref() {
                Some("off") => {
                    (state.knowledge, state.chosen) = (Knowledge::Told, true);
                    self.writeback.store(false, Relaxed);
                }
                Some("on") => state.knowledge = Knowledge::Told,
                _ if in_use => state.knowledge = Knowledge::Doubted,
                _ => {}
            }
        }
        state.notes = Some(notes.clone());
        self.save(&mut state);
    }

    /// A queue is about to serve its first request.
    pub fn activate(&self, activation: &Activation) {
        let mut state = self.state();
        state.knowledge = match state.knowledge {
            Knowledge::Open | Knowledge::Assumed if activation.resumed => Knowledge::Doubted,
            Knowledge::Open if state.frontend && !state.shown && self.may_be_marked() => {
                Knowledge::Doubted
            }
            Knowledge::Open => Knowledge::Assumed,
            settled => settled,
        };
        state.driver_sees_mode = activation.features & 1 << VIRTIO_BLK_F_CONFIG_WCE != 0;
        let cautious = state.knowledge == Knowledge::Doubted && state.driver_sees_mode;
        self.cautious.store(cautious, Relaxed);
        self.save(&mut state);
    }

    fn is_durable(&self) -> bool {
        self.image.is_writable() && !self.image.is_in_memory()
    }

    fn may_be_marked(&self) -> bool {
        self.is_durable() && self.image.has_attribute(ATTRIBUTE).unwrap_or(true)
    }

    fn save(&self, state: &mut State) {
        let writeback = self.writeback.load(Relaxed);
        let cached = writeback && matches!(state.knowledge, Knowledge::Assumed | Knowledge::Told);
        if let Some(notes) = &state.notes {
            let mode = match (cached, !writeback && state.chosen) {
                (true, _) => "on",
                (_, true) => "off",
                _ => "unsure",
            };
            notes.set(NOTE, mode);
        }
        let settled = state.knowledge != Knowledge::Open || !writeback;
        if state.frontend && settled && self.is_durable() && state.marked != Some(!cached) {
            state.marked = Some(!cached);
            // Storage that takes no attributes counts as marked.
            let _ = self.image.set_attribute(ATTRIBUTE, !cached);
        }
    }
}
