//! Kernels made to order.

#![allow(dead_code, reason = "each test binary uses some")]

pub const MIB: u64 = 1 << 20;

pub fn put(bytes: &mut [u8], offset: usize, data: &[u8]) {
    bytes[offset..offset + data.len()].copy_from_slice(data);
}

/// A RISC-V Image of `len` bytes that takes `size` in memory.
pub fn image(len: usize, size: u64) -> Vec<u8> {
    let mut bytes: Vec<u8> = (0..len).map(|index| (index % 251) as u8 + 1).collect();
    bytes[..64].fill(0);
    put(&mut bytes, 8, &(2 * MIB).to_le_bytes());
    put(&mut bytes, 16, &size.to_le_bytes());
    put(&mut bytes, 48, b"RISCV\0\0\0RSC\x05");
    bytes
}

/// Like [`image`], with the PE header of an EFI stub, whose one section ends with the file.
pub fn efi_image(len: usize, size: u64) -> Vec<u8> {
    let mut bytes = image(len, size);
    bytes[64..256].fill(0);
    put(&mut bytes, 0, b"MZ");
    put(&mut bytes, 60, &[64]);
    put(&mut bytes, 64, b"PE\0\0\x64\x50\x01\0");
    put(&mut bytes, 88 + 16, &(len as u32 - 256).to_le_bytes());
    put(&mut bytes, 88 + 20, &256u32.to_le_bytes());
    bytes
}

/// One loadable segment: its virtual and physical address, its bytes, and its size in memory.
pub struct Segment<'a>(pub u64, pub u64, pub &'a [u8], pub u64);

pub fn elf(kind: u8, entry: u64, segments: &[Segment<'_>]) -> Vec<u8> {
    let mut bytes = vec![0; 64 + 56 * segments.len()];
    put(&mut bytes, 0, b"\x7fELF\x02\x01\x01");
    put(&mut bytes, 16, &[kind, 0, 243]);
    put(&mut bytes, 24, &entry.to_le_bytes());
    put(&mut bytes, 32, &[64]);
    put(&mut bytes, 54, &[56, 0, segments.len() as u8]);
    for (index, &Segment(virt, phys, data, size)) in segments.iter().enumerate() {
        let fields = [1, bytes.len() as u64, virt, phys, data.len() as u64, size];
        put(
            &mut bytes,
            64 + 56 * index,
            fields.map(u64::to_le_bytes).as_flattened(),
        );
        bytes.extend(data);
    }
    bytes
}

pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
