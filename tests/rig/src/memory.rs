//! Guest memory that a daemon can map.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::Relaxed};

use nix::sys::memfd::{MFdFlags, memfd_create};
use vm_memory::{ByteValued, FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap};

/// One memfd-backed region of guest memory, with a bump allocator. Clones share it.
///
/// Addresses are guest-physical. Every access is checked, and panics outside the region.
#[derive(Clone)]
pub struct Memory(Arc<Region>);

struct Region {
    mapping: GuestMemoryMmap,
    file: File,
    host: usize,
    size: u64,
    next: AtomicU64,
}

pub(crate) fn memfd(name: &str, size: u64) -> File {
    let file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC).expect("memfd_create"));
    file.set_len(size).expect("size a memfd");
    file
}

impl Memory {
    /// The first address. Not zero, so that taking an address for an offset shows.
    pub const BASE: u64 = 0x1000_0000;

    /// `size` bytes of zeros. Pages cost nothing until they are touched.
    pub fn new(size: usize) -> Self {
        let file = memfd("guest", size as u64);
        let backing = FileOffset::new(file.try_clone().expect("dup"), 0);
        let region = GuestRegionMmap::from_range(GuestAddress(Self::BASE), size, Some(backing))
            .expect("map guest memory");
        Self(Arc::new(Region {
            host: region.as_ptr() as usize,
            mapping: GuestMemoryMmap::from_regions(vec![region]).expect("one region"),
            file,
            size: size as u64,
            next: AtomicU64::new(Self::BASE),
        }))
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.0.size
    }

    /// The first address past the end.
    pub fn end(&self) -> u64 {
        Self::BASE + self.size()
    }

    /// The memfd.
    pub fn file(&self) -> &File {
        &self.0.file
    }

    /// The same memory, for a device that is embedded in the test.
    pub fn mapping(&self) -> &GuestMemoryMmap {
        &self.0.mapping
    }

    /// Reserves `len` bytes for good: page-aligned from a page up, else on a cache line.
    #[track_caller]
    pub fn alloc(&self, len: usize) -> u64 {
        let align = if len >= 4096 { 4096 } else { 64 };
        let after = |next: u64| Some(next.next_multiple_of(align) + len as u64);
        match self.0.next.fetch_update(Relaxed, Relaxed, |next| {
            after(next).filter(|&end| end <= self.end())
        }) {
            Ok(next) => next.next_multiple_of(align),
            Err(_) => panic!("{} bytes of guest memory are used up", self.size()),
        }
    }

    /// Reserves room for `bytes`, and copies them there.
    #[track_caller]
    pub fn alloc_with(&self, bytes: &[u8]) -> u64 {
        let address = self.alloc(bytes.len());
        self.write(address, bytes);
        address
    }

    /// Where `len` bytes at `address` are mapped in this process.
    #[inline]
    #[track_caller]
    pub fn pointer(&self, address: u64, len: usize) -> *mut u8 {
        let offset = address.wrapping_sub(Self::BASE);
        assert!(
            offset <= self.0.size && len as u64 <= self.0.size - offset,
            "{len} bytes at {address:#x} are outside guest memory"
        );
        (self.0.host + offset as usize) as *mut u8
    }

    /// Copies `bytes` in.
    #[inline]
    #[track_caller]
    pub fn write(&self, address: u64, bytes: &[u8]) {
        let to = self.pointer(address, bytes.len());
        // SAFETY: `pointer` checked the range, and no slice of the mapping is ever handed out.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Sets `len` bytes to `byte`.
    #[track_caller]
    pub fn fill(&self, address: u64, len: usize, byte: u8) {
        // SAFETY: as in `write`.
        unsafe { self.pointer(address, len).write_bytes(byte, len) }
    }

    /// Copies bytes out.
    #[inline]
    #[track_caller]
    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        let from = self.pointer(address, bytes.len());
        // SAFETY: as in `write`.
        unsafe { from.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Copies `len` bytes out.
    #[track_caller]
    pub fn read_vec(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.read(address, &mut bytes);
        bytes
    }

    /// Reads a value, at any alignment.
    #[inline]
    #[track_caller]
    pub fn load<T: ByteValued>(&self, address: u64) -> T {
        let mut value = T::zeroed();
        self.read(address, value.as_mut_slice());
        value
    }

    /// Writes a value, at any alignment.
    #[inline]
    #[track_caller]
    pub fn store<T: ByteValued>(&self, address: u64, value: T) {
        self.write(address, value.as_slice());
    }

    /// A ring's index or flags, which both sides access at once.
    #[inline]
    pub(crate) fn atomic(&self, address: u64) -> &AtomicU16 {
        assert!(address.is_multiple_of(2), "{address:#x} is not aligned");
        // SAFETY: in range and aligned, and the mapping lives as long as `self`.
        unsafe { AtomicU16::from_ptr(self.pointer(address, 2).cast()) }
    }
}
