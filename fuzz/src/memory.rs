//! A guest's memory, beside a record of what it should hold.

use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;

use khv_transport::Memory;
use khv_transport::vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect};

const PAGE: usize = 4096;
/// The two regions meet here in the guest. In this process a closed page lies on each side of both.
const SEAM: u64 = GuestMemory::BASE + 2 * PAGE as u64;
const REGIONS: [Range<u64>; 2] = [GuestMemory::BASE..SEAM, SEAM..GuestMemory::END];

thread_local! {
    /// Both are reused: mapping them takes longer than most inputs do.
    static START: *mut u8 = map();
    static EXPECTED: RefCell<Vec<u8>> = RefCell::new(vec![0; offset(GuestMemory::END)]);
}

/// One exists at a time.
#[derive(Clone, Copy)]
pub struct GuestMemory(());

impl GuestMemory {
    pub const BASE: u64 = 0x8000_0000;
    pub const END: u64 = Self::BASE + (256 << 10);

    pub fn zeroed() -> Self {
        for (host, range) in pieces(Self::BASE..Self::END) {
            // SAFETY: a piece is mapped.
            unsafe { host.write_bytes(0, range.len()) };
        }
        EXPECTED.with_borrow_mut(|expected| {
            // SAFETY: it is the whole vector. `fill` would be a loop, with a sanitizer's check a byte.
            unsafe { expected.as_mut_ptr().write_bytes(0, expected.len()) }
        });
        Self(())
    }

    /// As a device sees it.
    pub fn table(self) -> Memory {
        let regions = pieces(Self::BASE..Self::END).map(|(host, range)| {
            let access = (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE).bits();
            // SAFETY: the piece stays mapped for ever.
            let region = unsafe { MmapRegion::<()>::build_raw(host, range.len(), access, 0) };
            let address = GuestAddress(Self::BASE + range.start as u64);
            GuestRegionMmap::new(region.unwrap(), address).unwrap()
        });
        Memory::new(GuestMemoryMmap::from_regions(regions.collect()).unwrap())
    }

    /// Where a range is in this process, if it is all in memory.
    pub fn locate(self, address: u64, len: u64) -> Option<Vec<(*mut u8, usize)>> {
        let end = address.checked_add(len)?;
        let pieces = pieces(address..end).map(|(host, range)| (host, range.len()));
        (len == 0 || (address >= Self::BASE && end <= Self::END)).then(|| pieces.collect())
    }

    pub fn read(self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        for (host, range) in pieces(address..address + len as u64) {
            // SAFETY: a piece is mapped, and no device runs meanwhile.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(host, range.len()) });
        }
        bytes
    }

    pub fn number(self, address: u64, width: usize) -> u64 {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(&self.read(address, width));
        u64::from_le_bytes(bytes)
    }

    pub fn write(self, address: u64, bytes: &[u8]) {
        for (host, range) in pieces(address..address + bytes.len() as u64) {
            let part = &bytes[range.start - offset(address)..][..range.len()];
            // SAFETY: a piece is mapped.
            unsafe { host.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        }
        self.expect(address, bytes);
    }

    /// The device should have written these bytes.
    pub fn expect(self, address: u64, bytes: &[u8]) {
        if !bytes.is_empty() {
            EXPECTED.with_borrow_mut(|expected| {
                expected[offset(address)..][..bytes.len()].copy_from_slice(bytes);
            });
        }
    }

    /// The device was free to write here.
    pub fn accept(self, address: u64, len: usize) {
        self.expect(address, &self.read(address, len));
    }

    /// Panics if any other byte has changed.
    pub fn check(self) {
        EXPECTED.with_borrow(|expected| {
            for (host, range) in pieces(Self::BASE..Self::END) {
                // SAFETY: as in `read`.
                let found = unsafe { std::slice::from_raw_parts(host, range.len()) };
                if *found != expected[range.clone()] {
                    let wrong = range.zip(found).find(|(at, byte)| expected[*at] != **byte);
                    panic!("a byte of guest memory is wrong (offset, value): {wrong:x?}");
                }
            }
        });
    }
}

fn offset(address: u64) -> usize {
    (address - GuestMemory::BASE) as usize
}

/// The parts of a range that lie in each region: where each is mapped, and its offsets in memory.
fn pieces(range: Range<u64>) -> impl Iterator<Item = (*mut u8, Range<usize>)> {
    pieces_at(START.with(|start| *start), range)
}

fn pieces_at(mapping: *mut u8, range: Range<u64>) -> impl Iterator<Item = (*mut u8, Range<usize>)> {
    (1..).zip(REGIONS).filter_map(move |(gaps, region)| {
        let (start, end) = (range.start.max(region.start), range.end.min(region.end));
        (start < end).then(|| {
            let host = mapping.wrapping_add(offset(start) + gaps * PAGE);
            (host, offset(start)..offset(end))
        })
    })
}

fn map() -> *mut u8 {
    let len = NonZeroUsize::new(offset(GuestMemory::END) + 3 * PAGE).unwrap();
    // SAFETY: the kernel picks an unused address.
    let mapping = unsafe { mmap_anonymous(None, len, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE) };
    let mapping = mapping.unwrap().as_ptr().cast();
    for (host, range) in pieces_at(mapping, GuestMemory::BASE..GuestMemory::END) {
        let host = NonNull::new(host).unwrap();
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the piece is a part of the new mapping.
        unsafe { mprotect(host.cast(), range.len(), access) }.unwrap();
    }
    mapping
}
