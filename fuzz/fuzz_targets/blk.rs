//! Block requests against a model: the image changes only as the requests that succeed say.

#![no_main]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arbitrary::Arbitrary;
use khv_blk::{Config, Disk, Engine};
use khv_fuzz::{Cuts, Driver, Length, Number, Used};
use khv_transport::Device;
use nix::sys::memfd::{MFdFlags, memfd_create};

const SIZE: usize = 64 << 10;
const READ: u32 = 0;
const WRITE: u32 = 1;
const FLUSH: u32 = 4;
const GET_ID: u32 = 8;
const DISCARD: u32 = 11;
const WRITE_ZEROES: u32 = 13;

#[derive(Arbitrary, Debug)]
struct Input {
    mapped: bool,
    read_only: bool,
    refused: u16,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Read(Number, Length, Cuts),
    Write(Number, Length, Cuts),
    /// A sector, a count and flags.
    Range(bool, [Number; 3], Cuts),
    Any(Number, Number, Length, Length, Cuts),
    Headless(u8, u8, Cuts),
    Configure(u8, [u8; 4]),
    Run,
    Restart,
    Succeed,
}

fn request(kind: u32, sector: u64, data: &[u8]) -> Vec<u8> {
    [&u64::from(kind).to_le_bytes(), &sector.to_le_bytes(), data].concat()
}

fn field(bytes: &[u8], offset: usize, len: usize) -> Option<usize> {
    let bytes = bytes.get(offset..offset + len)?.iter().rev();
    Some(bytes.fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

/// Carries a request out on the model, or gives `None` if it must be refused.
fn apply(used: &Used, model: &mut [u8], writable: bool) -> Option<()> {
    let (sent, room) = (used.request.get(16..)?, &used.reply[..used.reply.len() - 1]);
    let (kind, sector) = (field(&used.request, 0, 4)?, field(&used.request, 8, 8)?);
    let range = |sector: usize, len: usize| {
        let start = sector.checked_mul(512)?;
        len.is_multiple_of(512)
            .then_some(start..start.checked_add(len)?)
    };
    match kind as u32 {
        READ if sent.is_empty() => assert!(model.get(range(sector, room.len())?)? == room),
        WRITE if writable && room.is_empty() => {
            (model.get_mut(range(sector, sent.len())?)?).copy_from_slice(sent);
        }
        FLUSH | GET_ID => {}
        kind @ (DISCARD | WRITE_ZEROES) if writable && sent.len() == 16 => {
            (field(sent, 12, 4)? <= usize::from(kind == WRITE_ZEROES)).then_some(())?;
            let range = range(field(sent, 0, 8)?, field(sent, 8, 4)? * 512)?;
            // A hole in a memfd reads as zeros.
            model.get_mut(range)?.fill(0);
        }
        _ => return None,
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let image = File::from(memfd_create("image", MFdFlags::MFD_CLOEXEC).unwrap());
    let mut model = b"7 bytes".repeat(SIZE / 7 + 1);
    model.truncate(SIZE);
    image.write_all_at(&model, 0).unwrap();
    let mut config = Config::default();
    config.engine = Some([Engine::Sync, Engine::Mmap][usize::from(input.mapped)]);
    config.read_only = input.read_only;
    let disk = Disk::open(format!("/proc/self/fd/{}", image.as_raw_fd()), &config).unwrap();
    let mut driver = Driver::new(Arc::new(disk.clone()), input.refused.into());

    let mut had_no_status = false;
    for step in input.steps.into_iter().take(64).chain([Step::Run]) {
        let mut add = |request: Vec<u8>, room, cuts| {
            had_no_status |= driver.add(0, &request, room, cuts) && room == 0;
        };
        match step {
            Step::Read(at, len, cuts) => add(request(READ, at.get(), &[]), len.get() + 1, cuts),
            Step::Write(at, len, cuts) => add(request(WRITE, at.get(), &len.bytes()), 1, cuts),
            Step::Range(zero, fields, cuts) => {
                let [sector, count, flags] = fields.map(|field| field.get().to_le_bytes());
                let range = [&sector, &count[..4], &flags[..4]].concat();
                let kind = if zero { WRITE_ZEROES } else { DISCARD };
                add(request(kind, 0, &range), 1, cuts);
            }
            Step::Any(kind, at, sent, room, cuts) => {
                let request = request(kind.get() as u32, at.get(), &sent.bytes());
                add(request, room.get(), cuts);
            }
            Step::Headless(len, room, cuts) => add(vec![0; (len % 16).into()], room.into(), cuts),
            Step::Configure(offset, bytes) => disk.write_config(offset.into(), &bytes),
            Step::Restart => driver.restart(0),
            Step::Succeed => driver.succeed(),
            Step::Run => {
                // These engines act in the ring's order, but a write may wait for its flush.
                let mut completed = driver.run();
                completed.sort_by_key(|used| used.number);
                for used in completed {
                    let valid = apply(&used, &mut model, !input.read_only).is_some();
                    assert_eq!(used.reply.last() == Some(&0), valid);
                    assert!(used.len >= 1);
                }
                assert!(had_no_status || driver.in_flight(0) == 0);
            }
        }
    }
    let mut found = vec![0; SIZE + 1];
    assert_eq!(image.read_at(&mut found, 0).unwrap(), SIZE);
    assert!(found[..SIZE] == model, "the image differs from the model");
});
