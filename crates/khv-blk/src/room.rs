//! Counting the requests that wait for room on the storage, and telling the user once.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::command::Command;

/// The requests that all of a disk's queues hold.
pub(crate) struct Room {
    path: PathBuf,
    held: AtomicU64,
}

impl Room {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            held: 0.into(),
        }
    }

    pub fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    pub fn hold(&self, command: &Command, error: &io::Error) {
        if self.held.fetch_add(1, Relaxed) == 0 {
            tracing::warn!(
                "the storage of {} is full: cannot {command}: {error}; \
                 the guest waits, and goes on when you make room",
                self.path.display()
            );
        }
    }

    pub fn let_go(&self, succeeded: bool) {
        if self.held.fetch_sub(1, Relaxed) == 1 && succeeded {
            tracing::info!("{} has room again", self.path.display());
        }
    }
}
