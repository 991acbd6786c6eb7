//! `/dev/khvN`: one guest's state and slots.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use khv_abi::ioctl::{self, Attach, IDENTITY_SIZE, Plain, Refusable, SLOT_ANY, Status};
use khv_abi::refusal::{REFUSED_SLOT_HELD, REFUSED_SLOT_OTHER};
use nix::poll::PollFlags;

use crate::board::{self, BoardNode};
use crate::{Context, Error, ErrorKind, Result, Slot, State, paths, refusal, sys};

/// How long a dead daemon's I/O may keep its successor out of the slot.
const PATIENCE: Duration = Duration::from_secs(5);

/// An open `/dev/khvN`. It never comes to stand for a later guest with the same number.
#[derive(Debug)]
pub struct GuestNode {
    number: u32,
    file: Arc<File>,
}

impl GuestNode {
    /// Opens a guest's node, if there is such a guest.
    pub fn find(number: u32) -> Result<Option<Self>> {
        let file = board::open(&paths::guest_node(number))?.map(Arc::new);
        Ok(file.map(|file| Self { number, file }))
    }

    /// Opens a guest's node, or says why there is none.
    pub fn open(number: u32) -> Result<Self> {
        Self::find(number)?.ok_or_else(|| match BoardNode::open() {
            Err(error) if error.kind() != ErrorKind::Denied => error,
            _ => Error::new(ErrorKind::NotFound, "there is no such guest").remedy(format!(
                "create it first with `khv create {number}`, or see `khv list`"
            )),
        })
    }

    /// Another handle on the same guest, with its own lock and its own news of changes.
    pub fn reopen(&self) -> Result<Self> {
        let other = Self::find(self.number)?;
        // If this guest exists still, it did when the other handle was opened.
        match (other, self.state()?) {
            (None, _) | (_, State::Destroyed) => Err(self.gone()),
            (Some(other), _) => Ok(other),
        }
    }

    /// The error for a guest that another command has destroyed meanwhile.
    pub fn gone(&self) -> Error {
        Error::new(
            ErrorKind::NotFound,
            format!("guest {} has just been destroyed", self.number),
        )
    }

    /// From 1 to 16.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The open node, to map or to lock.
    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// Makes a request, and puts a refusal into words.
    pub fn ask<R: Plain + Refusable>(&self, mut request: R) -> Result<R> {
        refusal::outcome(ioctl::call(self, &mut request), request)
    }

    /// Everything that the module knows of the guest. All zeros once it is destroyed.
    pub fn status(&self) -> Result<Status> {
        let mut status = Status::default();
        match ioctl::call(self, &mut status) {
            Err(error) if board::is_gone(&error) => Ok(Status::default()),
            called => called
                .map(|()| status)
                .context(|| format!("cannot query guest {}", self.number)),
        }
    }

    /// Where it is in its life.
    pub fn state(&self) -> Result<State> {
        Ok(State::of(&self.status()?))
    }

    /// Its slots that are in use.
    pub fn slots(&self) -> Result<Vec<Slot>> {
        Ok(Slot::all(&self.status()?))
    }

    /// Sleeps until the state or a slot's holder differs from the last [`status`](Self::status),
    /// for `timeout` at most.
    pub fn changed(&self, timeout: Option<Duration>) {
        sys::poll_one(self, PollFlags::POLLIN, timeout);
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
            self.changed(left);
        }
    }

    /// Makes this handle the holder of `slot`, or else of the slot that has this `identity`, or of
    /// a free one. It waits a few seconds for a predecessor that is still dying.
    pub fn attach(&self, slot: Option<u32>, identity: &str) -> Result<Attach> {
        let request = Attach {
            slot: slot.unwrap_or(SLOT_ANY),
            identity: pack(identity),
            ..Attach::default()
        };
        let began = Instant::now();
        loop {
            // Reading the status first makes the file readable at the next change of a holder.
            let slots = self.slots()?;
            let error = match self.ask(request) {
                Ok(attached) => return Ok(attached),
                Err(error) => error,
            };
            let (reason, number) = (error.refusal().reason, error.refusal().detail);
            if reason == REFUSED_SLOT_HELD && began.elapsed() < PATIENCE {
                self.changed(Some(PATIENCE.saturating_sub(began.elapsed())));
                continue;
            }
            let holder = slots.iter().find(|it| u64::from(it.slot) == number);
            return Err(match (reason, holder.map(|it| (&it.identity, it.pid))) {
                (REFUSED_SLOT_HELD, Some((device, Some(pid)))) => error
                    .reworded(format!("process {pid} serves {device:?} in slot {number}"))
                    .remedy("stop that daemon first"),
                (REFUSED_SLOT_OTHER, Some((device, _))) => error
                    .reworded(format!("slot {number} holds another device, {device:?}"))
                    .remedy(format!(
                        "choose another slot, or stop the guest first: khv stop {}",
                        self.number
                    )),
                _ => error,
            });
        }
    }
}

/// Readable when [`GuestNode::changed`] would return.
impl AsFd for GuestNode {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// An identity that is too long keeps its start, and ends in a hash of the whole.
fn pack(identity: &str) -> [u8; IDENTITY_SIZE] {
    let mut text = identity.replace('\0', " ");
    if text.len() >= IDENTITY_SIZE {
        text.truncate(text.floor_char_boundary(IDENTITY_SIZE - 18));
        text = format!("{text}~{:016x}", khv_units::hash(identity.as_bytes()));
    }
    let mut packed = [0; IDENTITY_SIZE];
    packed[..text.len()].copy_from_slice(text.as_bytes());
    packed
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_identity_is_packed_alike_by_every_build() {
        let packed = format!("{}~bd62f1ecfb466f85\0", "é".repeat(119));
        assert_eq!(super::pack(&"é".repeat(200)), packed.as_bytes());
    }
}
