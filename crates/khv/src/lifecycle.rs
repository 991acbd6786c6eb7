//! Create, start, stop, resize and destroy.
//!
//! Each step that changes a guest holds the lock on its device node, and ends in one ioctl that the
//! module carries out whole or not at all. A command can therefore be killed at any point.

use std::path::Path;
use std::time::{Duration, Instant};

use khv_abi::ioctl::{
    self, CREATE_FIXED_BASE, CREATE_SEALED, Create, Destroy, Prepare, Resize, STOP_FLAG_FORCE,
    Start, Status, Stop,
};
use khv_abi::pages::{MIRROR_STRIDE, MIRRORS, SLOT_EMPTY, SLOT_UART};
use khv_abi::refusal::REFUSED_GUEST_LINGERS;
use khv_units::Time;
use rustix::process::{Pid, PidfdFlags};

use crate::cmdline::CommandLine;
use crate::cpu::{Cpus, ROOT_TREE};
use crate::image::{Images, Loaded, TREE_SIZE};
use crate::passthrough::Device;
use crate::spec::check_limits;
use crate::sys::{self, Lock};
use crate::tree::Machine;
use crate::{
    Board, Context, Error, Guest, GuestRef, Record, Result, Spec, State, names, pending, refusal,
};

/// How long daemons get to attach before a start, and to leave after a destroy.
const DAEMON_PATIENCE: Duration = Duration::from_secs(15);
/// A guest that listens to its power button claims the interrupt well within this.
const BUTTON_PATIENCE: Duration = Duration::from_secs(2);

/// Why [`Guest::stop`] had to use force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forced {
    /// The guest has no driver for the power button.
    Deaf,
    /// It was still running after this long.
    TimedOut(Duration),
}

/// Completes "guest 1 ...".
impl std::fmt::Display for Forced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Deaf => f.write_str("does not listen to its power button")?,
            Self::TimedOut(time) => write!(f, "did not power off within {}", Time(*time))?,
        }
        f.write_str(", and was stopped by force")
    }
}

impl Board {
    /// Makes a guest, and loads its images. On failure nothing has changed.
    pub fn create(&self, spec: &Spec) -> Result<Guest> {
        // Until the commit, closing this file undoes the creation.
        let made = Self::open().and_then(|board| board.create_on_own_file(spec));
        made.context(|| match (spec.number, &spec.name) {
            (Some(number), _) => format!("cannot create guest {number}"),
            (None, Some(name)) => format!("cannot create guest {name}"),
            (None, None) => "cannot create the guest".into(),
        })
    }

    fn create_on_own_file(&self, spec: &Spec) -> Result<Guest> {
        let images = spec.validate().map_err(|mut problems| problems.remove(0))?;
        let wanted_base = images.wanted_base().filter(|_| spec.cluster.is_none());
        let spec = Spec {
            memory_base: spec.memory_base.or(wanted_base),
            ..spec.clone()
        };
        let devices = spec.devices.iter().map(|name| Device::find(name));
        let devices = devices.collect::<Result<Vec<_>>>()?;
        let cpus = Cpus::read(Path::new(ROOT_TREE), self.usable_harts()?)?;
        let mut record = Record {
            name: spec.name.clone(),
            boot: spec.boot.absolute()?,
            on_reboot: spec.on_reboot,
            on_crash: spec.on_crash,
            owned: Vec::new(),
            cpus: if spec.cluster.is_some() {
                cpus.in_vm()
            } else {
                cpus
            },
            creator: std::process::id(),
            loaded: None,
        };

        let _names = Lock::exclusive(&self.file)?;
        self.check_name(&spec)?;
        let created = self.reserve(&spec)?;
        let guest = Guest::open(created.guest)?.ok_or_else(|| {
            Error::new(format!("/dev/khv{} did not appear", created.guest))
                .remedy("mount devtmpfs on /dev")
        })?;
        let lock = Lock::exclusive(&guest.file)?;
        for device in devices {
            let owned = self.pass_through(guest.number(), device, spec.trusted)?;
            record.owned.push(owned);
        }
        record.loaded = Some(images.load(&guest.file, created.memory_base)?);
        names::link(guest.number(), record.name.as_ref())?;
        self.commit(guest.number(), &record).inspect_err(|_| {
            let _ = names::link(guest.number(), None);
        })?;
        drop(lock);
        Ok(guest)
    }

    pub(crate) fn check_name(&self, spec: &Spec) -> Result<()> {
        let Some(name) = &spec.name else {
            return Ok(());
        };
        match self.find(&GuestRef::Name(name.clone()))? {
            Some(other) => Err(Error::new(format!(
                "guest {} is already named {name}",
                other.number()
            ))
            .remedy(format!("pick another name, or `khv destroy {name}` first"))),
            None => Ok(()),
        }
    }

    fn reserve(&self, spec: &Spec) -> Result<Create> {
        let cluster = spec
            .cluster
            .as_ref()
            .map(|name| self.cluster(name))
            .transpose()?;
        let began = Instant::now();
        loop {
            let mut request = Create {
                guest: spec.number.unwrap_or(0),
                flags: spec.memory_base.map_or(0, |_| CREATE_FIXED_BASE)
                    | if spec.sealed { CREATE_SEALED } else { 0 },
                shared_size: spec.shared_size(),
                min_harts: spec.harts,
                max_harts: spec.max_harts.unwrap_or(spec.harts),
                hart_ids: spec.hart_ids,
                memory_base: spec.memory_base.unwrap_or(0),
                memory_size: spec.memory,
                cluster: cluster.as_ref().map_or(0, |cluster| cluster.number),
                min_memory: spec.min_memory.unwrap_or(0),
                ..Default::default()
            };
            let Err(error) = ioctl::call(&self.file, &mut request) else {
                return Ok(request);
            };
            // The last guest's daemons may be on their way out.
            if request.refusal.reason != REFUSED_GUEST_LINGERS || began.elapsed().as_secs() >= 5 {
                return Err(
                    refusal::explain(self, request.refusal, Some(spec)).unwrap_or(error.into())
                );
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

/// The memory that holds the images and the tree: what is not shared, if the guest is sealed.
fn image_room(status: &Status) -> u64 {
    status.memory_size
        - if status.sealed != 0 {
            status.shared_size
        } else {
            0
        }
}

impl Guest {
    fn failed(&self, verb: &str) -> impl FnOnce() -> String {
        move || format!("cannot {verb} guest {}", self.number())
    }

    /// Waits, for some seconds at most, for daemons that are attaching or being launched. Gives the
    /// process of one that is still not ready then.
    pub fn await_daemons(&self, board: &Board) -> Result<Option<u32>> {
        // Whatever is wrong with the record, the start will say.
        let Ok(record) = board.record(self.number()) else {
            return Ok(None);
        };
        let mut guest = vec![self.number().to_string()];
        guest.extend(record.name.map(|name| name.to_string()));
        let began = Instant::now();
        loop {
            let status = self.status()?;
            let held = || status.slots.iter().filter(|slot| slot.held != 0);
            let attached: Vec<_> = held().map(|slot| slot.pid).collect();
            let search = pending::Search {
                guest: &guest,
                attached: &attached,
                after: record.creator,
            };
            let unready = held()
                .find(|slot| slot.kind == SLOT_EMPTY)
                .map(|slot| slot.pid);
            let awaited = unready.or_else(|| search.find());
            if awaited.is_none()
                || State::of(&status).is_active()
                || began.elapsed() > DAEMON_PATIENCE
            {
                return Ok(awaited.filter(|_| began.elapsed() > DAEMON_PATIENCE));
            }
            self.changed(Some(Duration::from_millis(10)))?;
        }
    }

    /// Starts the guest, from fresh copies of its images if it has run or they have changed.
    pub fn start(&self, board: &Board) -> Result<()> {
        self.try_start(board).context(self.failed("start"))
    }

    fn try_start(&self, board: &Board) -> Result<()> {
        let (_lock, status) = self.lock()?;
        if State::of(&status) == State::Running {
            return Err(Error::new("it is already running")
                .remedy(format!("to restart it, `khv stop {}` first", self.number())));
        }
        let mut record = board.record(self.number())?;
        let fresh = record.loaded.take().filter(|_| status.starts == 0);
        let had_fresh = fresh.is_some();
        let in_place = fresh.filter(|loaded| loaded.is_current(&record.boot));
        let images = match in_place {
            Some(loaded) => Ok(loaded),
            None => Err(Images::open(&record.boot, image_room(&status))?),
        };

        let mut prepare = Prepare {
            guest: self.number(),
            ..Default::default()
        };
        let outcome = ioctl::call(&board.file, &mut prepare);
        board.check(outcome, prepare.refusal)?;
        let loaded = match images {
            Ok(in_place) => in_place,
            Err(images) => {
                if had_fresh {
                    // Should this command die now, the record must not vouch for half an image.
                    board.commit(self.number(), &record)?;
                }
                images.load(&self.file, status.memory_base)?
            }
        };

        // Preparing has emptied the slots that have no daemon.
        let status = self.status()?;
        let tree = self.machine(&status, &record, &loaded)?.flatten()?;
        let offset = image_room(&status) - TREE_SIZE;
        sys::fill_memory(&self.file, offset, tree.len() as u64, |bytes| {
            bytes.copy_from_slice(&tree);
            Ok(())
        })?;
        let mut start = Start {
            guest: self.number(),
            entry: loaded.entry,
            argument: status.memory_base + offset,
            ..Default::default()
        };
        let outcome = ioctl::call(&board.file, &mut start);
        board.check(outcome, start.refusal)
    }

    fn machine<'a>(
        &self,
        status: &Status,
        record: &'a Record,
        loaded: &Loaded,
    ) -> Result<Machine<'a>> {
        let mut seed = [0; 32];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
        let uarts = (0..)
            .zip(&status.slots)
            .filter(|(_, slot)| slot.kind == SLOT_UART);
        // Linux completes each claim before the next, which the mirror needs. The firmware must be
        // able to write the mirror back, if Linux can map it uncached.
        let has = |name| record.cpus.extensions.iter().any(|it| it == name);
        let mirrored = loaded.linux
            && (status.sealed, status.cluster) == (0, 0)
            && (has("zicbom") || !has("svpbmt"));
        let mirror = status.window_base + MIRRORS + u64::from(self.number() - 1) * MIRROR_STRIDE;
        Ok(Machine {
            model: match &record.name {
                Some(name) => format!("KHV guest {} ({name})", self.number()),
                None => format!("KHV guest {}", self.number()),
            },
            cpus: &record.cpus,
            memory: status.memory_base..status.memory_base + status.memory_size,
            window: status.window_base,
            mirror: mirrored.then_some(mirror),
            uarts: uarts.fold(0, |mask, (slot, _): (u16, _)| mask | 1 << slot),
            command_line: CommandLine::new(&record.boot.append, status.min_harts)?,
            initrd: loaded.initrd.clone(),
            // The root's randomness is no secret from the root, and would change the digest.
            seed: (status.sealed == 0).then_some(seed),
            shared: status.memory_size - image_room(status),
            owned: &record.owned,
        })
    }

    /// Asks to stop, with these `STOP_FLAG`s. Given `run`, a later run is left alone.
    fn request_stop(&self, board: &Board, flags: u32, run: Option<u64>) -> Result<()> {
        let (_lock, status) = self.lock().context(self.failed("stop"))?;
        if run.is_some_and(|run| run != status.starts) {
            return Ok(());
        }
        let mut request = Stop {
            guest: self.number(),
            flags,
            ..Default::default()
        };
        let outcome = ioctl::call(&board.file, &mut request);
        board
            .check(outcome, request.refusal)
            .context(self.failed("stop"))
    }

    /// Takes the guest's harts away at once.
    pub fn force_stop(&self, board: &Board) -> Result<()> {
        self.request_stop(board, STOP_FLAG_FORCE, None)
    }

    /// Presses the power button, and forces the guest if it has not stopped after `timeout`.
    pub fn stop(&self, board: &Board, timeout: Duration) -> Result<Option<Forced>> {
        let status = self.status()?;
        if !State::of(&status).is_active() {
            return Ok(None);
        }
        let traps = self.counters()?.traps;
        self.request_stop(board, 0, Some(status.starts))?;

        // No lock is held while waiting, so that `stop --force` and `destroy` can cut this short.
        let first = timeout.min(BUTTON_PATIENCE);
        if !self.wait(Some(first))?.is_active() {
            return Ok(None);
        }
        // Claiming an interrupt is a trap. Without one, nothing in the guest has heard the button.
        let outcome = if first < timeout && self.counters()?.traps == traps {
            Forced::Deaf
        } else if self.wait(Some(timeout - first))?.is_active() {
            Forced::TimedOut(timeout)
        } else {
            return Ok(None);
        };
        self.request_stop(board, STOP_FLAG_FORCE, Some(status.starts))?;
        Ok(Some(outcome))
    }

    /// Changes the guest's minimum and maximum of harts. One that is not given moves only as far as
    /// the other pushes it.
    pub fn resize(&self, board: &Board, min: Option<u32>, max: Option<u32>) -> Result<()> {
        let resize = || {
            let (_lock, status) = self.lock()?;
            let min_harts = min.unwrap_or(status.min_harts.min(max.unwrap_or(u32::MAX)));
            let max_harts = max.unwrap_or(status.max_harts.max(min_harts));
            check_limits(min_harts, max_harts)?;
            let mut request = Resize {
                guest: self.number(),
                min_harts,
                max_harts,
                ..Default::default()
            };
            let outcome = ioctl::call(&board.file, &mut request);
            board.check(outcome, request.refusal)
        };
        resize().context(self.failed("resize"))
    }

    /// Stops the guest by force, gives back its harts and memory, and waits for its daemons to end.
    /// Gives those that have not; its memory returns to the pool when they do.
    pub fn destroy(self, board: &Board) -> Result<Vec<u32>> {
        let number = self.number();
        let (lock, status) = self.lock().context(self.failed("destroy"))?;
        let pids = status
            .slots
            .iter()
            .map(|slot| slot.pid)
            .filter(|&pid| pid != std::process::id());
        let daemons: Vec<_> = pids
            .filter_map(|pid| {
                let handle =
                    rustix::process::pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty());
                Some((pid, handle.ok()?))
            })
            .collect();

        // No new guest can take the number until its link is gone. Should this command die before
        // that, the link leads nowhere, and the next guest with that number or name removes it.
        let names = Lock::exclusive(&board.file)?;
        let mut request = Destroy {
            guest: number,
            ..Default::default()
        };
        let outcome = ioctl::call(&board.file, &mut request);
        board
            .check(outcome, request.refusal)
            .context(self.failed("destroy"))?;
        names::link(number, None)?;
        drop((names, lock));
        drop(self);

        // Whoever comes next expects their disks unlocked.
        let deadline = Instant::now() + DAEMON_PATIENCE;
        let lives = |(_, handle): &(u32, _)| {
            let left = deadline.saturating_duration_since(Instant::now());
            sys::poll_one(handle, Some(left)).is_ok_and(|got| got.is_empty())
        };
        Ok(daemons
            .into_iter()
            .filter(lives)
            .map(|(pid, _)| pid)
            .collect())
    }
}
