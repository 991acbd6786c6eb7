//! The instants of earlier backups, what has changed since each, and when that cannot be trusted.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use khv_client::backup::{Checkpoint, GRAIN, LARGEST_DISK, Started, Token};
use khv_client::{Error, ErrorKind, Result, sys};
use khv_transport::Activation;
use khv_units::Size;

use super::attribute;
use super::bits::Bits;
use super::door::{Door, Watch};
use super::gate::Gate;
use super::instant::Instant;
use super::source::Source;
use super::writers::Writers;

/// One more displaces a checkpoint that has been replaced, or else the oldest.
const MOST_CHECKPOINTS: usize = 8;
/// Disks of over 4 TiB get larger grains, so that a set of them takes 8 MiB at most.
const MOST_GRAINS: u64 = 1 << 26;

/// A disk's state for backups.
#[derive(Default)]
pub(crate) struct Backups {
    pub(super) door: Arc<Door>,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// The oldest is first.
    entries: Vec<Entry>,
    /// Its `changes` are those since the last instant, which no entry has yet.
    watch: Watch,
    /// Why there are no older entries.
    lost: Option<&'static str>,
    has_lock: bool,
    writers: Option<Writers>,
}

struct Entry {
    checkpoint: Checkpoint,
    changes: Arc<Bits>,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// Its backup is running.
    Pending,
    Kept,
    /// It is of use only if the backup that replaces it was never put in its place.
    Replaced,
}

fn no_changes(size: u64) -> Arc<Bits> {
    Arc::new(Bits::new(size, GRAIN, MOST_GRAINS))
}

/// Whether the checkpoints go from one daemon to the next.
fn keeps_record(source: &Source) -> bool {
    source.image().is_writable() && source.size <= LARGEST_DISK
}

impl Backups {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn gate(&self, activation: &Activation) -> Gate {
        Gate::new(self.door.clone(), activation)
    }

    /// Takes up what the lock's last holder has left. No queue may have run since we took the lock.
    pub fn resume(&self, source: &Source) {
        let mut ledger = self.ledger();
        // The attribute's stamp covers the time without the lock.
        ledger.writers.as_mut().map(Writers::take_any);
        let found = match keeps_record(source) {
            true => attribute::take(source),
            false => Err("a read-only disk keeps no record from one daemon to the next"),
        };
        (ledger.has_lock, ledger.lost) = (true, found.as_ref().err().copied());
        for (checkpoint, runs) in found.into_iter().flatten().take(MOST_CHECKPOINTS) {
            let (changes, standing) = (no_changes(source.size), Standing::Kept);
            runs.into_iter().for_each(|run| changes.add(run));
            ledger.entries.push(Entry {
                checkpoint,
                changes,
                standing,
            });
        }
        ledger.watch.changes = (!ledger.entries.is_empty()).then(|| no_changes(source.size));
        self.door.set_watch(ledger.watch.clone());
    }

    /// Leaves the checkpoints to the lock's next holder. The queues must have stopped, and the
    /// image must have been flushed.
    pub fn suspend(&self, source: &Source) {
        let mut ledger = self.verified(source);
        if keeps_record(source) && !source.flushes.has_failed() {
            ledger.settle(source.size);
            let kept = (ledger.entries.iter()).filter(|it| it.standing == Standing::Kept);
            let kept = Vec::from_iter(kept.map(|it| (&it.checkpoint, &*it.changes)));
            if !kept.is_empty()
                && let Err(error) = attribute::leave(source, &kept)
            {
                let path = source.image().path().display();
                tracing::info!("the next backup of {path} will be a full one: {error}");
            }
        }
        ledger.has_lock = false;
        self.forget(&mut ledger, "its daemon has let go of the image");
    }

    /// From now on, notices other programs that write to the disk's files.
    pub fn watch_writers(&self, source: &Source) -> nix::Result<()> {
        self.ledger().writers = Some(Writers::watch(source)?);
        Ok(())
    }

    /// Drops the checkpoints if they can no longer be trusted.
    pub fn verify(&self, source: &Source) {
        drop(self.verified(source));
    }

    fn verified(&self, source: &Source) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger();
        if ledger.writers.as_mut().is_some_and(Writers::take_any) {
            self.forget(
                &mut ledger,
                "another program has had the image open for writing",
            );
        }
        // A backup of such a disk may be just what its owner needs, so one that runs goes on.
        if source.flushes.has_failed() && ledger.watch.instant.is_none() {
            self.forget(
                &mut ledger,
                "a flush of the image has failed, so writes may be lost",
            );
        }
        ledger
    }

    fn forget(&self, ledger: &mut Ledger, reason: &'static str) {
        if let Some(instant) = &ledger.watch.instant {
            instant.end(Error::new(ErrorKind::State, reason).remedy("start the backup again"));
        }
        if !ledger.entries.is_empty() {
            ledger.entries.clear();
            (ledger.watch, ledger.lost) = (Watch::default(), Some(reason));
            self.door.set_watch(Watch::default());
        }
    }

    pub(super) fn checkpoints(&self, source: &Source) -> Vec<Checkpoint> {
        self.verified(source).checkpoints()
    }

    /// What had changed since a checkpoint at the last instant.
    pub(super) fn changes_since(&self, token: Token) -> Option<Arc<Bits>> {
        Some(self.ledger().entry(token)?.changes.clone())
    }

    /// Makes this moment an instant, and a checkpoint. No queue may be inside the door.
    pub(super) fn begin(
        &self,
        source: &Source,
        name: String,
        since: Option<Token>,
    ) -> Result<(Arc<Instant>, Started)> {
        let (mut ledger, size) = (self.verified(source), source.size);
        if !ledger.has_lock {
            let problem = "its daemon does not hold the image's lock, as no guest runs on it";
            let remedy = "name the daemon whose guest runs, or copy the image with qemu-img";
            return Err(Error::new(ErrorKind::State, problem).remedy(remedy));
        } else if size > LARGEST_DISK {
            let (size, most) = (Size(size), Size(LARGEST_DISK));
            let error = Error::invalid(format!("it has {size}, and the limit is {most}"));
            return Err(error.remedy("back it up from inside the guest"));
        } else if ledger.entries.iter().any(|it| it.checkpoint.name == name) {
            let error = Error::new(ErrorKind::Exists, format!("it has a checkpoint {name:?}"));
            return Err(error.remedy("start the backup again"));
        }
        let mut token = [0; 8];
        sys::random(&mut token)?;
        // Programs that read JSON keep 53 bits of a number.
        let token = Token::from_le_bytes(token) >> 11;

        ledger.settle(size);
        let only = since.and_then(|token| Some(ledger.entry(token)?.changes.clone()));
        let instant = Arc::new(Instant::new(size, only));
        let started = Started {
            size,
            token,
            checkpoints: ledger.checkpoints(),
            lost: ledger.lost.map(String::from),
        };
        ledger.entries.push(Entry {
            checkpoint: Checkpoint { name, token },
            changes: no_changes(size),
            standing: Standing::Pending,
        });
        ledger.watch = Watch {
            changes: Some(no_changes(size)),
            instant: Some(instant.clone()),
        };
        self.door.set_watch(ledger.watch.clone());
        Ok((instant, started))
    }

    /// Keeps the running backup's checkpoint.
    pub(super) fn keep(&self, replaces: Option<Token>) {
        let mut ledger = self.ledger();
        ledger.lost = None;
        for entry in &mut ledger.entries {
            if entry.standing == Standing::Pending {
                entry.standing = Standing::Kept;
            } else if Some(entry.checkpoint.token) == replaces {
                entry.standing = Standing::Replaced;
            }
        }
    }

    /// Ends the running backup, if there is one.
    pub(super) fn finish(&self) {
        let mut ledger = self.ledger();
        if let Some(instant) = ledger.watch.instant.take() {
            instant.end(Error::new(ErrorKind::State, "the backup has ended"));
        }
        let entries = &mut ledger.entries;
        entries.retain(|it| it.standing != Standing::Pending);
        if entries.len() > MOST_CHECKPOINTS {
            let replaced = entries
                .iter()
                .position(|it| it.standing == Standing::Replaced);
            entries.remove(replaced.unwrap_or(0));
        } else if entries.is_empty() {
            ledger.watch.changes = None;
        }
        self.door.set_watch(ledger.watch.clone());
    }
}

impl Ledger {
    fn entry(&self, token: Token) -> Option<&Entry> {
        self.entries.iter().find(|it| it.checkpoint.token == token)
    }

    fn checkpoints(&self) -> Vec<Checkpoint> {
        Vec::from_iter(self.entries.iter().map(|it| it.checkpoint.clone()))
    }

    /// Adds the latest changes to every entry. What the disk has grown by counts as changed.
    fn settle(&mut self, size: u64) {
        // If a disk shrinks and grows again, the end of its backup must not show through.
        self.entries.retain(|it| it.changes.size() <= size);
        for entry in &mut self.entries {
            if entry.changes.size() != size {
                let old = std::mem::replace(&mut entry.changes, no_changes(size));
                let changed = old.all().chain(std::iter::once(old.size()..size));
                changed.for_each(|run| entry.changes.add(run));
            }
            let latest = self.watch.changes.iter().flat_map(|changes| changes.all());
            latest.for_each(|run| entry.changes.add(run));
        }
    }
}
