//! Kernels: ELF and Image headers, bare, compressed or in U-Boot's files. What is accepted loads inside the guest's memory.

#![no_main]

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use arbitrary::Arbitrary;
use flate2::{Compression, Crc, write::GzEncoder};
use khv::boot::image::{Images, TREE_SIZE};
use khv::{Boot, Profile};
use khv_fuzz::{Length, Number};
use nix::sys::memfd::{MFdFlags, memfd_create};

const MEMORY: u64 = 4 << 20;
const BASE: u64 = 0x8020_0000;

#[derive(Arbitrary, Debug)]
struct Input {
    kind: Kind,
    /// An offset, a width and a value.
    changes: Vec<(u16, u8, Number)>,
    packing: Option<Packing>,
    wrapping: Option<Wrapping>,
    cut: Option<u16>,
    flat: bool,
    virt: bool,
    initrd: Option<Length>,
}

#[derive(Arbitrary, Debug)]
enum Kind {
    /// Whether it is position-independent, its entry, and each segment's five numbers, with
    /// whether it is the dynamic table.
    Elf(bool, Number, Vec<(bool, [Number; 5])>),
    /// Whether it has an EFI stub.
    Image(bool),
    Any(Vec<u8>),
}

#[derive(Arbitrary, Debug)]
struct Packing {
    zstd: bool,
    zboot: bool,
}

#[derive(Arbitrary, Debug)]
enum Wrapping {
    /// Its type, and where it is loaded and entered.
    Legacy(u8, u32, u32),
    /// The same two addresses, and words to overwrite.
    Fit(Number, Number, Vec<(u8, Number)>),
}

fn wrap(payload: Vec<u8>, wrapping: Wrapping) -> Vec<u8> {
    let sum = |bytes: &[u8]| {
        let mut crc = Crc::new();
        crc.update(bytes);
        crc.sum()
    };
    match wrapping {
        Wrapping::Legacy(kind, load, entry) => {
            let kind = u32::from_be_bytes([5, 26, kind % 16, 0]);
            let words = [
                0x2705_1956,
                0,
                0,
                payload.len() as u32,
                load,
                entry,
                sum(&payload),
                kind,
            ];
            let mut header = [words.map(u32::to_be_bytes).as_flattened(), &[0; 32]].concat();
            let own = sum(&header).to_be_bytes();
            header[4..8].copy_from_slice(&own);
            [header, payload].concat()
        }
        Wrapping::Fit(load, entry, changes) => {
            let mut bytes = fit(&payload, load.get(), entry.get()).unwrap();
            for (word, value) in changes {
                put(
                    &mut bytes,
                    4 * usize::from(word),
                    4,
                    value.get().swap_bytes() >> 32,
                );
            }
            bytes
        }
    }
}

fn fit(payload: &[u8], load: u64, entry: u64) -> vm_fdt::FdtWriterResult<Vec<u8>> {
    let mut tree = vm_fdt::FdtWriter::new()?;
    let root = tree.begin_node("")?;
    let outer = tree.begin_node("configurations")?;
    tree.property_string("default", "c")?;
    let inner = tree.begin_node("c")?;
    tree.property_string("kernel", "k")?;
    tree.end_node(inner)?;
    tree.end_node(outer)?;
    let (outer, inner) = (tree.begin_node("images")?, tree.begin_node("k")?);
    tree.property_u64("load", load)?;
    tree.property_u64("entry", entry)?;
    tree.property("data", payload)?;
    [inner, outer, root]
        .into_iter()
        .try_for_each(|node| tree.end_node(node))?;
    tree.finish()
}

fn put(bytes: &mut [u8], offset: usize, width: usize, value: u64) {
    let room = bytes.iter_mut().skip(offset).take(width);
    room.zip(value.to_le_bytes())
        .for_each(|(byte, new)| *byte = new);
}

fn build(kind: Kind) -> Vec<u8> {
    let mut bytes = vec![0; 1024];
    let mut put = |offset, width, value| put(&mut bytes, offset, width, value);
    match kind {
        Kind::Elf(movable, entry, segments) => {
            put(0, 8, u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"));
            put(16, 4, 243 << 16 | (2 + u64::from(movable)));
            put(24, 8, entry.get());
            put(32, 8, 64);
            put(54, 4, (segments.len().min(8) as u64) << 16 | 56);
            for (header, (dynamic, segment)) in (64..).step_by(56).zip(segments).take(8) {
                put(header, 4, 1 + u64::from(dynamic));
                for (field, number) in (header + 8..).step_by(8).zip(segment) {
                    put(field, 8, number.get());
                }
            }
        }
        Kind::Image(efi) => {
            put(0, 2, u64::from(efi) * 0x5a4d);
            put(56, 8, u64::from_le_bytes(*b"RSC\x05\x40\0\0\0"));
            put(68, 4, 1 << 16 | 0x5064);
        }
        Kind::Any(bytes) => return bytes,
    }
    bytes
}

fn pack(bytes: Vec<u8>, packing: Packing) -> Vec<u8> {
    let packed = if packing.zstd {
        // One frame, of one block that is stored as it is.
        let block = ((bytes.len() as u32) << 3 | 1).to_le_bytes();
        [b"\x28\xb5\x2f\xfd\0\x38", &block[..3], &bytes].concat()
    } else {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
        encoder.write_all(&bytes).unwrap();
        encoder.finish().unwrap()
    };
    let len = (packed.len() as u32).to_le_bytes();
    match packing.zboot {
        true => [b"MZ\0\0zimg\x10\0\0\0", &len[..], &packed].concat(),
        false => packed,
    }
}

fn file(bytes: &[u8]) -> (File, String) {
    let file = File::from(memfd_create("fuzz", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all_at(bytes, 0).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    (file, path)
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let mut bytes = build(input.kind);
    for (offset, width, value) in input.changes {
        put(
            &mut bytes,
            (offset % 1024).into(),
            1 << (width % 4),
            value.get(),
        );
    }
    if let Some(packing) = input.packing {
        bytes = pack(bytes, packing);
    }
    if let Some(wrapping) = input.wrapping {
        bytes = wrap(bytes, wrapping);
    }
    bytes.truncate(input.cut.map_or(usize::MAX, usize::from));
    let (kernel, initrd) = (file(&bytes), input.initrd.map(|len| file(&len.bytes())));
    let mut boot = Boot::new(&kernel.1);
    (boot.flat, boot.initrd) = (input.flat, initrd.as_ref().map(|file| (&file.1).into()));
    if input.virt {
        boot.machine = Profile::Virt;
    }
    let Ok(images) = Images::open(&boot, MEMORY) else {
        return;
    };
    assert!(images.footprint() <= MEMORY);

    // A write to where the tree goes, or past it, is a SIGBUS.
    let (memory, _) = file(&[]);
    memory.set_len(MEMORY - TREE_SIZE).unwrap();
    let base = images.wanted_base().filter(|&base| base < 1 << 56);
    let base = base.unwrap_or(BASE);
    if images.offset_in(base).is_ok() {
        let loaded = images.load(&memory, base).unwrap();
        let initrd = loaded.initrd.map(|range| range.start - base);
        assert!(loaded.entry - base < initrd.unwrap_or(MEMORY - TREE_SIZE));
        if let (Some(offset), Some(len)) = (initrd, input.initrd) {
            let mut found = vec![0; len.get()];
            memory.read_exact_at(&mut found, offset).unwrap();
            assert!(found == len.bytes());
        }
    }
});
