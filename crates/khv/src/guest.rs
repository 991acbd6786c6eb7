//! `/dev/khvN`: one guest's state, slots, counters and log.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use khv_abi::ioctl::{self, MAP_LOG, Status};
use khv_abi::pages::{LOG_CHUNK, LOG_SIZE, SLOT_EMPTY, SLOT_UART};
use rustix::event::PollFlags;
use serde::Serialize;

use crate::sys::{self, GuestPageMap, Lock, Mapping};
use crate::{Context, Error, Result, board, virtio};

/// Why a guest runs no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stopped {
    /// It powered off.
    PowerOff,
    /// It asked to be rebooted.
    Reboot,
    /// It panicked, or took a trap that it could not handle.
    Crash,
    /// The root stopped it.
    Forced,
}

/// Where a guest is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Its creator is still loading it.
    Creating,
    /// It has never run.
    Created,
    /// It runs.
    Running,
    /// Its harts are on their way out.
    Stopping,
    /// It ran, and can be started again.
    Stopped(Stopped),
    /// It is gone.
    Destroyed,
}

impl State {
    pub(crate) fn new(state: u32, reason: u32) -> Self {
        match state {
            khv_abi::STATE_CREATING => Self::Creating,
            khv_abi::STATE_CREATED => Self::Created,
            khv_abi::STATE_RUNNING => Self::Running,
            khv_abi::STATE_STOPPING => Self::Stopping,
            khv_abi::STATE_STOPPED => Self::Stopped(match reason {
                khv_abi::STOP_POWER_OFF => Stopped::PowerOff,
                khv_abi::STOP_REBOOT => Stopped::Reboot,
                khv_abi::STOP_FORCED => Stopped::Forced,
                _ => Stopped::Crash,
            }),
            _ => Self::Destroyed,
        }
    }

    /// The state in a status.
    pub fn of(status: &Status) -> Self {
        Self::new(status.state, status.stop_reason)
    }

    /// One word for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Created => "created",
            Self::Running => "running",
            Self::Stopping => "stopping",
            Self::Stopped(_) => "stopped",
            Self::Destroyed => "destroyed",
        }
    }

    /// Whether the guest has harts in it.
    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Stopping)
    }
}

/// Completes "guest 1 ...".
impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Creating | Self::Created => "has not been started",
            Self::Running => "is still running",
            Self::Stopping => "is stopping",
            Self::Stopped(Stopped::PowerOff) => "powered off",
            Self::Stopped(Stopped::Reboot) => "asked for a reboot",
            Self::Stopped(Stopped::Crash) => "crashed",
            Self::Stopped(Stopped::Forced) => "was stopped by force",
            Self::Destroyed => "was destroyed",
        })
    }
}

/// A guest's totals since it was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters {
    /// Accesses to the device window.
    pub traps: u64,
    /// Times the root was interrupted for one of its devices.
    pub doorbells: u64,
    /// Interrupts that the root injected.
    pub interrupts: u64,
    /// Accesses that waited for a daemon.
    pub sync_accesses: u64,
    /// Those that no daemon answered in time.
    pub sync_timeouts: u64,
    /// Accesses by its own devices that an IOMMU or IOPMP has blocked, unless they came too fast.
    pub dma_faults: u64,
    /// For a VM guest: exits to the hypervisor, since its last start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exits: Option<u64>,
}

/// A slot that holds a device, or that a daemon has taken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Slot {
    /// Its number.
    pub slot: u32,
    /// Such as `block` or `uart`.
    #[serde(rename = "type")]
    pub kind: String,
    /// What its daemon calls the device.
    pub identity: String,
    /// `attaching`, `ready`, or `no-daemon`.
    pub state: &'static str,
    /// The daemon's process.
    pub pid: Option<u32>,
    /// Writes to QueueNotify.
    pub notifies: u64,
    /// Interrupts injected.
    pub interrupts: u64,
}

impl Slot {
    /// The slots of a status that are in use.
    pub fn all(status: &Status) -> Vec<Self> {
        let slots = (0..).zip(&status.slots);
        let used = slots.filter(|(_, info)| info.kind != SLOT_EMPTY || info.held != 0);
        used.map(|(slot, info)| Self {
            slot,
            kind: match (info.kind, info.device_id) {
                (SLOT_EMPTY, _) => "-".into(),
                (SLOT_UART, _) => "uart".into(),
                (_, id) => virtio::name(id),
            },
            identity: sys::text(&info.identity),
            state: match (info.held, info.kind) {
                (0, _) => "no-daemon",
                (_, SLOT_EMPTY) => "attaching",
                _ => "ready",
            },
            pid: (info.pid != 0).then_some(info.pid),
            notifies: info.notifies,
            interrupts: info.interrupts,
        })
        .collect()
    }
}

/// One guest. It never comes to stand for a later guest with the same number.
#[derive(Debug)]
pub struct Guest {
    number: u32,
    pub(crate) file: File,
}

impl Guest {
    pub(crate) fn open(number: u32) -> Result<Option<Self>> {
        let path = format!("/dev/khv{number}");
        match File::options().read(true).write(true).open(&path) {
            Ok(file) => Ok(Some(Self { number, file })),
            Err(error) if is_gone(&error) => Ok(None),
            Err(error) => Err(board::open_failed(&path, error)),
        }
    }

    /// Another handle, for another thread: each has its own lock, and its own news of changes.
    pub fn reopen(&self) -> Result<Self> {
        let other = Self::open(self.number)?;
        // If this guest exists still, it did when the other handle was opened.
        match (other, self.state()?) {
            (None, _) | (_, State::Destroyed) => Err(self.gone()),
            (Some(other), _) => Ok(other),
        }
    }

    fn gone(&self) -> Error {
        Error::new(format!("guest {} has just been destroyed", self.number))
    }

    /// From 1 to 16.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Everything that the module knows of it. All zeros once it is destroyed.
    pub fn status(&self) -> Result<Status> {
        let mut status = Status::default();
        match ioctl::call(&self.file, &mut status) {
            Err(error) if is_gone(&error) || self.is_hung_up() => Ok(Status::default()),
            outcome => outcome
                .map(|()| status)
                .context(|| format!("cannot query guest {}", self.number)),
        }
    }

    fn is_hung_up(&self) -> bool {
        sys::poll_one(self, Some(Duration::ZERO)).is_ok_and(|got| got.contains(PollFlags::HUP))
    }

    /// Where it is in its life.
    pub fn state(&self) -> Result<State> {
        Ok(State::of(&self.status()?))
    }

    /// Sleeps until the state or a slot's holder differs from the last [`status`](Self::status),
    /// for `timeout` at most.
    pub fn changed(&self, timeout: Option<Duration>) -> Result<()> {
        Ok(sys::poll_one(self, timeout).map(drop)?)
    }

    /// Waits until it does not run, or until `timeout` is over, and gives its state then.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<State> {
        let began = Instant::now();
        loop {
            let state = self.state()?;
            let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
            if !state.is_active() || left == Some(Duration::ZERO) {
                return Ok(state);
            }
            self.changed(left)?;
        }
    }

    /// Keeps every other command away from the guest.
    pub(crate) fn lock(&self) -> Result<(Lock<'_>, Status)> {
        self.held_by(Lock::exclusive(&self.file)?)
    }

    /// Keeps the guest from being destroyed, after which its mappings would raise SIGBUS.
    pub(crate) fn pin(&self) -> Result<(Lock<'_>, Status)> {
        self.held_by(Lock::shared(&self.file)?)
    }

    fn held_by<'a>(&self, lock: Lock<'a>) -> Result<(Lock<'a>, Status)> {
        let status = self.status()?;
        match State::of(&status) {
            // The creator holds the lock until it commits, so this one has died.
            State::Destroyed | State::Creating => Err(self.gone()),
            _ => Ok((lock, status)),
        }
    }

    /// Its totals.
    pub fn counters(&self) -> Result<Counters> {
        let _pinned = self.pin()?;
        let map = GuestPageMap::new(&self.file).context(|| "cannot map the guest's counters")?;
        let page = map.page();
        Ok(Counters {
            traps: page.traps.load(Ordering::Relaxed),
            doorbells: page.doorbells.load(Ordering::Relaxed),
            interrupts: page.interrupts.load(Ordering::Relaxed),
            sync_accesses: page.sync_accesses.load(Ordering::Relaxed),
            sync_timeouts: page.sync_timeouts.load(Ordering::Relaxed),
            dma_faults: page.dma_faults.load(Ordering::Relaxed),
            exits: self.backing().map(|backing| backing.exits),
        })
    }

    /// Reads its log from the oldest byte that the ring still holds.
    pub fn log(&self) -> LogReader<'_> {
        LogReader {
            guest: self,
            position: 0,
        }
    }
}

/// Readable when [`Guest::changed`] would return.
impl AsFd for Guest {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn is_gone(error: &std::io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
        || matches!(error.raw_os_error(), Some(libc::ENODEV | libc::ENXIO))
}

/// Follows what a guest writes to its SBI console.
#[derive(Debug)]
pub struct LogReader<'a> {
    guest: &'a Guest,
    position: u64,
}

impl LogReader<'_> {
    /// The bytes written since the last call, after how many were overwritten unread.
    pub fn read(&mut self) -> Result<(u64, Vec<u8>)> {
        let file = &self.guest.file;
        // Mapped only for the moment: a mapping would keep a destroyed guest's pages from reuse.
        let _pinned = self.guest.pin()?;
        let map = GuestPageMap::new(file).context(|| "cannot map the guest's log")?;
        let head = || {
            // Pairs with the firmware's unlock: bytes of a later chunk show in a later head.
            fence(Ordering::Acquire);
            let head = map.page().log_head.load(Ordering::Relaxed);
            // Pairs with the firmware's release of `log_head` after the bytes.
            fence(Ordering::Acquire);
            head
        };
        let end = head();
        let start = self.position.min(end).max(end.saturating_sub(LOG_SIZE));
        let mut bytes = vec![0; (end - start) as usize];
        if !bytes.is_empty() {
            let ring = Mapping::read_only(file, MAP_LOG, LOG_SIZE)?;
            let before_wrap = (LOG_SIZE - start % LOG_SIZE).min(end - start);
            let (first, second) = bytes.split_at_mut(before_wrap as usize);
            ring.read((start % LOG_SIZE) as usize, first);
            ring.read(0, second);
        }
        let intact = (head() + LOG_CHUNK)
            .saturating_sub(LOG_SIZE)
            .clamp(start, end);
        bytes.drain(..(intact - start) as usize);
        let lost = intact.saturating_sub(self.position);
        self.position = end;
        Ok((lost, bytes))
    }
}
