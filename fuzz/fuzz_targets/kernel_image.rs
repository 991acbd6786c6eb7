//! Kernels: ELF and Image headers, bare or compressed. What is accepted loads inside the guest's memory.

#![no_main]

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use arbitrary::Arbitrary;
use flate2::{Compression, write::GzEncoder};
use khv::Boot;
use khv::boot::image::{Images, TREE_SIZE};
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
    cut: Option<u16>,
    flat: bool,
    initrd: Option<Length>,
}

#[derive(Arbitrary, Debug)]
enum Kind {
    /// Whether it is position-independent, its entry, and each segment's five numbers.
    Elf(bool, Number, Vec<[Number; 5]>),
    /// Whether it has an EFI stub.
    Image(bool),
    Any(Vec<u8>),
}

#[derive(Arbitrary, Debug)]
struct Packing {
    zstd: bool,
    zboot: bool,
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
            for (header, segment) in (64..).step_by(56).zip(segments).take(8) {
                put(header, 4, 1);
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
    bytes.truncate(input.cut.map_or(usize::MAX, usize::from));
    let (kernel, initrd) = (file(&bytes), input.initrd.map(|len| file(&len.bytes())));
    let mut boot = Boot::new(&kernel.1);
    (boot.flat, boot.initrd) = (input.flat, initrd.as_ref().map(|file| (&file.1).into()));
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
