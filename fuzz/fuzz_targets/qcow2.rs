//! A small qcow2 image with any of its fields and table entries changed, opened and then used.
//!
//! It is refused or served, with no panic or hang. Its backing file never changes, nor does the image
//! itself when it is read-only; and a sound one reads back what was written.

#![no_main]

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arbitrary::Arbitrary;
use khv_blk::{Config, Disk, Engine, Format};
use khv_fuzz::{Cuts, Driver, Length, Number};

const CLUSTERS: usize = 8;
/// The offset and width of each field of the header, but for those that name the backing file.
#[rustfmt::skip]
const FIELDS: [(usize, usize); 17] = [
    (0, 4), (4, 4), (20, 4), (24, 8), (32, 4), (36, 4), (40, 8), (48, 8), (56, 4), (60, 4), (64, 8),
    (72, 8), (80, 8), (88, 8), (96, 4), (100, 4), (104, 1),
];
/// No change reaches the name, so the fuzzer opens only these, in its own folder.
const BACKING_NAMES: [&[u8; 4]; 3] = [b"base", b"self", b"none"];
const NAME_AT: usize = 256;

thread_local! {
    static DIR: tempfile::TempDir = tempfile::tempdir().unwrap();
}

#[derive(Arbitrary, Clone, Copy, Debug, Default, PartialEq)]
enum Kind {
    #[default]
    Plain,
    Version2,
    Extended,
    Zstd,
    External,
}

#[derive(Arbitrary, Debug, Default)]
struct Input {
    kind: Kind,
    bitmap: bool,
    backing: Option<(u8, bool)>,
    dirty: bool,
    read_only: bool,
    changes: Vec<Change>,
    /// A request's type, its sector and its sectors.
    requests: Vec<(u8, Number, u8)>,
}

#[derive(Arbitrary, Debug)]
enum Change {
    Field(u8, Number),
    /// A table, an entry of it, and the entry's top byte and the rest.
    Entry(u8, u8, u8, Number),
}

fn put(image: &mut [u8], offset: usize, width: usize, value: u64) {
    image[offset..][..width].copy_from_slice(&value.to_be_bytes()[8 - width..]);
}

/// Its clusters are the header, the refcount table and block, the L1 and L2 tables, data, and a
/// bitmap's directory and table.
fn build(input: &Input) -> Vec<u8> {
    let (version, bits, features) = match input.kind {
        Kind::Plain => (3, 9, 0),
        Kind::Version2 => (2, 9, 0),
        Kind::Extended => (3, 14, 16),
        Kind::Zstd => (3, 9, 8),
        Kind::External => (3, 9, 4),
    };
    let size = 1 << bits;
    let mut image = vec![0; CLUSTERS * size];
    let at = |cluster: usize| (cluster * size) as u64;
    let (features, bitmap) = (
        features | u64::from(input.dirty),
        input.bitmap && version == 3,
    );
    #[rustfmt::skip]
    let header = [
        0x5146_49fb, version, bits, 128 << 10, 0, 4, at(3), at(1), 1, 0, 0, features, 0,
        bitmap.into(), 4, 112, (input.kind == Kind::Zstd).into(),
    ];
    let (fields, mut extension) = if version == 2 { (11, 72) } else { (17, 112) };
    for ((offset, width), value) in FIELDS.into_iter().zip(header).take(fields) {
        put(&mut image, offset, width, value);
    }
    put(&mut image, size, 8, at(2));
    (0..CLUSTERS).for_each(|cluster| put(&mut image, 2 * size + 2 * cluster, 2, 1));
    put(&mut image, 3 * size, 8, 1 << 63 | at(4));
    let data = if input.kind == Kind::External { 0 } else { 5 };
    put(&mut image, 4 * size, 8, 1 << 63 | at(data));
    if input.kind == Kind::Extended {
        put(&mut image, 4 * size + 8, 8, 0x00ff_0000_0000_ff0f);
    }
    if bitmap {
        let directory = [at(7), 1 << 32 | 2, 0x0109_0001 << 32, 0x62 << 56];
        let pointer = [0x2385_2875 << 32 | 24, 1 << 32, 32, at(6)];
        for (start, words) in [(6 * size, directory), (extension, pointer)] {
            (0..4).for_each(|nth| put(&mut image, start + nth * 8, 8, words[nth]));
        }
        extension += 32;
    }
    if let Some((name, raw)) = input.backing {
        let format: &[u8] = if raw { b"raw" } else { b"qcow2" };
        put(&mut image, 8, 8, NAME_AT as u64);
        put(&mut image, 16, 4, 4);
        put(
            &mut image,
            extension,
            8,
            0xe279_2aca << 32 | format.len() as u64,
        );
        image[extension + 8..][..format.len()].copy_from_slice(format);
        image[NAME_AT..][..4].copy_from_slice(BACKING_NAMES[usize::from(name % 3)]);
    }
    for change in &input.changes {
        match *change {
            Change::Field(field, value) => {
                let (offset, width) = FIELDS[usize::from(field) % FIELDS.len()];
                put(&mut image, offset, width, value.get());
            }
            Change::Entry(table, entry, top, rest) => {
                let offset =
                    (1 + usize::from(table) % (CLUSTERS - 1)) * size + usize::from(entry % 64) * 8;
                put(&mut image, offset, 8, u64::from(top) << 56 | rest.get());
            }
        }
    }
    image
}

fn serve(disk: Disk, input: &Input) {
    let size = disk.size();
    let mut driver = Driver::new(Arc::new(disk), 0);
    let mut ask = |kind: u64, sector: u64, data: &[u8], room: usize| {
        let request = [&kind.to_le_bytes(), &sector.to_le_bytes(), data].concat();
        assert!(driver.add(0, &request, room + 1, Cuts::default()));
        let mut reply = driver.run().pop().expect("the request completes").reply;
        (reply.pop() == Some(0)).then_some(reply)
    };
    for &(kind, sector, sectors) in input.requests.iter().take(12) {
        let (sector, data) = (sector.get(), Length::Sectors(sectors).bytes());
        let range = [sector, data.len() as u64 / 512].map(u64::to_le_bytes);
        let (done, expected) = match kind % 5 {
            0 => (ask(0, sector, &[], data.len()), None),
            1 => (ask(1, sector, &data, 0), Some(data.clone())),
            2 => (ask(4, 0, &[], 0), None),
            3 => (ask(11, 0, range.as_flattened(), 0), None),
            _ => (
                ask(13, 0, range.as_flattened(), 0),
                Some(vec![0; data.len()]),
            ),
        };
        let fits = sector.saturating_mul(512).saturating_add(data.len() as u64) <= size;
        if input.changes.is_empty() && !input.read_only && fits {
            assert!(done.is_some());
            assert!(expected.is_none() || ask(0, sector, &[], data.len()) == expected);
        }
    }
}

fn run(input: &Input, dir: &Path) {
    let (image, path) = (build(input), dir.join("self"));
    let base = build(&Input::default());
    // A new file, without the last one's record of a failed flush.
    let _ = fs::remove_file(&path);
    fs::write(&path, &image).unwrap();
    fs::write(dir.join("base"), &base).unwrap();

    let mut config = Config::default();
    (config.format, config.read_only) = (Some(Format::Qcow2), input.read_only);
    config.lock_timeout = Duration::ZERO;
    config.backing = vec![dir.into()];
    // The others complete requests later, and from other threads.
    config.engine = Some(Engine::Sync);
    if input.kind == Kind::External {
        fs::write(dir.join("data"), vec![7; 128 << 10]).unwrap();
        config.data_file = Some(dir.join("data"));
    }
    match Disk::open(&path, &config) {
        Ok(disk) => serve(disk, input),
        Err(error) => assert!(
            !input.changes.is_empty() || input.backing.is_some(),
            "{error}"
        ),
    }
    assert!(fs::read(dir.join("base")).unwrap() == base);
    assert!(!input.read_only || fs::read(&path).unwrap() == image);
}

libfuzzer_sys::fuzz_target!(|input: Input| DIR.with(|dir| run(&input, dir.path())));
