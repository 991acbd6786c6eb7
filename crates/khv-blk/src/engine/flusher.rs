//! Flushing a raw image, and deciding whether a flush that found no room may be tried again.
//!
//! Linux drops the pages that it could not write, so a second flush would succeed without them.
//! That is harmless only if each of those pages belongs to a request that has not completed, since
//! we still have its data and can write it again. Otherwise the failure is final.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError};

use super::is_full;
use crate::image::FlushRecord;
use nix::libc;

/// Flushes are numbered from 1, in the order in which they begin.
pub(crate) struct Flusher {
    record: Arc<FlushRecord>,
    /// See [`FlushRecord::flush`] for why one thread at a time uses it.
    file: Mutex<File>,
    begun: AtomicU64,
    /// The highest that has succeeded.
    succeeded: AtomicU64,
    /// The lowest that covers every change that has completed.
    needed: AtomicU64,
    /// How many have failed for lack of room.
    losses: AtomicU64,
}

impl Flusher {
    pub fn new(record: Arc<FlushRecord>, file: File) -> Self {
        Self {
            record,
            file: Mutex::new(file),
            begun: 0.into(),
            succeeded: 0.into(),
            // An earlier daemon may have left changes in the cache.
            needed: 1.into(),
            losses: 0.into(),
        }
    }

    /// Read this before a change, for [`Self::check_kept`].
    #[inline]
    pub fn losses(&self) -> u64 {
        self.losses.load(SeqCst)
    }

    /// Fails if a flush on any queue may have dropped a change that began at `losses`.
    #[inline]
    pub fn check_kept(&self, losses: u64) -> io::Result<()> {
        if self.losses() != losses {
            return Err(self.unless_final(io::Error::from_raw_os_error(libc::ENOSPC)));
        }
        Ok(())
    }

    /// Notes that a change is about to complete while it is only in the cache.
    ///
    /// This stores `needed` and loads `losses`, and [`Self::judge`] does the reverse. So either
    /// the change is done again, or the failed flush knows that it is final.
    #[inline]
    pub fn leave_cached(&self, losses: u64) -> io::Result<()> {
        let next = self.begun.load(SeqCst) + 1;
        if self.needed.load(SeqCst) < next {
            self.needed.fetch_max(next, SeqCst);
        }
        self.check_kept(losses)
    }

    pub fn flush(&self) -> io::Result<()> {
        let earlier = self.begun.load(SeqCst);
        let file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        if self.succeeded.load(SeqCst) > earlier {
            // Another queue's flush, which began after this was asked for, has done the work.
            return self.record.judge(Ok(()));
        }
        let number = self.begin();
        self.judge(number, file.sync_data())
    }

    /// Numbers a flush that is about to go to the kernel.
    pub fn begin(&self) -> u64 {
        self.begun.fetch_add(1, SeqCst) + 1
    }

    /// Turns the kernel's answer to a flush into ours. It [`is_full`] only if it may be repeated.
    pub fn judge(&self, number: u64, result: io::Result<()>) -> io::Result<()> {
        match result {
            Ok(()) => _ = self.succeeded.fetch_max(number, SeqCst),
            Err(ref error) if is_full(error) && !self.record.has_failed() => {
                self.losses.fetch_add(1, SeqCst);
                if self.succeeded.load(SeqCst) >= self.needed.load(SeqCst) {
                    return result;
                }
            }
            Err(_) => {}
        }
        self.record
            .judge(result)
            .map_err(|error| self.unless_final(error))
    }

    /// Once a flush has failed for good, room mends nothing, so no request is to wait for it.
    pub fn unless_final(&self, error: io::Error) -> io::Error {
        match is_full(&error) && self.record.has_failed() {
            true => io::Error::other(error),
            false => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::ImageFile;

    fn flusher() -> Flusher {
        let (file, image) = ImageFile::for_test(&[]);
        let record = FlushRecord::new(Arc::new(image));
        Flusher::new(Arc::new(record), file.into_file())
    }

    /// Lets a flush find no room, and returns whether it may be repeated.
    fn may_repeat(flusher: &Flusher) -> bool {
        let full = Err(io::Error::from_raw_os_error(libc::EDQUOT));
        is_full(&flusher.judge(flusher.begin(), full).unwrap_err())
    }

    #[test]
    fn a_flush_without_room_is_repeated_if_no_completed_change_was_cached() {
        let flusher = flusher();
        flusher.leave_cached(0).unwrap();
        flusher.flush().unwrap();
        let before = flusher.losses();
        assert!(may_repeat(&flusher) && may_repeat(&flusher));
        flusher.flush().unwrap();
        assert!(is_full(&flusher.check_kept(before).unwrap_err()));
        assert!(is_full(&flusher.leave_cached(before).unwrap_err()));
    }

    #[test]
    fn a_flush_without_room_is_final_if_a_completed_change_may_be_lost() {
        assert!(!may_repeat(&flusher()), "an earlier daemon's changes");

        let flusher = flusher();
        let too_early = flusher.begin();
        flusher.leave_cached(0).unwrap();
        flusher.judge(too_early, Ok(())).unwrap();
        assert!(!may_repeat(&flusher));
        assert!(!is_full(&flusher.flush().unwrap_err()));
    }
}
