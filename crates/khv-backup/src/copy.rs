//! Moving a disk's bytes from its daemon into an image, at a pace that leaves the guest room.

use std::ops::Range;
use std::time::{Duration, Instant};

use khv_client::backup::{MOST_RANGES, Token, WINDOW};
use khv_client::{Error, Result};

use crate::qcow2::{CLUSTER, Writer};
use crate::remote::Remote;

/// Reading a change of this size costs less than asking whether it is a hole.
const SHORT: u64 = 4 * WINDOW as u64;
/// Beside a busy guest, the copy rests this many times as long as it works.
const MOST_REST: u32 = 8;
const LONGEST_REST: Duration = Duration::from_millis(500);
/// A guest counts as fully busy if it makes this many requests during one step and its rest.
const BUSY: u64 = 64;
/// A write that takes longer is waiting for other storage than the guest's.
const LONGEST_WRITE: Duration = Duration::from_millis(10);

/// Whole clusters, and whether they have to be read. The others are zeros.
type Visitor<'a> = dyn FnMut(&mut Remote, Range<u64>, bool) -> Result<()> + 'a;

/// A disk of `size` bytes, of which to copy all, or what has changed `since` a checkpoint.
#[derive(Clone, Copy)]
pub struct Job {
    pub size: u64,
    pub since: Option<Token>,
}

impl Job {
    /// About how many bytes [`Self::copy`] will read.
    pub fn measure(self, disk: &mut Remote) -> Result<u64> {
        let mut total = 0;
        self.walk(disk, &mut |_, range, has_data| {
            total += (range.end - range.start) * u64::from(has_data);
            Ok(())
        })?;
        Ok(total)
    }

    /// `advance` is told of each count of bytes that has been read, and can end the copy.
    pub fn copy(
        self,
        disk: &mut Remote,
        image: &mut Writer,
        unwritten: impl Fn(std::io::Error) -> Error,
        mut advance: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let mut seen = None;
        self.walk(disk, &mut |disk, range, has_data| {
            if !has_data {
                return image.write_zeros(range).map_err(&unwritten);
            }
            for start in range.clone().step_by(WINDOW) {
                let began = Instant::now();
                let (data, requests) = disk.read(start..range.end.min(start + WINDOW as u64))?;
                let reading = began.elapsed();
                image.write(data, start).map_err(&unwritten)?;
                let work = began.elapsed().min(reading + LONGEST_WRITE);
                advance(data.len() as u64)?;
                let new = seen
                    .replace(requests)
                    .map_or(0, |old| requests.wrapping_sub(old));
                let rest = work * MOST_REST * new.min(BUSY) as u32 / BUSY as u32;
                std::thread::sleep(rest.min(LONGEST_REST));
            }
            Ok(())
        })
    }

    /// Visits what is to be copied, in order.
    fn walk(self, disk: &mut Remote, visit: &mut Visitor) -> Result<()> {
        if self.since.is_none() {
            return walk_map(disk, 0..self.size, None, visit);
        }
        walk_map(
            disk,
            0..self.size,
            self.since,
            &mut |disk, range, changed| match range.end - range.start {
                _ if !changed => Ok(()),
                ..=SHORT => visit(disk, range, true),
                _ => walk_map(disk, range, None, visit),
            },
        )
    }
}

/// Divides whole clusters into those that the daemon's map touches, and the others.
fn walk_map(
    disk: &mut Remote,
    range: Range<u64>,
    since: Option<Token>,
    visit: &mut Visitor,
) -> Result<()> {
    let (mut visited, mut mapped) = (range.start, range.start);
    while mapped < range.end {
        let map = disk.map(mapped..range.end, since, MOST_RANGES)?;
        let widen = |it: Range<u64>| {
            it.start - it.start % CLUSTER..it.end.next_multiple_of(CLUSTER).min(range.end)
        };
        let mut runs = map.ranges.into_iter().map(widen).peekable();
        while let Some(mut run) = runs.next() {
            while let Some(next) = runs.next_if(|next| next.start <= run.end) {
                run.end = next.end;
            }
            if visited < run.start {
                visit(disk, visited..run.start, false)?;
            }
            visited = run.end;
            visit(disk, run, true)?;
        }
        mapped = map.end.max(visited);
    }
    match visited < range.end {
        true => visit(disk, visited..range.end, false),
        false => Ok(()),
    }
}
