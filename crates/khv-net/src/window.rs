//! A guest's receive buffers, and the frames that they take.

use std::collections::VecDeque;
use std::io::{self, Write};

use khv_transport::{Chain, Queue, Writer};

use crate::header::{Header, MAX_FRAME};

/// What a driver has agreed to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub header_len: usize,
    pub mergeable: bool,
    /// The longest frame that the guest may be given, unless it is still to be segmented.
    pub longest: usize,
}

impl Shape {
    #[inline]
    pub fn allows(&self, header: &Header, len: usize) -> bool {
        len <= self.longest || (header.is_segmented() && len <= MAX_FRAME)
    }

    /// How many buffers one frame may take.
    pub fn most_buffers(&self, queue: &Queue) -> usize {
        match self.mergeable {
            true => queue.size().into(),
            false => 1,
        }
    }
}

/// The guest's next buffers, as one run of bytes. They are held only for the length of a batch.
#[derive(Debug, Default)]
pub(crate) struct Window {
    pub chains: VecDeque<Chain>,
    pub room: usize,
}

impl Window {
    /// Takes buffers until it has `room` bytes or `most` chains, or the queue has no more.
    #[inline]
    pub fn grow(&mut self, queue: &mut Queue, room: usize, most: usize) {
        while self.room < room && self.chains.len() < most {
            let Some(chain) = queue.pop() else { break };
            self.room += chain.writer().len();
            self.chains.push_back(chain);
        }
    }

    /// Takes `count` buffers, if the guest has them, and starts to fetch them into this CPU's cache.
    #[inline(never)]
    pub fn look_ahead(&mut self, queue: &mut Queue, count: usize) {
        if queue.available() < count {
            queue.refresh();
        }
        queue.prefetch(count);
        while self.chains.len() < count
            && let Some(chain) = queue.pop()
        {
            chain.writer().prefetch();
            self.room += chain.writer().len();
            self.chains.push_back(chain);
        }
    }

    /// Its room from `offset` on.
    #[inline]
    pub fn writers(&self, mut offset: usize) -> impl Iterator<Item = Writer<'_>> {
        self.chains.iter().map(move |chain| {
            let writer = chain.writer();
            let room = writer.skip(offset);
            offset = offset.saturating_sub(writer.len());
            room
        })
    }

    /// How many chains `len` bytes take up.
    #[inline]
    pub fn span(&self, len: usize) -> usize {
        let mut room = 0;
        let short = self.chains.iter().take_while(|chain| {
            room += chain.writer().len();
            room < len
        });
        short.count() + 1
    }

    #[inline]
    pub fn write(&self, mut offset: usize, mut bytes: &[u8]) -> io::Result<()> {
        for chain in &self.chains {
            if bytes.is_empty() {
                break;
            }
            let writer = chain.writer();
            bytes = &bytes[writer.skip(offset).write(bytes)?..];
            offset = offset.saturating_sub(writer.len());
        }
        Ok(())
    }

    /// Completes the chains that hold the first `len` bytes.
    #[inline(always)]
    pub fn complete(&mut self, queue: &mut Queue, mut len: usize) {
        while len != 0
            && let Some(chain) = self.chains.pop_front()
        {
            let room = chain.writer().len();
            queue.complete(chain, room.min(len) as u32);
            (self.room, len) = (self.room - room, len.saturating_sub(room));
        }
    }

    pub fn release(&mut self, queue: &mut Queue) {
        self.chains
            .drain(..)
            .rev()
            .for_each(|chain| queue.unpop(chain));
        self.room = 0;
    }
}
