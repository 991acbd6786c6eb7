//! Makes the pointers in a position-independent ELF file's data point to where it has been loaded.
//!
//! Each is written from its entry's addend, so start-up code that does the same finds no harm done.

use std::ops::Range;

use vm_memory::{Bytes, VolatileSlice};

const DT_NULL: u64 = 0;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const R_RISCV_RELATIVE: u64 = 3;

/// `image` is the loaded file, which is linked for 0 and has the guest's address `base`. Entries of
/// other kinds, and whatever lies outside the image, are left to the program.
pub fn apply(image: VolatileSlice<'_>, dynamic: Range<u64>, base: u64) {
    let (mut start, mut size) = (0, 0);
    for [tag, value] in entries(image, dynamic).take_while(|[tag, _]| *tag != DT_NULL) {
        match tag {
            DT_RELA => start = value,
            DT_RELASZ => size = value,
            _ => {}
        }
    }
    for [place, kind, addend] in entries(image, start..start.saturating_add(size)) {
        if kind == R_RISCV_RELATIVE {
            let _ = image.write_obj(base.wrapping_add(addend).to_le(), place as usize);
        }
    }
}

/// A table whose entries have `N` words, as far as it is in the image.
fn entries<const N: usize>(
    image: VolatileSlice<'_>,
    table: Range<u64>,
) -> impl Iterator<Item = [u64; N]> {
    let end = table
        .end
        .min(image.len() as u64)
        .saturating_sub(8 * N as u64 - 1);
    (table.start..end).step_by(8 * N).map(move |at| {
        std::array::from_fn(|word| {
            u64::from_le(image.read_obj(at as usize + 8 * word).unwrap_or(0))
        })
    })
}
