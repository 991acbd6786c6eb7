//! Starting to serve an image as the last holder of its lock has left it, and ending that.

use std::io;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use khv_backing::Header;

use super::layout::{self, Layout};
use super::open::{changed, read_layout, refusal};
use super::refcounts::Refcounts;
use super::tally::Tally;
use super::{Qcow2, bitmaps, survey};
use crate::{Error, error};

/// A killed daemon's files close one after the other.
const DATA_FILE_PATIENCE: Duration = Duration::from_secs(1);

/// The header extensions that have no clusters, or none that the survey misses.
const KNOWN_EXTENSIONS: [u32; 4] = [
    Header::BACKING_FORMAT,
    Header::DATA_FILE,
    Header::FEATURE_NAMES,
    bitmaps::EXTENSION,
];

impl Qcow2 {
    /// Reads the image anew, once its lock is ours. It writes only to mend what a crash has left.
    pub fn take_over(&self) -> Result<(), Error> {
        if self.geometry().external {
            self.data.file.lock(DATA_FILE_PATIENCE)?;
            self.data.file.forget_cached();
        }
        self.load().inspect_err(|_| self.let_go())
    }

    /// To be called before the image is unlocked.
    pub fn let_go(&self) {
        self.allocator.reset(None);
        if self.geometry().external {
            self.data.file.unlock();
        }
    }

    fn load(&self) -> Result<(), Error> {
        let (top, file) = (self.chain.top(), self.file());
        let measured = file.forget_length().and(top.data.forget_length());
        measured.map_err(error::io("measure", file.path()))?;
        let layout = read_layout(file, self.backing_name.as_deref())?;
        if layout.geometry != top.geometry {
            return Err(changed(file, "format"));
        }
        // Version 2 has no flag to say that its last writer crashed.
        let recount = file.is_writable() && (layout.is_dirty() || layout.geometry.is_version_2);
        let tally = survey::check(file, &top.data, &layout, recount).map_err(refusal(file))?;
        if file.is_writable() {
            self.prepare_to_write(layout, tally)?;
        }
        top.tables.cache.clear();
        self.chain.unpacked.clear();
        top.set_l1_offset(layout.l1_offset);
        top.set_size(layout.size);
        self.len.store(layout.size, Release);
        Ok(())
    }

    fn prepare_to_write(&self, layout: Layout, mut tally: Option<Tally>) -> Result<(), Error> {
        let file = self.file();
        let mut refcounts = Refcounts::load(self.image.clone(), layout).map_err(refusal(file))?;
        let sound = match &mut tally {
            Some(tally) => refcounts.cover(tally),
            None => refcounts.cover_the_top_tables(),
        };
        if !sound.map_err(refusal(file))? {
            let reason = match tally {
                Some(_) => "it was not closed cleanly, and its refcounts are out of date",
                None => "its refcounts say that its own header or tables are free",
            };
            let remedy = "bring them up to date with `qemu-img check -r all`";
            return Err(error::image(file.path(), reason, remedy));
        }
        let recording = bitmaps::recording(file, &layout)?;
        // A daemon that was killed may have left bits, holes and entries that we would take for
        // flushed. If this fails, so does every later flush, which is how the guest hears of it.
        if tally.is_some() || !recording.is_empty() || layout.geometry.external {
            let _ = self.allocator.barrier.flush();
        }
        if let Some(mut tally) = tally
            && let Err(error) = self.reclaim(&mut refcounts, &mut tally)
        {
            refcounts.leaky = true;
            let path = file.path().display();
            tracing::warn!("{path} keeps any clusters that a crash has leaked: {error}");
        }
        self.marks.reset(&layout, recording);
        self.allocator.reset(Some(refcounts));
        Ok(())
    }

    fn reclaim(&self, refcounts: &mut Refcounts, tally: &mut Tally) -> io::Result<()> {
        self.allocator.barrier.check()?;
        let header = layout::header(self.file())?;
        let mut extensions = header.iter().flat_map(Header::all_extensions);
        if extensions.any(|(kind, _)| !KNOWN_EXTENSIONS.contains(&kind)) {
            return Err(io::Error::other("an unknown extension may be using them"));
        }
        refcounts.reclaim(tally)?;
        self.allocator.barrier.flush()?;
        refcounts.flag(false)
    }
}
