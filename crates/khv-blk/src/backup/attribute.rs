//! Leaving the checkpoints on the image for the next daemon, in an extended attribute.
//!
//! The attribute is there only while no daemon may write, so a crash leaves none. It begins with a
//! stamp of the disk's files, by which another program's write is noticed. Then come each
//! checkpoint's name, token and runs of changed grains. Every number is in LEB128.

use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use khv_client::backup::{self, Checkpoint, GRAIN};
use khv_client::sys::{self, XattrFlags};

use super::bits::Bits;
use super::source::Source;

const NAME: &str = "user.khv.changes";
/// ext4 has one block for all of a file's attributes, which the image's others need too.
const ROOM: usize = 2048;
/// The longest tick of the clock that file times come from.
const TICK: Duration = Duration::from_millis(10);

/// A checkpoint, with the bytes that have changed since.
pub(super) type Entry = (Checkpoint, Vec<Range<u64>>);

/// What changes if anything writes to the disk's files, or replaces one.
fn stamp(source: &Source) -> io::Result<u64> {
    let mut text = Ok(format!("{} {}", source.size, source.storage.is_qcow2()));
    source.each_file(|file| {
        let describe = |text: &String| {
            if file.is_block_device() {
                return Err(io::Error::other("a block device has no time of change"));
            }
            let (it, identity) = (file.file().metadata()?, file.identity()?.lasting);
            let (len, seconds, nanos) = (it.len(), it.mtime(), it.mtime_nsec());
            Ok(format!("{text} {identity} {len} {seconds}.{nanos}"))
        };
        if let Ok(so_far) = &text {
            text = describe(so_far);
        }
    });
    Ok(khv_units::hash(text?.as_bytes()))
}

/// Writes the attribute. The image must be locked and flushed. The oldest entry is first.
pub(super) fn leave(source: &Source, entries: &[(&Checkpoint, &Bits)]) -> io::Result<()> {
    let (stamp, file) = (stamp(source)?, source.image().file());
    let set = |room| {
        sys::fsetxattr(
            file,
            NAME,
            &encode(stamp, entries, room),
            XattrFlags::empty(),
        )
    };
    set(ROOM).or_else(|_| set(ROOM / 8))?;
    // A write by the lock's next holder must not get the same time as our last.
    std::thread::sleep(TICK);
    Ok(())
}

/// Reads the attribute, and removes it for good. An error says why it cannot be trusted.
pub(super) fn take(source: &Source) -> Result<Vec<Entry>, &'static str> {
    let (file, mut bytes) = (source.image().file(), vec![0; 2 * ROOM]);
    let len = match source.image().has_attribute(NAME) {
        Ok(true) => sys::fgetxattr(file, NAME, &mut bytes[..]).unwrap_or(0),
        Ok(false) => return Ok(Vec::new()),
        Err(_) => return Err("its storage keeps no record of changes from one daemon to the next"),
    };
    // After a power cut, the image could otherwise have new bytes, its old time, and the attribute.
    // `FlushRecord` must hear of a failure, since Linux reports it only once.
    if sys::fremovexattr(file, NAME).is_err() || source.flushes.judge(file.sync_all()).is_err() {
        return Err("the image's record of changes could not be renewed");
    }
    match decode(&bytes[..len]) {
        Some((found, entries)) if stamp(source).ok() == Some(found) => Ok(entries),
        Some(_) => Err("another program has changed the image or a backing file"),
        None => Err("the image's record of changes is damaged"),
    }
}

fn put(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

fn get(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let digits = bytes.split_off(..len)?.iter().rev();
    Some(digits.fold(0, |number, digit| number << 7 | u64::from(digit & 0x7f)))
}

/// The newest entry, which is the likeliest to be used, gets most of the room.
fn encode(stamp: u64, entries: &[(&Checkpoint, &Bits)], room: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    put(&mut bytes, stamp);
    for (index, (checkpoint, changes)) in entries.iter().enumerate().rev() {
        put(&mut bytes, checkpoint.name.len() as u64);
        bytes.extend(checkpoint.name.as_bytes());
        put(&mut bytes, checkpoint.token);
        let share = room.saturating_sub(bytes.len()) / if index == 0 { 1 } else { 2 };
        // Counting the gaps between runs as changed loses nothing but time.
        let gaps = (0..u64::BITS).map(|power| 1 << power);
        let fitting = gaps
            .filter_map(|gap| encode_runs(changes, gap, share.max(16)))
            .next();
        let runs = fitting.expect("a single run takes less than 16 bytes");
        put(&mut bytes, runs.len() as u64);
        bytes.extend(runs);
    }
    bytes
}

/// Joins runs that are less than `gap` grains apart. It gives `None` if they take over `room`.
fn encode_runs(changes: &Bits, gap: u64, room: usize) -> Option<Vec<u8>> {
    let grains = |run: Range<u64>| run.start / GRAIN..run.end.div_ceil(GRAIN);
    let (mut runs, mut bytes, mut at) = (changes.all().map(grains).peekable(), Vec::new(), 0);
    while let Some(Range { start, mut end }) = runs.next() {
        while let Some(next) = runs.next_if(|next| next.start - end < gap) {
            end = next.end;
        }
        put(&mut bytes, start - at);
        put(&mut bytes, end - start);
        at = end;
        if bytes.len() > room {
            return None;
        }
    }
    Some(bytes)
}

fn decode(mut bytes: &[u8]) -> Option<(u64, Vec<Entry>)> {
    fn part<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
        let len = get(bytes)?.try_into().ok()?;
        bytes.split_off(..len)
    }
    let (stamp, mut entries) = (get(&mut bytes)?, Vec::new());
    while !bytes.is_empty() {
        let name = str::from_utf8(part(&mut bytes)?).ok();
        let name = name.filter(|name| backup::is_name(name))?.into();
        let token = get(&mut bytes)?;
        let (mut encoded, mut runs, mut at) = (part(&mut bytes)?, Vec::new(), 0);
        while !encoded.is_empty() {
            let mut after = |at: u64| at.checked_add(get(&mut encoded)?.checked_mul(GRAIN)?);
            let start = after(at)?;
            at = after(start)?;
            runs.push(start..at);
        }
        entries.insert(0, (Checkpoint { name, token }, runs));
    }
    Some((stamp, entries))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(count: usize) -> (Bits, Checkpoint, Vec<u8>) {
        let changes = Bits::new(1 << 36, GRAIN, 1 << 26);
        let mut random = fastrand::Rng::with_seed(1);
        let places = (0..count).map(|_| random.u64(..changes.size()));
        places.for_each(|at| changes.add(at..at + 100_000));
        let (name, token) = ("a".repeat(32), u64::MAX);
        let checkpoint = Checkpoint { name, token };
        let bytes = encode(7, &[(&checkpoint, &changes); 8], ROOM);
        (changes, checkpoint, bytes)
    }

    #[test]
    fn few_changes_are_kept_exactly_and_many_as_more_than_they_were() {
        for count in [0, 200, 1000] {
            let (changes, checkpoint, bytes) = encoded(count);
            assert!(bytes.len() <= ROOM + 400, "{}", bytes.len());
            let (stamp, entries) = decode(&bytes).unwrap();
            assert_eq!((stamp, entries.len()), (7, 8));
            let newest = entries[7].1.iter().cloned();
            assert_eq!(newest.eq(changes.all()), count <= 200);
            for (found, runs) in entries {
                let covers = |run: Range<u64>| {
                    runs.iter()
                        .any(|it| it.start <= run.start && run.end <= it.end)
                };
                assert!(found == checkpoint && changes.all().all(covers));
            }
        }
    }

    #[test]
    fn a_damaged_attribute_is_refused_or_gives_ranges_in_order() {
        let (mut random, sound) = (fastrand::Rng::with_seed(2), encoded(10).2);
        let mut refused = 0;
        for _ in 0..2000 {
            let (mut bytes, at) = (sound.clone(), random.usize(..sound.len() - 10));
            random.fill(&mut bytes[at..at + 10]);
            let entries = decode(&bytes).map(|it| it.1);
            refused += usize::from(entries.is_none());
            let in_order = |(_, runs): &Entry| runs.is_sorted_by(|a, b| a.end <= b.start);
            assert!(entries.iter().flatten().all(in_order));
        }
        assert!(refused > 0);
    }
}
