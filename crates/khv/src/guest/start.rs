//! Starting a guest, in two steps: one that may wait for daemons, and one that holds the lock.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use khv_abi::FEATURE_WATCHDOG;
use khv_abi::ioctl::{Prepare, SetWatchdog, Start};
use khv_abi::traits::TRAIT_PAUSED;
use khv_client::{Context, Error, ErrorKind, Result, Slot, SlotState, State};

use super::digest::{self, Measure};
use super::handle::Guest;
use super::machine::{has_private_part, image_room};
use super::pause::check_pausable;
use super::pending::Search;
use super::record::Record;
use crate::board::Board;
use crate::boot::Memory;
use crate::boot::image::{Images, TREE_SIZE};

/// How long daemons get to attach before a start.
const PATIENCE: Duration = Duration::from_secs(15);

/// A guest whose images are open, and whose daemons have let go of its last run.
pub(crate) struct Prepared {
    starts: u64,
    /// None if those that `create` loaded are still current.
    images: Option<Images>,
}

impl Guest {
    /// Waits, for some seconds at most, for daemons that are attaching or being launched. Gives the
    /// process of one that is still not ready then.
    pub fn await_daemons(&self, board: &Board) -> Result<Option<u32>> {
        self.await_launches(board, State::is_active)
    }

    /// Like [`await_daemons`](Self::await_daemons), in any state but those that make it `too_late`.
    pub(crate) fn await_launches(
        &self,
        board: &Board,
        too_late: fn(State) -> bool,
    ) -> Result<Option<u32>> {
        // Whatever is wrong with the record, the start will say.
        let Ok(record) = board.record(self.number()) else {
            return Ok(None);
        };
        let mut guest = vec![self.number().to_string()];
        guest.extend(record.name.map(|name| name.to_string()));
        let began = Instant::now();
        loop {
            let status = self.status()?;
            if too_late(State::of(&status)) {
                return Ok(None);
            }
            let slots = Slot::all(&status);
            let attached: Vec<_> = slots.iter().filter_map(|slot| slot.pid).collect();
            let search = Search {
                guest: &guest,
                attached: &attached,
                after: record.creator,
            };
            let attaching = slots.iter().find(|slot| slot.state == SlotState::Attaching);
            let awaited = attaching
                .map(|slot| slot.pid.unwrap_or(0))
                .or_else(|| search.find());
            if awaited.is_none() || began.elapsed() > PATIENCE {
                return Ok(awaited);
            }
            self.changed(Some(Duration::from_millis(10)));
        }
    }

    /// Starts the guest, from fresh copies of its images if it has run or they have changed.
    pub fn start(&self, board: &Board) -> Result<()> {
        self.begin(board, false)
    }

    /// Like [`start`](Self::start), but it is [paused](Self::pause) at its first instruction.
    pub fn start_paused(&self, board: &Board) -> Result<()> {
        self.begin(board, true)
    }

    fn begin(&self, board: &Board, paused: bool) -> Result<()> {
        let started = self
            .prepare(board)
            .and_then(|it| self.serve_functions(board).map(|()| it))
            .and_then(|it| self.launch(board, it, paused));
        started.context(|| format!("cannot start guest {}", self.number()))
    }

    /// Waits until the daemons have finished the last run's I/O, and empties the slots that have
    /// none. No lock is held meanwhile, so that a stuck daemon holds up no other command.
    pub(crate) fn settle(&self, board: &Board) -> Result<()> {
        board
            .ask(Prepare {
                guest: self.number(),
                ..Default::default()
            })
            .map(drop)
    }

    pub(crate) fn prepare(&self, board: &Board) -> Result<Prepared> {
        let (_, status) = self.pin()?;
        if State::of(&status) == State::Running {
            return Err(Error::new(ErrorKind::State, "it is already running")
                .remedy(format!("to restart it, `khv stop {}` first", self.number())));
        }
        let Record { boot, loaded, .. } = board.record(self.number())?;
        let mut images = None;
        // A cluster that was full has left holes in the images, and such memory starts over.
        let is_whole = status.cluster == 0 || self.backing().is_some_and(|it| it.ballooned == 0);
        if status.starts != 0 || !is_whole || !loaded.is_some_and(|it| it.is_current(&boot)) {
            boot.check_whole()?;
            images = Some(Images::open(&boot, image_room(&status))?);
        }
        self.settle(board)?;
        Ok(Prepared {
            starts: status.starts,
            images,
        })
    }

    pub(crate) fn launch(&self, board: &Board, prepared: Prepared, paused: bool) -> Result<()> {
        let (_lock, status) = self.lock()?;
        if paused {
            check_pausable(board, &status)?;
        }
        let mut record = board.record(self.number())?;
        let (room, in_place) = (image_room(&status), record.loaded.take());
        let loaded = match (prepared.images, in_place) {
            (Some(images), in_place) if status.starts == prepared.starts => {
                if in_place.is_some() {
                    // Should this command die now, the record must not vouch for half an image.
                    board.store(self.number(), &record)?;
                }
                // The firmware has zeroed a sealed guest that has run. Old images would be measured.
                if has_private_part(&status) && (status.starts == 0 || status.sealed == 0) {
                    Memory::writable(self.file(), room)?.zero(0, room);
                }
                let mut loaded = images.load(self.file(), status.memory_base)?;
                if record.files.is_some() {
                    self.look_for_drivers(&status, &mut loaded)?;
                }
                if !loaded.is_current(&record.boot) {
                    return Err(Error::new(
                        ErrorKind::Busy,
                        "its kernel or initrd changed while it was being loaded",
                    )
                    .remedy("try again"));
                }
                loaded
            }
            (None, Some(loaded)) if status.starts == 0 => loaded,
            _ => {
                return Err(Error::new(
                    ErrorKind::State,
                    "it is already running, or another command has just started it",
                )
                .remedy("`khv list` shows its state"));
            }
        };

        let entry = loaded.entry;
        record.loaded = Some(loaded);
        board.store(self.number(), &record)?;

        let mut machine = record.machine(board, self.number(), &status)?;
        // The root's randomness is no secret from the root, and would change the digest.
        if !has_private_part(&status) {
            machine.seed = seed();
        }
        let (tree, offset) = (machine.tree().flatten()?, room - TREE_SIZE);
        if let Some(wanted) = record.boot.digest.as_ref().filter(|_| status.sealed != 0) {
            let found =
                Measure::new(board, self.file(), &status, &record)?.finish(tree.clone(), &record);
            digest::require(&found, wanted, &status)?;
        }
        let memory = Memory::writable(self.file(), room)?;
        if has_private_part(&status) {
            memory.zero(offset, TREE_SIZE);
        }
        memory.bytes(offset, TREE_SIZE).copy_from(&tree);
        drop(memory);
        if record.watchdog.is_some() || board.has(FEATURE_WATCHDOG) {
            board.require(FEATURE_WATCHDOG)?;
            board.ask(SetWatchdog {
                guest: self.number(),
                milliseconds: record.watchdog_milliseconds(),
                ..Default::default()
            })?;
        }
        board
            .ask(Start {
                guest: self.number(),
                flags: record.traits(board)? | if paused { TRAIT_PAUSED } else { 0 },
                entry,
                argument: status.memory_base + offset,
                ..Default::default()
            })
            .map(drop)
    }
}

/// None while the root has too little entropy itself, which on a quiet board can last for ever.
fn seed() -> Option<[u8; 32]> {
    let mut random = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open("/dev/random")
        .ok()?;
    let mut seed = [0; 32];
    random.read_exact(&mut seed).ok().map(|()| seed)
}
