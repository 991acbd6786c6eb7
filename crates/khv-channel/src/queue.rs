//! A queue of messages of one type. `docs/abi.md` has its layout, which `khv_channel.h` shares.
//!
//! Each side keeps its own place and the queue's shape to itself, and takes no index or length from
//! the memory unchecked. Whatever a peer stores there, a call ends at once and stays in the region.

use core::fmt;
use core::marker::PhantomData;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU64, fence};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::members::{Doorbell, Members};
use crate::region::Region;

// The sender's words, and in the next cache line the receiver's.
const HEAD: usize = 0;
const SHAPE: usize = 1;
const TAIL: usize = 8;
const POLLING: usize = 9;
const SLOTS: usize = 16;

/// A type for which any bytes are a value. Derive zerocopy's three traits for it.
pub trait Message: FromBytes + IntoBytes + Immutable {}

impl<T: FromBytes + IntoBytes + Immutable> Message for T {}

/// Why a queue did not do what was asked. Each of the last four leaves it usable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// This member may only read the channel.
    ReadOnly,
    /// The region has no room for one message.
    TooSmall,
    /// The receiver has yet to take the oldest message.
    Full,
    /// This many messages were overwritten before they were received.
    Lost(u64),
    /// The sender has messages of another size, or another part of the channel.
    Mismatch,
    /// Somebody has overwritten the queue's own words. What was in it is dropped.
    Damaged,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReadOnly => "this member may only read the channel",
            Self::TooSmall => "the region has no room for one message",
            Self::Full => "the queue is full",
            Self::Lost(count) => return write!(f, "{count} messages were overwritten unread"),
            Self::Mismatch => "the sender has another type of message, or another region",
            Self::Damaged => "a peer has damaged the queue",
        })
    }
}

impl core::error::Error for Error {}

/// Each slot has its message's number plus 1, or 0 while it is being written, and then the message.
#[derive(Debug)]
struct Queue<'a, T> {
    region: Region<'a>,
    capacity: u64,
    message: PhantomData<T>,
}

impl<'a, T> Queue<'a, T> {
    const SLOT: usize = 1 + size_of::<T>().div_ceil(8);

    fn new(region: Region<'a>) -> Result<Self, Error> {
        match region.words().len().saturating_sub(SLOTS) / Self::SLOT {
            0 => Err(Error::TooSmall),
            capacity => Ok(Self {
                region,
                capacity: capacity as u64,
                message: PhantomData,
            }),
        }
    }

    fn word(&self, index: usize) -> &'a AtomicU64 {
        &self.region.words()[index]
    }

    fn slot(&self, number: u64) -> (&'a AtomicU64, &'a [AtomicU64]) {
        let first = SLOTS + (number % self.capacity) as usize * Self::SLOT;
        (
            self.word(first),
            &self.region.words()[first + 1..first + Self::SLOT],
        )
    }

    fn shape(&self) -> u64 {
        (size_of::<T>() as u64) << 32 ^ self.capacity
    }
}

/// The one end of a queue that sends. It never waits.
#[derive(Debug)]
pub struct Sender<'a, T, D> {
    queue: Queue<'a, T>,
    doorbell: &'a D,
    head: u64,
}

impl<'a, T: Message, D: Doorbell> Sender<'a, T, D> {
    /// It goes on after the last message that an earlier sender left in the region.
    pub fn new(region: Region<'a>, doorbell: &'a D) -> Result<Self, Error> {
        if !region.is_writable() {
            return Err(Error::ReadOnly);
        }
        let queue = Queue::new(region)?;
        let head = queue.word(HEAD).load(Relaxed);
        Ok(Self {
            queue,
            doorbell,
            head,
        })
    }

    /// Sends a message unless the queue is full. It needs a receiver that may write to the channel,
    /// as only that can say what it has taken.
    pub fn send(&mut self, message: &T) -> Result<(), Error> {
        // Pairs with the release in `advance`: the receiver has finished with the slot.
        let tail = self.queue.word(TAIL).load(Acquire);
        let used = self.head.wrapping_sub(tail);
        if used >= self.queue.capacity {
            // If a third party has damaged either index, this has the receiver put its own right.
            if used > self.queue.capacity || self.queue.word(HEAD).load(Relaxed) != self.head {
                self.publish();
            }
            return Err(Error::Full);
        }
        self.overwrite(message);
        Ok(())
    }

    /// Sends a message, in place of the oldest if the queue is full. No receiver can hold it up.
    pub fn overwrite(&mut self, message: &T) {
        let (number, words) = self.queue.slot(self.head);
        number.store(0, Relaxed);
        // Pairs with the fence in `receive`: whoever copies any new word finds the number changed.
        fence(Release);
        let (whole, rest) = message.as_bytes().as_chunks();
        for (word, &bytes) in words.iter().zip(whole) {
            word.store(u64::from_ne_bytes(bytes), Relaxed);
        }
        if let Some(word) = words.get(whole.len()) {
            let bytes = core::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
            word.store(u64::from_ne_bytes(bytes), Relaxed);
        }
        self.head = self.head.wrapping_add(1);
        number.store(self.head, Relaxed);
        self.publish();
    }

    fn publish(&self) {
        self.queue.word(SHAPE).store(self.queue.shape(), Relaxed);
        // Pairs with the acquire in `receive`.
        self.queue.word(HEAD).store(self.head, Release);
        // Pairs with the one in `set_polling`.
        fence(SeqCst);
        if self.queue.word(POLLING).load(Relaxed) == 0 {
            self.doorbell.ring(Members::ALL);
        }
    }
}

/// An end of a queue that receives. One receiver may be writable, and any number read-only.
#[derive(Debug)]
pub struct Receiver<'a, T> {
    queue: Queue<'a, T>,
    tail: u64,
}

impl<'a, T: Message> Receiver<'a, T> {
    /// In a writable region, it goes on where an earlier receiver left off. In a read-only one, it
    /// starts with the oldest message that is still there.
    pub fn new(region: Region<'a>) -> Result<Self, Error> {
        let queue = Queue::new(region)?;
        let tail = match region.is_writable() {
            true => queue.word(TAIL).load(Relaxed),
            false => queue
                .word(HEAD)
                .load(Relaxed)
                .saturating_sub(queue.capacity),
        };
        let receiver = Self { queue, tail };
        receiver.set_polling(false);
        Ok(receiver)
    }

    /// The next message, if there is one. It never waits, and never enters the firmware.
    ///
    /// A hostile sender chooses the message's bytes, so check what they say.
    pub fn receive(&mut self) -> Result<Option<T>, Error> {
        let head = self.queue.word(HEAD).load(Acquire);
        let waiting = head.wrapping_sub(self.tail);
        if waiting == 0 {
            if self.queue.word(TAIL).load(Relaxed) != self.tail {
                self.advance(0);
            }
            return Ok(None);
        } else if waiting > i64::MAX as u64 {
            return self.skip(waiting, Error::Damaged);
        } else if self.queue.word(SHAPE).load(Relaxed) != self.queue.shape() {
            return self.skip(waiting, Error::Mismatch);
        } else if let Some(lost @ 1..) = waiting.checked_sub(self.queue.capacity) {
            return self.skip(lost, Error::Lost(lost));
        }
        let (number, words) = self.queue.slot(self.tail);
        let mut message = T::new_zeroed();
        let (whole, rest) = message.as_mut_bytes().as_chunks_mut();
        for (word, bytes) in words.iter().zip(&mut *whole) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        if let Some(word) = words.get(whole.len()) {
            rest.copy_from_slice(&word.load(Relaxed).to_ne_bytes()[..rest.len()]);
        }
        fence(Acquire);
        if number.load(Relaxed) != self.tail.wrapping_add(1) {
            return self.skip(1, Error::Lost(1));
        }
        self.advance(1);
        Ok(Some(message))
    }

    /// While this is set, the sender rings nobody, so neither side enters the firmware. Call
    /// [`receive`](Self::receive) once more after clearing it. It does nothing in a read-only region.
    pub fn set_polling(&self, polling: bool) {
        if self.queue.region.is_writable() {
            self.queue.word(POLLING).store(polling.into(), Relaxed);
            fence(SeqCst);
        }
    }

    fn skip(&mut self, count: u64, why: Error) -> Result<Option<T>, Error> {
        self.advance(count);
        Err(why)
    }

    fn advance(&mut self, count: u64) {
        self.tail = self.tail.wrapping_add(count);
        if self.queue.region.is_writable() {
            self.queue.word(TAIL).store(self.tail, Release);
        }
    }
}
