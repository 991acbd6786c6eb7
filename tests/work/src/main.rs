//! Workloads for `cargo xtask bench paper`. Each run prints `run NAME SECONDS`, and lies between two
//! marks for `tests/counter`. On hardware a mark does nothing.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

const USAGE: &str = "usage: khv-work mark | khv-work fifo WORD... | khv-work NAME RUNS (ring LAPS | cpu STEPS | memory MIB | \
                     read COUNT FILE | single FILE | command WORD...)";

fn mark() {
    #[cfg(target_arch = "riscv64")]
    // SAFETY: a hint, which changes no state.
    unsafe {
        std::arch::asm!("slti x0, x0, 0x6b1");
    }
}

/// A first run that is not counted warms the caches.
fn measure(name: &str, runs: u32, mut work: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    work()?;
    let mut report = String::new();
    for _ in 0..runs {
        let start = Instant::now();
        mark();
        work()?;
        mark();
        report += &format!("run {name} {}\n", start.elapsed().as_secs_f64());
    }
    // Only now, as printing costs each contender something else.
    io::stdout().write_all(report.as_bytes())
}

/// As `lat_ctx -s 16 8`: eight processes pass a token round, and each sums 16 KiB when it has it.
fn ring(laps: u64) -> io::Result<impl FnMut() -> io::Result<()>> {
    let data = vec![1u64; (16 << 10) / 8];
    let sum = move || black_box(black_box(&data).iter().sum::<u64>());
    let (mut last, mut first) = io::pipe()?;
    for _ in 1..8 {
        let (next, mut onward) = io::pipe()?;
        // SAFETY: the process has one thread.
        match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error()),
            0 => {
                drop(first);
                while last.read_exact(&mut [0]).is_ok() {
                    sum();
                    onward.write_all(&[0])?;
                }
                std::process::exit(0);
            }
            _ => last = next,
        }
    }
    Ok(move || {
        (0..laps).try_for_each(|_| {
            sum();
            first.write_all(&[0])?;
            last.read_exact(&mut [0])
        })
    })
}

fn cpu(steps: u64) {
    let step = |state: u64, _| (state ^ state >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) + 1;
    black_box((0..black_box(steps)).fold(1, step));
}

/// Faults fresh memory in, and then touches its pages in an order that no TLB can follow.
fn memory(mebibytes: u64) {
    let mut bytes = vec![0u8; (mebibytes as usize) << 20];
    let pages = bytes.len() / 4096;
    for turn in 0..16 * pages {
        bytes[turn * 4099 % pages * 4096 + turn % 4096] += 1;
    }
    black_box(bytes);
}

/// Direct reads of 4 KiB, with none of fio's own work between them. Each number is another place.
fn reader(path: &str) -> io::Result<impl FnMut(u64) -> io::Result<()>> {
    #[repr(align(4096))]
    struct Page([u8; 4096]);

    let mut options = File::options();
    let mut file = options.read(true).custom_flags(libc::O_DIRECT).open(path)?;
    let pages = io::Seek::seek(&mut file, io::SeekFrom::End(0))? / 4096;
    let mut page = Box::new(Page([0; 4096]));
    Ok(move |at| file.read_exact_at(&mut page.0, at * 4099 % pages * 4096))
}

fn read(count: u64, path: &str) -> io::Result<impl FnMut() -> io::Result<()>> {
    let mut read = reader(path)?;
    Ok(move || (0..count).try_for_each(&mut read))
}

/// One read for each run, of a place that has been read before.
fn single(runs: u32, path: &str) -> io::Result<impl FnMut() -> io::Result<()>> {
    let (mut read, mut places) = (reader(path)?, 0..=runs.into());
    places.clone().try_for_each(&mut read)?;
    Ok(move || read(places.next().unwrap_or(0)))
}

fn command(words: &[&str]) -> io::Result<()> {
    let mut command = Command::new(words[0]);
    let status = command.args(&words[1..]).stdout(Stdio::null()).status()?;
    let failure = || io::Error::other(format!("{words:?}: {status}"));
    status.success().then_some(()).ok_or_else(failure)
}

/// As `chrt -f 1`, which the sample guest lacks. Returns only if it fails.
fn exec_under_fifo(words: &[&str]) -> io::Error {
    let priority = libc::sched_param { sched_priority: 1 };
    // SAFETY: the call only reads the structure.
    match unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &priority) } {
        0 => Command::new(words[0]).args(&words[1..]).exec(),
        _ => io::Error::last_os_error(),
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let words = Vec::from_iter(std::env::args().skip(1));
    let words = Vec::from_iter(words.iter().map(String::as_str));
    let (name, runs, work) = match words[..] {
        ["mark"] => {
            mark();
            return Ok(());
        }
        ["fifo", _, ..] => return Err(exec_under_fifo(&words[1..]).into()),
        [name, runs, ref work @ ..] => (name, runs.parse()?, work),
        _ => return Err(USAGE.into()),
    };
    let plainly = |work: fn(u64), size| {
        measure(name, runs, || {
            work(size);
            Ok(())
        })
    };
    Ok(match work {
        ["ring", laps] => measure(name, runs, ring(laps.parse()?)?),
        ["cpu", steps] => plainly(cpu, steps.parse()?),
        ["memory", size] => plainly(memory, size.parse()?),
        ["read", count, path] => measure(name, runs, read(count.parse()?, path)?),
        ["single", path] => measure(name, runs, single(runs, path)?),
        ["command", words @ ..] if !words.is_empty() => measure(name, runs, || command(words)),
        _ => return Err(USAGE.into()),
    }?)
}
