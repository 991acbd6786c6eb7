//! Holding the image's lock, and handing it over in a live migration.
//!
//! For a while two daemons have the image open. The source's rings stop before the target's
//! start, so the source flushes and unlocks when its last ring stops, and the target serves
//! nothing until it has the lock and has forgotten all that it knew of the image.

use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;

use khv_client::ErrorKind;

use crate::image::ImageFile;
use crate::shared::{Lease, Shared};
use crate::{Error, error};

impl Shared {
    pub fn lease(&self) -> MutexGuard<'_, Lease> {
        self.lease.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads what the last holder of the lock, which is now ours, has left.
    pub fn take_over(&self, lease: &mut Lease) -> Result<(), Error> {
        let forget = self.config.forget_failed_flush && !lease.ever_held;
        let loaded = self.flushes.load(forget);
        loaded.map_err(error::io("forget the failed flush of", self.image.path()))?;
        if let Some(qcow2) = self.store.qcow2() {
            qcow2.take_over()?;
        }
        self.refresh()?;
        self.backups.resume(&self.source());
        (lease.held, lease.ever_held, lease.complained) = (true, true, false);
        Ok(())
    }

    /// Counts one more user, taking the lock if we lack it.
    pub fn acquire(&self, lease: &mut Lease) -> Result<(), Error> {
        if !lease.held {
            if lease.closed {
                (self.backing_files()).try_for_each(|file| file.lock(Duration::ZERO))?;
                lease.closed = false;
            }
            self.image.lock(Duration::ZERO)?;
            self.image.forget_cached();
            self.take_over(lease).inspect_err(|_| self.unlock())?;
        }
        lease.users += 1;
        Ok(())
    }

    /// As [`Self::acquire`], but false if another process has the lock.
    pub fn try_acquire(&self) -> Result<bool, Error> {
        let mut lease = self.lease();
        match self.acquire(&mut lease) {
            Err(error) if error.kind() == ErrorKind::Busy => {
                if !std::mem::replace(&mut lease.complained, true) {
                    tracing::warn!("requests wait: {}", error.message());
                }
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    pub fn release(&self, migrating: bool) {
        let mut lease = self.lease();
        lease.users -= 1;
        if lease.users == 0 && !self.config.read_only && (migrating || self.config.migratable) {
            // A failure is logged, and recorded on the image for the next holder.
            let _ = self.engines.storage.flush_at_rest();
            if self.flushes.is_unmarked() {
                // A migration takes no notes along, so its target's flushes would succeed.
                tracing::error!(
                    "keeping the lock of {}, which cannot be marked as having lost writes; a \
                     migrated guest waits until this daemon is stopped, and needs its file \
                     system checked",
                    self.image.path().display()
                );
                return;
            }
            self.unlock();
            lease.held = false;
        }
    }

    fn unlock(&self) {
        if let Some(qcow2) = self.store.qcow2() {
            qcow2.let_go();
        }
        self.backups.suspend(&self.source());
        self.image.unlock();
    }

    fn backing_files(&self) -> impl Iterator<Item = &ImageFile> {
        (self.store.qcow2().into_iter()).flat_map(|qcow2| qcow2.backing_files())
    }

    pub fn close(&self) -> Result<(), Error> {
        let mut lease = self.lease();
        if lease.users > 0 {
            return Err(
                Error::new(ErrorKind::State, "cannot close a disk whose queues run")
                    .remedy("stop them"),
            );
        }
        // The guest's next flush may go to a copy or an overlay, and would miss these writes.
        let flushed = match lease.held && !self.config.read_only {
            true => self.engines.storage.flush_at_rest(),
            false => Ok(()),
        };
        // An io_uring would hold the locks for some milliseconds after we close the files.
        self.unlock();
        self.backing_files().for_each(ImageFile::unlock);
        (lease.held, lease.closed) = (false, true);
        flushed.map_err(error::io("flush", self.image.path()))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::error!("{error}");
        }
    }
}
