//! Carrying out a task on the calling thread, however long that takes.

use std::io;
use std::sync::Arc;

use super::flusher::Flusher;
use super::{Task, is_full};
use crate::command::{Action, Command};
use crate::image::{ImageFile, Medium};
use crate::qcow2::Qcow2;

/// How a disk's bytes are found in its image.
pub(crate) enum Store {
    Raw(Medium),
    Qcow2(Box<Qcow2>),
}

impl Store {
    #[inline]
    pub fn qcow2(&self) -> Option<&Qcow2> {
        match self {
            Self::Qcow2(image) => Some(image),
            Self::Raw(_) => None,
        }
    }

    /// The file that the guest's data is written to.
    pub fn medium(&self) -> &Medium {
        match self {
            Self::Qcow2(image) => image.medium(),
            Self::Raw(medium) => medium,
        }
    }

    /// How many files hold the guest's data.
    pub fn files(&self) -> usize {
        self.qcow2().map_or(1, Qcow2::data_files)
    }

    /// One of them. Number 0 is that of [`Self::medium`].
    #[inline]
    pub fn file(&self, number: usize) -> &ImageFile {
        match self {
            Self::Qcow2(image) => image.data_file(number),
            Self::Raw(medium) => &medium.file,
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
        self.store.qcow2().is_some()
    }

    /// Whether the disk's byte at `start` is known to read as zero, and where a run of bytes like it
    /// ends: after `start`, and by `end` at most. Any thread may ask.
    pub fn extent(&self, start: u64, end: u64) -> io::Result<(bool, u64)> {
        match &*self.store {
            Store::Raw(medium) => medium.file.extent(start, end),
            Store::Qcow2(qcow2) => qcow2.extent(start, end),
        }
    }

    /// Does a task if that takes no more than a copy to or from a mapping, and says whether it did.
    #[inline]
    pub fn try_copy(&self, task: &Task) -> bool {
        let (data, offset) = (task.data(), task.command.offset);
        match (task.command.action, &*self.store) {
            (Action::Read, Store::Raw(medium)) => medium.try_read(data, offset),
            (Action::Write, Store::Raw(medium)) => medium.try_write(data, offset),
            (Action::Read, Store::Qcow2(qcow2)) => qcow2.try_read(data, offset),
            (Action::Write, Store::Qcow2(qcow2)) => qcow2.try_write(data, offset),
            _ => false,
        }
    }

    /// Does a task by system calls, on any thread. A durable change still needs a [`Task::FLUSH`].
    #[inline]
    pub fn execute(&self, task: &Task) -> io::Result<()> {
        let data = task.data();
        let Command {
            action,
            offset,
            len,
            ..
        } = task.command;
        match &*self.store {
            Store::Raw(medium) => match action {
                Action::Read => medium.file.read(data, offset),
                Action::Write => medium.write(data, offset),
                Action::Flush => {
                    medium.restamp();
                    self.flusher.flush()
                }
                Action::Discard => medium.discard(offset, len),
                Action::Zero { may_free } => medium.zero(offset, len, may_free),
            },
            Store::Qcow2(qcow2) => match action {
                Action::Read => qcow2.read(data, offset),
                Action::Write => qcow2.write(data, offset),
                Action::Flush => qcow2.flush(),
                Action::Discard => qcow2.discard(offset, len),
                Action::Zero { may_free } => qcow2.zero(offset, len, may_free),
            }
            // Any change may flush, and a flush of the tables is not tried twice.
            .map_err(|error| self.flusher.unless_final(error)),
        }
    }

    /// Flushes an image that no queue is using.
    pub fn flush_at_rest(&self) -> io::Result<()> {
        if let Some(qcow2) = self.store.qcow2() {
            return qcow2.settle();
        }
        match self.execute(&Task::FLUSH) {
            // The flusher gives this only if no completed write was waiting to be flushed.
            Err(error) if is_full(&error) => Ok(()),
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
}
