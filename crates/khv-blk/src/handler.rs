//! One queue's data path: pop, check, hand to the engine, complete.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use khv_transport::{Activation, Chain, Handler, Interest, Memory, Queue, Wake, Watched};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK};

use crate::buffers::Buffers;
use crate::counters::Counters;
use crate::disk::Shared;
use crate::engine::{Action, Command, DEPTH, IoEngine, Tag};
use crate::request::{HEADER_LEN, Request, Rules};

/// In a long batch, pass work on to the storage and the driver after about this many bytes, so
/// that neither idles until the batch ends.
const STRIDE: u64 = 64 << 10;

/// With direct I/O, submit each request at once while no more than this many are under way. A
/// disk that gets them in a batch tends to complete them in one, and then waits for the next.
const SHALLOW: usize = 32;

/// How often to try for an image's lock that a migration's source still holds.
const LOCK_RETRY: Duration = Duration::from_millis(10);

pub(crate) struct QueueHandler {
    disk: Arc<Shared>,
    number: usize,
    /// Borrowed from the disk, and there until the handler is dropped.
    engine: Option<Box<dyn IoEngine>>,
    /// The requests under way, by tag.
    pending: Box<[Option<(Chain, Command)>]>,
    free: Vec<Tag>,
    /// Whether this queue counts among the users of the image's lock.
    leased: bool,
    /// Whether the frontend was migrating the guest when the queue was last drained.
    migrating: bool,
    _completions: Option<Watched<OwnedFd>>,
}

impl QueueHandler {
    pub fn new(disk: Arc<Shared>, activation: &Activation) -> io::Result<Self> {
        let number = activation.worker;
        let mut handler = Self {
            engine: Some(disk.engines.lend(number)?),
            disk,
            number,
            pending: (0..DEPTH).map(|_| None).collect(),
            free: (0..=Tag::MAX).rev().collect(),
            leased: false,
            migrating: false,
            _completions: None,
        };
        handler.engine().hold_open(activation.slot)?;
        if let Some(completions) = handler.engine().completions() {
            let completions = completions.try_clone_to_owned()?;
            handler._completions = Some(activation.poller.watch_asleep(
                completions,
                0,
                Interest::READ,
            )?);
        }
        Ok(handler)
    }

    fn engine(&mut self) -> &mut dyn IoEngine {
        self.engine
            .as_deref_mut()
            .expect("only dropping gives the engine back")
    }

    fn counters(&self) -> &Counters {
        self.disk.engines.counters(self.number)
    }

    /// Returns the bytes of data that the request moves.
    fn start(&mut self, queue: &mut Queue, mut chain: Chain, rules: &Rules) -> u64 {
        let Some(room) = chain.writer().len().checked_sub(1) else {
            queue.unpop(chain);
            queue.fail("a request has no room for its status");
            return 0;
        };
        let command = match rules.parse(chain.reader(), room) {
            Ok(Request::Io(command)) => command,
            Ok(Request::Serial) => {
                let mut writer = chain.writer().limit(room);
                let _ = writer.write(&self.disk.serial.claim(queue.memory()));
                writer.fill(0);
                complete(queue, chain, VIRTIO_BLK_S_OK, room);
                return 0;
            }
            Ok(Request::Nothing) => {
                complete(queue, chain, VIRTIO_BLK_S_OK, 0);
                return 0;
            }
            Err(refusal) => {
                tracing::warn!("refused a request: {refusal}");
                self.counters().errors.add(1);
                complete(queue, chain, refusal.status(), 0);
                return 0;
            }
        };
        if command.action == Action::Flush {
            self.disk.cache.note_flush();
        } else if command.action == Action::Write && command.offset == 0 {
            let sector = chain.reader().skip(HEADER_LEN).read_array();
            if let Some(Err(error)) = sector.map(|sector| self.disk.admit_first_sector(&sector)) {
                finish(queue, self.counters(), chain, &command, Err(error));
                return 0;
            }
        }
        let vectors = match command.action {
            Action::Read => chain.writable_iovecs(0..room),
            Action::Write => chain.readable_iovecs(HEADER_LEN..HEADER_LEN + command.len as usize),
            _ => &[],
        };
        let tag = self.free[self.free.len() - 1];
        // SAFETY: the chain keeps its memory mapped, and we keep the chain until the outcome.
        let (moved, outcome) = unsafe {
            let data = Buffers::new(vectors);
            (data.len() as u64, self.engine().start(tag, command, data))
        };
        match outcome {
            Some(result) => finish(queue, self.counters(), chain, &command, result),
            None => {
                self.free.pop();
                self.pending[usize::from(tag)] = Some((chain, command));
            }
        }
        moved
    }

    fn collect(&mut self, queue: &mut Queue) {
        let Some(engine) = self.engine.as_mut().filter(|_| self.free.len() < DEPTH) else {
            return;
        };
        let counters = self.disk.engines.counters(self.number);
        engine.poll(&mut |tag, result| {
            let pending = self.pending[usize::from(tag)].take();
            let (chain, command) = pending.expect("an engine reports each request once");
            self.free.push(tag);
            finish(queue, counters, chain, &command, result);
        });
    }

    fn release_lease(&mut self) {
        if std::mem::take(&mut self.leased) {
            self.disk.release(self.migrating);
        }
    }
}

impl Handler for QueueHandler {
    fn process(&mut self, queues: &mut [Queue], wake: &mut Wake) -> io::Result<()> {
        let queue = &mut queues[0];
        if !self.leased {
            self.leased = self.disk.try_acquire().map_err(io::Error::other)?;
            if !self.leased {
                wake.at(Instant::now() + LOCK_RETRY);
                return Ok(());
            }
        }
        let rules = self.disk.rules();
        let mut stride = 0;
        while !self.free.is_empty() {
            let Some(chain) = queue.pop() else { break };
            let limits = &self.disk.limits;
            if let Err(delay) = limits.requests.ready().and_then(|()| limits.bytes.ready()) {
                queue.unpop(chain);
                self.counters().throttled.add(1);
                wake.at(Instant::now() + delay);
                break;
            }
            let moved = self.start(queue, chain, &rules);
            self.disk.limits.requests.charge(1);
            self.disk.limits.bytes.charge(moved);
            stride += moved;
            if stride >= STRIDE && queue.available() != 0 {
                stride = 0;
                self.engine().submit();
                queue.publish();
            } else if self.disk.image.is_direct() && DEPTH - self.free.len() <= SHALLOW {
                self.engine().submit();
            }
        }
        self.collect(queue);
        Ok(())
    }

    fn has_work(&mut self) -> bool {
        self.free.len() < DEPTH && self.engine().is_ready()
    }

    fn drain(&mut self, queues: &mut [Queue]) {
        let queue = &mut queues[0];
        self.collect(queue);
        while self.free.len() < DEPTH {
            self.engine().wait();
            self.collect(queue);
        }
        self.migrating = queue.memory().is_some_and(Memory::is_logged);
    }

    fn queues_changed(&mut self, queues: &mut [Queue]) {
        if queues[0].is_running() {
            self.disk.serial.claim(queues[0].memory());
        } else {
            self.release_lease();
        }
    }
}

impl Drop for QueueHandler {
    fn drop(&mut self) {
        self.release_lease();
        if let Some(mut engine) = self.engine.take() {
            let _ = engine.hold_open(None);
            self.disk.engines.take_back(self.number, engine);
        }
    }
}

fn finish(
    queue: &mut Queue,
    counters: &Counters,
    chain: Chain,
    command: &Command,
    result: io::Result<()>,
) {
    match result {
        Ok(()) => {
            counters.succeeded(command);
            let read = if command.action == Action::Read {
                command.len as usize
            } else {
                0
            };
            complete(queue, chain, VIRTIO_BLK_S_OK, read);
        }
        Err(error) => {
            counters.errors.add(1);
            tracing::error!("cannot {command}: {error}");
            complete(queue, chain, VIRTIO_BLK_S_IOERR, 0);
        }
    }
}

/// The status is the last writable byte.
fn complete(queue: &mut Queue, chain: Chain, status: u32, data_written: usize) {
    let writer = chain.writer();
    let _ = writer.skip(writer.len() - 1).write(&[status as u8]);
    queue.complete(chain, data_written as u32 + 1);
}
