//! The in-flight area: memory that a frontend keeps for the next backend, without looking inside.
//!
//! | part | holds |
//! |---|---|
//! | head | a magic word, a [`ConfigLog`], and a [`Journal`] for each queue, of the size asked for |
//! | tail | a magic word, the [`Notes`], and a journal of the largest size for each queue |
//!
//! The second set of journals is for QEMU's virtio-mmio, which asks for one size and lets the guest
//! pick another. An area that another program made has as much of the tail as fits.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::ftruncate;

use crate::area::Area;
use crate::config_log::ConfigLog;
use crate::queue::Journal;
use crate::{History, MAX_QUEUE_SIZE, Notes};

const HEAD_MAGIC: u64 = u64::from_le_bytes(*b"KHVinfl1");
const TAIL_MAGIC: u64 = u64::from_le_bytes(*b"KHVnote1");
/// A cache line, which each magic word has to itself.
const LINE: usize = 8;
const JOURNALS: usize = LINE + ConfigLog::WORDS;
/// The protocol has eight bits for a ring's number.
const MOST_QUEUES: u16 = 256;

/// How many rings an area is for, and their size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    queues: u16,
    size: u16,
}

impl Geometry {
    pub fn new(queues: u16, size: u16) -> Self {
        let queues = queues.min(MOST_QUEUES);
        Self { queues, size }
    }

    fn head_words(self) -> usize {
        JOURNALS + usize::from(self.queues) * Journal::words(self.size)
    }

    fn large_words(self) -> usize {
        usize::from(self.queues) * Journal::words(MAX_QUEUE_SIZE)
    }

    /// A zeroed area, and its size in bytes.
    pub fn allocate(self) -> nix::Result<(OwnedFd, u64)> {
        let len = 8 * (self.head_words() + LINE + Notes::WORDS + self.large_words()) as u64;
        let file = memfd_create("khv-inflight", MFdFlags::MFD_CLOEXEC)?;
        ftruncate(&file, len as i64)?;
        Ok((file, len))
    }
}

pub(super) struct Inflight {
    pub config_log: ConfigLog,
    pub history: History,
    geometry: Geometry,
    journals: Area,
    large_journals: Option<Area>,
}

impl Inflight {
    /// Takes `area` up as its last user left it, and moves `notes` there.
    pub fn open(mut area: Area, geometry: Geometry, notes: &Notes) -> std::io::Result<Self> {
        let ours = area[0].load(Relaxed) == HEAD_MAGIC;
        let records = match ours {
            true => Vec::new(),
            false => standard_records(&area, geometry),
        };
        let head = geometry.head_words();
        if area.len() < head {
            tracing::warn!(
                "the frontend's in-flight area is too small, so requests may not outlive a crash \
                 of this daemon until the guest resets the device"
            );
            area.clear();
            area = Area::private(head)?;
        }
        let part = |first, words| area.part(first, words).expect("the head fits");
        let large = head + LINE + Notes::WORDS;
        let this = Self {
            config_log: ConfigLog(part(1, ConfigLog::WORDS)),
            history: match ours || !records.is_empty() {
                true => History::Running,
                false => History::Fresh,
            },
            geometry,
            journals: part(JOURNALS, head - JOURNALS),
            large_journals: area.part(large, geometry.large_words()),
        };

        let room = area.len().saturating_sub(head + LINE).min(Notes::WORDS);
        if let Some(entries) = area.part(head + LINE, room) {
            let blank = !ours || area[head].load(Relaxed) != TAIL_MAGIC;
            if blank {
                entries.clear();
                this.large().for_each(|journal| journal.forget());
            }
            notes.move_to(entries, blank);
            area[head].store(TAIL_MAGIC, Release);
        } else {
            tracing::warn!(
                "the frontend's in-flight area has no room for settings, so they will not outlive \
                 this daemon until the guest resets the device"
            );
        }
        if area[0].load(Relaxed) != HEAD_MAGIC {
            part(0, head).clear();
            for record in &records {
                if let Some(journal) = this.journal(record.queue, geometry.size) {
                    journal.adopt(geometry.size, record.used, &record.heads);
                }
            }
            // Last, for a successor that finds the area after a crash in between.
            area[0].store(HEAD_MAGIC, Release);
        }
        Ok(this)
    }

    /// The journal for `queue`, if there is one that holds a ring of `size`.
    pub fn journal(&self, queue: u16, size: u16) -> Option<Journal> {
        let asked = Journal::nth(&self.journals, queue, self.geometry.size);
        asked
            .filter(|journal| journal.holds(size))
            .or_else(|| Journal::nth(self.large_journals.as_ref()?, queue, MAX_QUEUE_SIZE))
    }

    /// Makes every journal say nothing about any ring.
    pub fn forget_rings(&self) {
        self.journals.clear();
        self.large().for_each(|journal| journal.forget());
    }

    fn large(&self) -> impl Iterator<Item = Journal> {
        let nth = |queue| Journal::nth(self.large_journals.as_ref()?, queue, MAX_QUEUE_SIZE);
        (0..self.geometry.queues).map_while(nth)
    }
}

/// What another backend had in flight on one queue.
struct Record {
    queue: u16,
    used: u16,
    heads: Vec<u16>,
}

/// Reads the format that the vhost-user specification suggests for split rings, under "Inflight
/// I/O tracking". qemu-storage-daemon, DPDK and SPDK use it.
///
/// Each queue has two words of header and two for each descriptor. The second word of the header
/// holds the version, the ring's size, the last batch and the used index, in 16 bits each. A
/// descriptor's first byte says whether it is in flight.
fn standard_records(area: &Area, Geometry { queues, size }: Geometry) -> Vec<Record> {
    let bytes = |word: &AtomicU64| word.load(Relaxed).to_ne_bytes();
    let stride = area.len() / usize::from(queues.max(1));
    let read = |queue: u16| {
        let region = area.part(usize::from(queue) * stride, 2 + 2 * usize::from(size))?;
        let header = bytes(&region[1]);
        let field = |n: usize| u16::from_ne_bytes([header[2 * n], header[2 * n + 1]]);
        let in_flight = |&head: &u16| bytes(&region[2 + 2 * usize::from(head)])[0] == 1;
        (field(0) == 1 && field(1) == size).then(|| Record {
            queue,
            used: field(3),
            heads: (0..size).filter(in_flight).collect(),
        })
    };
    (0..queues).filter_map(read).collect()
}
