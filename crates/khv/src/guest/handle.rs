//! [`Guest`]: finding one, and keeping other commands away from it.

use std::ops::Deref;

use khv_abi::ioctl::{MAP_GUEST_PAGE, Status};
use khv_abi::pages::GuestPage;
use khv_client::{Error, ErrorKind, GuestNode, GuestRef, Result, State};

use crate::board::{Board, Lock};
use crate::boot::Memory;

/// One guest. It has all the methods of its [`GuestNode`] too.
#[derive(Debug)]
pub struct Guest(pub(super) GuestNode);

impl Deref for Guest {
    type Target = GuestNode;

    fn deref(&self) -> &GuestNode {
        &self.0
    }
}

impl Guest {
    /// Another handle, for another thread: each has its own lock, and its own news of changes.
    pub fn reopen(&self) -> Result<Self> {
        self.0.reopen().map(Self)
    }

    /// Keeps every other command away from the guest.
    pub(super) fn lock(&self) -> Result<(Lock<'_>, Status)> {
        self.held_by(Lock::exclusive(self.file())?)
    }

    /// Keeps the guest from being destroyed, after which its mappings would raise SIGBUS.
    pub(crate) fn pin(&self) -> Result<(Lock<'_>, Status)> {
        self.held_by(Lock::shared(self.file())?)
    }

    fn held_by<'a>(&self, lock: Lock<'a>) -> Result<(Lock<'a>, Status)> {
        let status = self.status()?;
        match State::of(&status) {
            // The creator holds the lock until it commits, so this one has died.
            State::Destroyed | State::Creating => Err(self.gone()),
            _ => Ok((lock, status)),
        }
    }

    /// Its [`GuestPage`]. Keep it only for a moment: it delays a destroy.
    pub(super) fn page(&self) -> Result<Memory> {
        Memory::read_only(self.file(), MAP_GUEST_PAGE, size_of::<GuestPage>() as u64)
    }
}

impl Board {
    /// Every guest, by number.
    pub fn guests(&self) -> Result<Vec<Guest>> {
        Ok(self.nodes()?.into_iter().map(Guest).collect())
    }

    /// The guest with this number or name, if there is one.
    pub fn find(&self, wanted: &GuestRef) -> Result<Option<Guest>> {
        Ok(match wanted {
            GuestRef::Number(number) => GuestNode::find(*number)?.map(Guest),
            // The guest is opened first, so that it cannot be a successor of the one that was named.
            GuestRef::Name(name) => (self.guests()?.into_iter())
                .find(|it| self.name(it.number()).as_ref() == Some(name)),
        })
    }

    /// The guest with this number or name.
    pub fn guest(&self, wanted: &GuestRef) -> Result<Guest> {
        if let Some(guest) = self.find(wanted)? {
            return Ok(guest);
        }
        let known: Vec<_> = self
            .guests()?
            .iter()
            .map(|it| self.title(it.number()))
            .collect();
        let error = Error::new(ErrorKind::NotFound, format!("there is no guest {wanted}"));
        Err(match &known.join(", ")[..] {
            "" => error.remedy("there are no guests; make one with `khv create` or `khv run`"),
            known => error.remedy(format!("the board has {known}; `khv create` makes another")),
        })
    }
}
