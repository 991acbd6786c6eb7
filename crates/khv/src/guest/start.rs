//! Starting a guest, in two steps: one that may wait for daemons, and one that holds the lock.

use std::time::{Duration, Instant};

use khv_abi::FEATURE_WIDE_PLIC;
use khv_abi::ioctl::{Prepare, Start, Status};
use khv_abi::pages::{MIRROR_STRIDE, MIRRORS};
use khv_abi::window::{SOURCE_LAST, SOURCE_LAST_NARROW};
use khv_client::{Context, Error, ErrorKind, Result, Slot, SlotKind, SlotState, State, sys};

use super::handle::Guest;
use super::pending::Search;
use super::record::Record;
use crate::board::Board;
use crate::boot::Memory;
use crate::boot::cmdline::CommandLine;
use crate::boot::image::{Images, Loaded, TREE_SIZE};
use crate::boot::tree::Machine;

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
        // Whatever is wrong with the record, the start will say.
        let Ok(record) = board.record(self.number()) else {
            return Ok(None);
        };
        let mut guest = vec![self.number().to_string()];
        guest.extend(record.name.map(|name| name.to_string()));
        let began = Instant::now();
        loop {
            let status = self.status()?;
            if State::of(&status).is_active() {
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
        let started = self.prepare(board).and_then(|it| self.launch(board, it));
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

    pub(crate) fn launch(&self, board: &Board, prepared: Prepared) -> Result<()> {
        let (_lock, status) = self.lock()?;
        let mut record = board.record(self.number())?;
        let in_place = record.loaded.take();
        let loaded = match (prepared.images, in_place) {
            (Some(images), in_place) if status.starts == prepared.starts => {
                if in_place.is_some() {
                    // Should this command die now, the record must not vouch for half an image.
                    board.store(self.number(), &record)?;
                }
                let loaded = images.load(self.file(), status.memory_base)?;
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

        let tree = self.machine(board, &status, &record, &loaded)?.flatten()?;
        let (room, offset) = (image_room(&status), image_room(&status) - TREE_SIZE);
        Memory::writable(self.file(), room)?
            .bytes(offset, TREE_SIZE)
            .copy_from(&tree);
        let (entry, argument) = (loaded.entry, status.memory_base + offset);
        board
            .ask(Start {
                guest: self.number(),
                entry,
                argument,
                ..Default::default()
            })
            .map(drop)
    }

    fn machine<'a>(
        &self,
        board: &Board,
        status: &Status,
        record: &'a Record,
        loaded: &Loaded,
    ) -> Result<Machine<'a>> {
        let mut seed = [0; 32];
        sys::random(&mut seed)?;
        let uarts = Slot::all(status)
            .into_iter()
            .filter(|it| it.kind == SlotKind::Uart);
        // Linux completes each claim before the next, which the mirror needs. The firmware must be
        // able to write the mirror back, if Linux can map it uncached.
        let mirrored = loaded.linux
            && (status.sealed, status.cluster) == (0, 0)
            && (record.cpus.has("zicbom") || !record.cpus.has("svpbmt"));
        let mirror = status.window_base + MIRRORS + u64::from(self.number() - 1) * MIRROR_STRIDE;
        Ok(Machine {
            model: format!("KHV {}", board.title(self.number())),
            cpus: &record.cpus,
            memory: status.memory_base..status.memory_base + status.memory_size,
            window: status.window_base,
            mirror: mirrored.then_some(mirror),
            sources: if board.has(FEATURE_WIDE_PLIC) {
                SOURCE_LAST
            } else {
                SOURCE_LAST_NARROW
            },
            uarts: uarts.fold(0, |mask, it| mask | 1 << it.slot),
            command_line: CommandLine::new(&record.boot.append, status.min_harts)?,
            initrd: loaded.initrd.clone(),
            // The root's randomness is no secret from the root, and would change the digest.
            seed: (status.sealed == 0).then_some(seed),
            shared: status.memory_size - image_room(status),
            owned: &record.owned,
        })
    }
}

/// The memory that holds the images and the tree: what is not shared, if the guest is sealed.
fn image_room(status: &Status) -> u64 {
    match status.sealed {
        0 => status.memory_size,
        _ => status.memory_size - status.shared_size,
    }
}
