//! Carrying out a task on the calling thread, however long that takes.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::flusher::Flusher;
use super::mapped::Mapped;
use super::{Task, is_full};
use crate::command::{Action, Command};
use crate::image::ImageFile;
use crate::qcow2::Qcow2;

/// How a disk's bytes are found in its image.
pub(crate) enum Store {
    /// `pread` and `pwrite`.
    Plain,
    Mapped(Mapped),
    Qcow2(Box<Mutex<Qcow2>>),
}

impl Store {
    pub fn qcow2(&self) -> Option<MutexGuard<'_, Qcow2>> {
        match self {
            Self::Qcow2(image) => Some(image.lock().unwrap_or_else(PoisonError::into_inner)),
            _ => None,
        }
    }
}

/// An image with the ways to its bytes. All queues and their helpers share it.
pub(crate) struct Storage {
    pub image: Arc<ImageFile>,
    pub store: Arc<Store>,
    pub flusher: Flusher,
}

impl Storage {
    pub fn is_qcow2(&self) -> bool {
        matches!(*self.store, Store::Qcow2(_))
    }

    /// Does a task if that takes no more than a copy to or from a mapping, and says whether it did.
    #[inline]
    pub fn try_copy(&self, task: &Task) -> bool {
        let (image, offset) = (&*self.image, task.command.offset);
        match (task.command.action, &*self.store) {
            (Action::Read, Store::Mapped(map)) => map.try_read(image, task.data(), offset),
            (Action::Write, Store::Mapped(map)) => map.try_write(image, task.data(), offset),
            _ => false,
        }
    }

    /// Does a task by system calls. A durable change still needs a [`Task::FLUSH`].
    #[inline]
    pub fn execute(&self, task: &Task) -> io::Result<()> {
        let (image, data) = (&*self.image, task.data());
        let Command {
            action,
            offset,
            len,
            ..
        } = task.command;
        match (action, &*self.store) {
            (_, Store::Qcow2(_)) => self.with_qcow2(|qcow2| match action {
                Action::Read => qcow2.read(data, offset),
                Action::Write => qcow2.write(data, offset),
                Action::Flush => qcow2.flush(),
                Action::Discard => qcow2.discard(offset, len),
                Action::Zero { may_free } => qcow2.zero(offset, len, may_free),
            }),
            (Action::Write, Store::Mapped(map)) => map.write(image, data, offset),
            (Action::Read, _) => image.read(data, offset),
            (Action::Write, _) => image.write(data, offset),
            (Action::Flush, store) => {
                if let Store::Mapped(map) = store {
                    map.restamp();
                }
                self.flusher.flush()
            }
            (Action::Discard, _) => self.making_hole(offset, len, || image.discard(offset, len)),
            (Action::Zero { may_free }, _) => {
                self.making_hole(offset, len, || image.zero(offset, len, may_free))
            }
        }
    }

    /// Puts the tables of a qcow2 image into its file, as its changes need before they complete.
    pub fn commit(&self) -> io::Result<()> {
        self.with_qcow2(Qcow2::commit)
    }

    /// Flushes an image that no queue is using.
    pub fn flush_at_rest(&self) -> io::Result<()> {
        match self.execute(&Task::FLUSH) {
            // The flusher gives this only if no completed write was waiting to be flushed.
            Err(error) if is_full(&error) && !self.is_qcow2() => Ok(()),
            result => result,
        }
    }

    /// Whether a change may leave data in the page cache that only a flush writes out.
    #[inline]
    pub fn is_cached(&self, task: &Task) -> bool {
        let Command { action, offset, .. } = task.command;
        let bypasses = || self.image.is_direct() && self.image.is_aligned(task.data(), offset);
        !self.image.is_in_memory() && (action != Action::Write || !bypasses())
    }

    fn with_qcow2(&self, work: impl FnOnce(&mut Qcow2) -> io::Result<()>) -> io::Result<()> {
        let Some(mut qcow2) = self.store.qcow2() else {
            return Ok(());
        };
        // Any change may flush, and a flush of the tables is not tried twice.
        work(&mut qcow2).map_err(|error| self.flusher.unless_final(error))
    }

    fn making_hole(
        &self,
        offset: u64,
        len: u64,
        work: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let Store::Mapped(map) = &*self.store else {
            return work();
        };
        // Other threads go on copying meanwhile, and may find the range still present.
        map.forget(offset, len);
        let result = work();
        map.forget(offset, len);
        result
    }
}
