//! The engine that does each request on the queue's own thread, and flushes once for a batch.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Action, Command, DEPTH, IoEngine, Mapped, Tag, share};
use crate::buffers::Buffers;
use crate::image::{FlushRecord, ImageFile};
use crate::qcow2::Qcow2;

/// How a disk's bytes are found in its image. All queues share it.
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

    /// Does all of a command but its flush.
    pub fn execute(&self, image: &ImageFile, command: Command, data: Buffers) -> io::Result<()> {
        let Command {
            action,
            offset,
            len,
            ..
        } = command;
        if let Some(mut qcow2) = self.qcow2() {
            return match action {
                Action::Read => qcow2.read(data, offset),
                Action::Write => qcow2.write(data, offset),
                Action::Flush => Ok(()),
                Action::Discard => qcow2.discard(offset, len),
                Action::Zero { may_free } => qcow2.zero(offset, len, may_free),
            };
        }
        let result = match (action, self) {
            (Action::Read, Self::Mapped(map)) => return map.read(image, data, offset),
            (Action::Write, Self::Mapped(map)) => return map.write(image, data, offset),
            (Action::Read, _) => return image.read(data, offset),
            (Action::Write, _) => return image.write(data, offset),
            (Action::Flush, _) => return Ok(()),
            (Action::Discard, _) => image.discard(offset, len),
            (Action::Zero { may_free }, _) => image.zero(offset, len, may_free),
        };
        if let Self::Mapped(map) = self {
            map.forget(offset, len);
        }
        result
    }

    /// `file` is as for [`FlushRecord::flush`].
    pub fn flush(&self, flushes: &FlushRecord, file: &File) -> io::Result<()> {
        match self.qcow2() {
            Some(mut qcow2) => qcow2.flush(),
            None => flushes.flush(file),
        }
    }
}

pub(crate) struct Blocking {
    image: Arc<ImageFile>,
    store: Arc<Store>,
    flushes: Arc<FlushRecord>,
    flush_file: File,
    /// Requests that wait for the batch's flush, or for its qcow2 commit.
    held: Vec<Tag>,
    flush_due: bool,
}

impl Blocking {
    pub fn new(
        image: Arc<ImageFile>,
        store: Arc<Store>,
        flushes: Arc<FlushRecord>,
        flush_file: File,
    ) -> Self {
        Self {
            image,
            store,
            flushes,
            flush_file,
            held: Vec::with_capacity(DEPTH),
            flush_due: false,
        }
    }
}

impl IoEngine for Blocking {
    unsafe fn start(
        &mut self,
        tag: Tag,
        command: Command,
        data: Buffers,
    ) -> Option<io::Result<()>> {
        let result = self.store.execute(&self.image, command, data);
        let needs_commit = command.action != Action::Read && matches!(*self.store, Store::Qcow2(_));
        if result.is_err() || !(command.durable || needs_commit) {
            return Some(result);
        }
        self.flush_due |= command.durable;
        self.held.push(tag);
        None
    }

    fn poll(&mut self, finished: &mut dyn FnMut(Tag, io::Result<()>)) {
        if self.held.is_empty() {
            return;
        }
        let result = if std::mem::take(&mut self.flush_due) {
            self.store.flush(&self.flushes, &self.flush_file)
        } else {
            self.store
                .qcow2()
                .map_or(Ok(()), |mut qcow2| qcow2.commit())
        };
        self.held
            .drain(..)
            .for_each(|tag| finished(tag, share(&result)));
    }
}
