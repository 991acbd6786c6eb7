//! What the ring uses as `std::sync::atomic`. It passes each access to guest memory on to loom.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
pub use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

use loom::sync::atomic::AtomicU32 as Word;

pub const MEMORY_SIZE: usize = 64;

/// Gives guest memory its addresses. Nothing is ever stored here.
#[repr(align(16))]
struct Addresses([u8; MEMORY_SIZE]);
static ADDRESSES: Addresses = Addresses([0; MEMORY_SIZE]);

/// A kind of barrier in the ring's code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Barrier {
    Acquire,
    Release,
    Fence,
}

// All of a model's threads run on the thread of its test.
thread_local! {
    static WORDS: RefCell<Vec<Rc<Word>>> = const { RefCell::new(Vec::new()) };
    static LEFT_OUT: Cell<Option<Barrier>> = const { Cell::new(None) };
}

/// Starts an execution, in which guest memory is all zeros and the ring lacks one kind of barrier.
pub fn reset(left_out: Option<Barrier>) {
    WORDS.set((0..MEMORY_SIZE / 2).map(|_| Rc::default()).collect());
    LEFT_OUT.set(left_out);
}

pub fn host_address(address: u64) -> *mut u8 {
    ADDRESSES.0[address as usize..].as_ptr().cast_mut()
}

/// The field of 16 or 32 bits at a guest's address.
pub fn word(address: u64) -> Rc<Word> {
    WORDS.with_borrow(|words| words[address as usize / 2].clone())
}

fn word_at<T>(host: *const T) -> Rc<Word> {
    word((host.addr() - host_address(0).addr()) as u64)
}

fn unless_left_out(barrier: Barrier, order: Ordering) -> Ordering {
    match LEFT_OUT.get() == Some(barrier) {
        true => Ordering::Relaxed,
        false => order,
    }
}

pub fn fence(order: Ordering) {
    if LEFT_OUT.get() != Some(Barrier::Fence) {
        loom::sync::atomic::fence(order);
    }
}

pub type AtomicU16 = Atomic<u16>;
pub type AtomicU32 = Atomic<u32>;

/// Has the size of a `T`, and uses only its own address.
#[repr(transparent)]
pub struct Atomic<T>(T);

impl<T: Into<u32> + TryFrom<u32, Error: std::fmt::Debug>> Atomic<T> {
    /// # Safety
    ///
    /// `host` must be aligned, and inside guest memory.
    pub unsafe fn from_ptr<'a>(host: *mut T) -> &'a Self {
        // SAFETY: guest memory is static, and never written.
        unsafe { &*host.cast() }
    }

    pub fn as_ptr(&self) -> *const T {
        &self.0
    }

    pub fn load(&self, order: Ordering) -> T {
        let value = word_at(self).load(unless_left_out(Barrier::Acquire, order));
        value.try_into().unwrap()
    }

    pub fn store(&self, value: T, order: Ordering) {
        word_at(self).store(value.into(), unless_left_out(Barrier::Release, order));
    }
}
