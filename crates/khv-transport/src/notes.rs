//! Short texts that a daemon leaves for its successor.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::area::Area;

// An entry's words: its version, which is 0 while it is free, the two lengths, and the two texts.
const VERSION: usize = 0;
const LENGTHS: usize = 1;
const NAME: usize = 2;
const VALUE: usize = NAME + Notes::LONGEST_NAME / 8;
const ENTRY: usize = VALUE + Notes::LONGEST_VALUE / 8;

/// Whether a guest may know the device already: see [`Device::recall`](crate::Device::recall).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum History {
    /// The KHV guest is stopped or new to the device, or the frontend's in-flight area is new.
    Fresh,
    /// The guest has been served here, and has not stopped since. Whoever served it may have been
    /// another program, which left no notes.
    Running,
}

/// Named texts in a KHV slot or a frontend's in-flight area. Clones share them.
///
/// They outlast a reset of the device, a reboot of the guest, and the process, which may die at
/// any instruction: a note then has its old value or its new one. A vhost-user frontend can change
/// them, so check what you read.
#[derive(Clone, Debug)]
pub struct Notes(Arc<Mutex<Area>>);

impl Notes {
    /// The most bytes that a name can have.
    pub const LONGEST_NAME: usize = 24;
    /// The most bytes that a value can have.
    pub const LONGEST_VALUE: usize = 88;
    /// How many notes there is room for. An in-flight area that another program made holds fewer.
    pub const CAPACITY: usize = 32;
    /// One entry stays free, for the new value of a note that changes.
    pub(crate) const WORDS: usize = (Self::CAPACITY + 1) * ENTRY;

    /// Notes that last only as long as this process.
    pub fn private() -> io::Result<Self> {
        Area::private(Self::WORDS).map(Self::new)
    }

    pub(crate) fn new(area: Area) -> Self {
        Self(Arc::new(Mutex::new(area)))
    }

    /// The value of the note `name`.
    pub fn get(&self, name: &str) -> Option<String> {
        newest(&self.area(), name)?.value()
    }

    /// Makes or changes a note. If the texts are too long or there is no room, nothing changes and
    /// the result is false.
    pub fn set(&self, name: &str, value: &str) -> bool {
        store(&self.area(), name, value)
    }

    /// Removes the note `name`, if there is one.
    pub fn remove(&self, name: &str) {
        let area = self.area();
        sweep(&area);
        newest(&area, name).inspect(|entry| entry.free());
    }

    /// Goes on in `area`. If `blank`, the notes so far are copied there; otherwise its own count.
    pub(crate) fn move_to(&self, area: Area, blank: bool) {
        let mut current = self.area();
        if blank {
            sweep(&current);
            for entry in entries(&current).filter(|entry| entry.version() != 0) {
                if let Some((name, value)) = entry.name().zip(entry.value()) {
                    store(&area, &name, &value);
                }
            }
        }
        *current = area;
    }

    fn area(&self) -> MutexGuard<'_, Area> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy)]
struct Entry<'a>(&'a [AtomicU64]);

impl Entry<'_> {
    fn version(self) -> u64 {
        self.0[VERSION].load(SeqCst)
    }

    fn free(self) {
        self.0[VERSION].store(0, SeqCst);
    }

    fn name(self) -> Option<String> {
        text(&self.0[NAME..VALUE], self.0[LENGTHS].load(SeqCst) >> 32)
    }

    fn value(self) -> Option<String> {
        text(&self.0[VALUE..], self.0[LENGTHS].load(SeqCst) & 0xffff_ffff)
    }

    fn fill(self, name: &str, value: &str, version: u64) {
        for (words, text) in [(&self.0[NAME..VALUE], name), (&self.0[VALUE..], value)] {
            for (word, chunk) in words.iter().zip(text.as_bytes().chunks(8)) {
                let mut bytes = [0; 8];
                bytes[..chunk.len()].copy_from_slice(chunk);
                word.store(u64::from_le_bytes(bytes), SeqCst);
            }
        }
        self.0[LENGTHS].store((name.len() as u64) << 32 | value.len() as u64, SeqCst);
        // Last, since this store is what makes the entry count.
        self.0[VERSION].store(version, SeqCst);
    }
}

fn text(words: &[AtomicU64], len: u64) -> Option<String> {
    let bytes = words.iter().flat_map(|w| w.load(SeqCst).to_le_bytes());
    String::from_utf8(bytes.take(len as usize).collect()).ok()
}

fn entries(area: &Area) -> impl Iterator<Item = Entry<'_>> {
    area.chunks_exact(ENTRY).map(Entry)
}

fn newest<'a>(area: &'a Area, name: &str) -> Option<Entry<'a>> {
    entries(area)
        .filter(|entry| entry.version() != 0 && entry.name().as_deref() == Some(name))
        .max_by_key(|entry| entry.version())
}

/// Frees the old value that a predecessor left if it died in the middle of a change.
fn sweep(area: &Area) {
    for entry in entries(area).filter(|entry| entry.version() != 0) {
        let newest = entry.name().and_then(|name| newest(area, &name));
        if !newest.is_some_and(|newest| std::ptr::eq(newest.0, entry.0)) {
            entry.free();
        }
    }
}

fn store(area: &Area, name: &str, value: &str) -> bool {
    if name.len() > Notes::LONGEST_NAME || value.len() > Notes::LONGEST_VALUE {
        return false;
    }
    sweep(area);
    let old = newest(area, name);
    let mut free = entries(area).filter(|entry| entry.version() == 0);
    let Some(new) = free.nth(old.is_none().into()) else {
        return false;
    };
    new.fill(name, value, old.map_or(0, Entry::version).saturating_add(1));
    old.inspect(|old| old.free());
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_notes_refuse_another_name_and_still_change() {
        let notes = Notes::private().unwrap();
        let longest = "é".repeat(Notes::LONGEST_VALUE / 2);
        assert!((0..Notes::CAPACITY).all(|n| notes.set(&n.to_string(), &longest)));
        assert!(!notes.set("more", "x") && !notes.set("0", &format!("{longest}x")));
        assert!(notes.set("7", "") && notes.set("8", "eight"));
        assert_eq!(
            ["0", "7", "8", "more"].map(|name| notes.get(name)),
            [Some(longest), Some("".into()), Some("eight".into()), None]
        );
        notes.remove("8");
        assert!(notes.get("8").is_none() && notes.set("more", "x"));
    }

    #[test]
    fn a_change_that_was_cut_short_gives_the_old_value_or_the_new_and_leaves_nothing_behind() {
        let area = Area::private(Notes::WORDS).unwrap();
        let notes = Notes::new(area.clone());
        notes.set("link", "up");
        let spare = entries(&area).find(|entry| entry.version() == 0).unwrap();
        spare.fill("link", "down", 0);
        assert_eq!(notes.get("link").unwrap(), "up");
        spare.fill("link", "down", 2);
        assert_eq!(notes.get("link").unwrap(), "down");
        notes.remove("link");
        assert_eq!(notes.get("link"), None);
    }

    #[test]
    fn entries_that_a_frontend_has_scribbled_on_are_passed_over() {
        let area = Area::private(Notes::WORDS).unwrap();
        area.iter().for_each(|word| word.store(u64::MAX, SeqCst));
        let notes = Notes::new(area);
        assert!(notes.get("link").is_none() && notes.set("link", "down"));
        assert_eq!(notes.get("link").unwrap(), "down");
    }
}
