//! Copying what the guest is about to overwrite into the scratch file, and reading the instant.
//!
//! A block has the same offset in the scratch file as on the disk. Threads of the backup's own do
//! the copying, so that storage which hangs cannot take a queue with it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{self, Duration};

use khv_client::backup::{GRAIN, WINDOW, leading_run};
use khv_client::{Context, Result, sys};
use memmap2::MmapMut;
use nix::sys::uio::{preadv, pwritev};

use super::bits::Bits;
use super::instant::{Instant, Job};
use super::source::Source;

/// The most threads that save at once.
const MOST_THREADS: usize = 32;
/// How many jobs one thread takes while reads are quick, before it wakes their queues.
const BATCH: usize = 64;
/// A read that takes this long has waited for a device, which does more if it gets many at once.
const SLOW: Duration = Duration::from_micros(40);
/// The most that is saved in one step. The largest block is no larger.
const STEP: u64 = WINDOW as u64;

const STACK_SIZE: usize = 256 << 10;

/// Where bytes of the instant are.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Disk,
    Scratch,
    /// They were zeros, and have been saved.
    Nowhere,
}

pub(super) struct Saver {
    pub instant: Arc<Instant>,
    source: Source,
    scratch: File,
    /// The saved blocks that were not zeros. A block is added here before it counts as saved.
    stored: Bits,
    /// Held to write to the scratch file, so that no block is written once it counts as saved.
    storing: Mutex<()>,
    /// Whether the last read was [`SLOW`].
    slow: AtomicBool,
    threads: AtomicUsize,
    idle: AtomicUsize,
}

impl Saver {
    /// Its threads end with the instant.
    pub fn start(instant: Arc<Instant>, source: Source, scratch: File) -> Result<Arc<Self>> {
        let saver = Arc::new(Self {
            stored: Instant::blocks(instant.saved.size()),
            instant,
            source,
            scratch,
            storing: Mutex::default(),
            slow: false.into(),
            threads: 1.into(),
            idle: 0.into(),
        });
        saver.spawn().doing("start a thread")?;
        Ok(saver)
    }

    fn spawn(self: &Arc<Self>) -> io::Result<()> {
        // A mapping is aligned for direct I/O, and only the pages that are used take memory.
        let (saver, mut buffer) = (self.clone(), MmapMut::map_anon(STEP as usize)?);
        let builder = std::thread::Builder::new().name("saver".into());
        let work = move || saver.work(&mut buffer);
        builder.stack_size(STACK_SIZE).spawn(work).map(drop)
    }

    fn work(self: &Arc<Self>, buffer: &mut [u8]) {
        let mut jobs: Vec<Job> = Vec::new();
        loop {
            let slow = self.slow.load(Relaxed);
            self.idle.fetch_add(1, Relaxed);
            let Some(more) = self.instant.take(if slow { 1 } else { BATCH }, &mut jobs) else {
                return;
            };
            let others_idle = self.idle.fetch_sub(1, Relaxed) > 1;
            if more && slow && others_idle {
                self.instant.pass_on();
            } else if more && slow && self.threads.fetch_add(1, Relaxed) < MOST_THREADS {
                // At the limit of threads, those that there are do the work.
                let _ = self.spawn();
            }
            let mut save = |(bytes, _): &Job| self.save(bytes.clone(), buffer);
            if let Err(error) = jobs.iter().try_for_each(&mut save) {
                self.instant.end(error);
            }
            jobs.dedup_by(|(_, a), (_, b)| Arc::ptr_eq(a, b));
            jobs.drain(..).for_each(|(_, queue)| queue.wake());
        }
    }

    fn save(&self, mut bytes: Range<u64>, buffer: &mut [u8]) -> Result<()> {
        let saved = &self.instant.saved;
        // Up to here the disk is known not to be a hole, so asking again would be in vain.
        let mut data_until = 0;
        while let Some(unsaved) = self.instant.first_unsaved(bytes.clone()) {
            let Range { start, end } = self.with_neighbours(unsaved);
            // A discard can cover a gigabyte, most of which is often a hole already.
            if end - start > STEP && start >= data_until {
                let (zeros, until) = self.source.extent(start, end).doing("read the disk")?;
                let whole_blocks = start..until - until % saved.unit();
                if zeros && !whole_blocks.is_empty() {
                    bytes.start = whole_blocks.end;
                    saved.add(whole_blocks);
                    self.instant.progress.fetch_add(1, Relaxed);
                    continue;
                }
                data_until = until;
            }
            let buffer = &mut buffer[..(end - start).min(STEP) as usize];
            let began = time::Instant::now();
            self.source.read(buffer, start).doing("read the disk")?;
            let is_memory = self.source.image().is_in_memory();
            (self.slow).store(!is_memory && began.elapsed() >= SLOW, Relaxed);
            self.store(buffer, start)?;
            self.instant.progress.fetch_add(1, Relaxed);
            bytes.start = start + buffer.len() as u64;
        }
        Ok(())
    }

    /// A guest that comes back to a grain is likely to change the rest of it, which costs far less
    /// in one piece than block by block. One that writes here and there has only its blocks saved.
    fn with_neighbours(&self, blocks: Range<u64>) -> Range<u64> {
        let saved = &self.instant.saved;
        let grains = blocks.start - blocks.start % GRAIN..blocks.end.next_multiple_of(GRAIN);
        let grains = saved.widen(grains);
        match blocks.end - blocks.start < GRAIN && saved.find(grains.clone(), true) < grains.end {
            true => grains,
            false => blocks,
        }
    }

    /// Keeps the blocks of `data` that no other thread has saved, since those may have changed.
    fn store(&self, data: &[u8], offset: u64) -> Result<()> {
        let _storing = self.storing.lock().unwrap_or_else(PoisonError::into_inner);
        let saved = &self.instant.saved;
        fence(SeqCst);
        for run in saved.runs(offset..offset + data.len() as u64, false) {
            let (mut at, unit) = (run.start, saved.unit() as usize);
            while at < run.end {
                let rest = &data[(at - offset) as usize..(run.end - offset) as usize];
                let (alike, zeros) = leading_run(rest, unit);
                let blocks = at..at + alike.len() as u64;
                if !zeros {
                    let kept = self.put(alike, at).doing("keep what the guest overwrites");
                    kept.map_err(|it| it.remedy("make room, or give --scratch another folder"))?;
                    self.stored.add(blocks.clone());
                }
                at = blocks.end;
            }
            saved.add(run);
        }
        Ok(())
    }

    fn put(&self, mut data: &[u8], mut offset: u64) -> io::Result<()> {
        while !data.is_empty() {
            match sys::retry(|| pwritev(&self.scratch, &[IoSlice::new(data)], offset as i64))? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => (data, offset) = (&data[written..], offset + written as u64),
            }
        }
        Ok(())
    }

    /// Divides `bytes` by where they are now. Only what is on the disk can move.
    fn places(&self, bytes: Range<u64>) -> impl Iterator<Item = (Range<u64>, Place)> {
        let (saved, mut at) = (&self.instant.saved, bytes.start);
        let next_block = move |at: u64| (at | (saved.unit() - 1)) + 1..bytes.end;
        let has = |bits: &Bits, at: u64| bits.find(at..at + 1, true) == at;
        // The caller's look at the disk must come before ours at the bits.
        fence(SeqCst);
        std::iter::from_fn(move || {
            let start = (at < bytes.end).then_some(at)?;
            let place = match has(saved, start) {
                false => Place::Disk,
                true if has(&self.stored, start) => Place::Scratch,
                true => Place::Nowhere,
            };
            at = saved.find(next_block(start), place == Place::Disk);
            if place != Place::Disk {
                at = (self.stored).find(next_block(start).start..at, place == Place::Nowhere);
            }
            Some((start..at, place))
        })
    }

    /// Reads whole sectors as they were at the instant.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let bytes = offset..offset + buffer.len() as u64;
        if self.instant.saved.find(bytes.clone(), false) < bytes.end {
            self.source.read(buffer, offset).doing("read the disk")?;
        }
        for (run, place) in self.places(bytes) {
            let part = &mut buffer[(run.start - offset) as usize..(run.end - offset) as usize];
            match place {
                Place::Disk => {}
                Place::Nowhere => part.fill(0),
                Place::Scratch => (self.fetch(part, run.start)).doing("read the scratch file")?,
            }
        }
        self.instant.check()
    }

    fn fetch(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !buffer.is_empty() {
            let read = || preadv(&self.scratch, &mut [IoSliceMut::new(buffer)], offset as i64);
            match sys::retry(read)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                read => (buffer, offset) = (&mut buffer[read..], offset + read as u64),
            }
        }
        Ok(())
    }

    /// Divides the start of `bytes` into runs, and says of each whether it may have held data at
    /// the instant. [`Instant::check`] must follow.
    pub fn layout(&self, bytes: Range<u64>) -> Result<impl Iterator<Item = (Range<u64>, bool)>> {
        let extent = self.source.extent(bytes.start, bytes.end);
        let (zeros, until) = extent.doing("read the disk")?;
        let has_data = move |place| place == Place::Scratch || place == Place::Disk && !zeros;
        let places = self.places(bytes.start..until);
        Ok(places.map(move |(run, place)| (run, has_data(place))))
    }
}
