//! One queue's data path: pop, check, and hand to the pipeline.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use khv_transport::{Activation, Chain, Handler, Memory, Queue, Wake};
use virtio_bindings::virtio_blk::VIRTIO_BLK_S_OK;

use crate::backup::Gate;
use crate::command::Action;
use crate::engine::Task;
use crate::pipeline::Pipeline;
use crate::reply::complete;
use crate::request::{HEADER_LEN, Request, Rules};
use crate::shared::Shared;

/// In a long batch, pass work on to the storage and the driver after about this many bytes, so
/// that neither idles until the batch ends.
const STRIDE: u64 = 64 << 10;

/// How often to try for an image's lock that a migration's source still holds.
const LOCK_RETRY: Duration = Duration::from_millis(10);

pub(crate) struct QueueHandler {
    disk: Arc<Shared>,
    gate: Gate,
    pipeline: Pipeline,
    /// Whether this queue counts among the users of the image's lock.
    leased: bool,
    /// Whether the frontend was migrating the guest when the queue was last drained.
    migrating: bool,
}

impl QueueHandler {
    pub fn new(disk: Arc<Shared>, activation: &Activation) -> io::Result<Self> {
        Ok(Self {
            pipeline: Pipeline::new(disk.clone(), activation)?,
            gate: disk.backups.gate(activation),
            disk,
            leased: false,
            migrating: false,
        })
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
                self.pipeline.counters().errors.add(1);
                complete(queue, chain, refusal.status(), 0);
                return 0;
            }
        };
        if command.action == Action::Flush {
            self.disk.cache.note_flush();
        }
        let vectors = match command.action {
            Action::Read => chain.writable_iovecs(0..room),
            Action::Write => chain.readable_iovecs(HEADER_LEN..HEADER_LEN + command.len as usize),
            _ => &[],
        };
        let moved = if vectors.is_empty() { 0 } else { command.len };
        // SAFETY: the chain keeps the array and its memory, and the pipeline keeps the chain.
        let task = unsafe { Task::new(command, vectors) };
        match self.gate.admits(&command) {
            true => self.pipeline.start(queue, chain, task),
            false => self.gate.detain(chain, task),
        }
        moved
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
            self.leased = self.disk.take_turn(queue.memory())
                && self.disk.try_acquire().map_err(io::Error::other)?;
            if !self.leased {
                wake.at(Instant::now() + LOCK_RETRY);
                return Ok(());
            }
        }
        if !self.gate.is_open() {
            self.drain(queues);
            return Ok(());
        }
        while self.pipeline.has_room()
            && let Some((chain, task)) = self.gate.release()
        {
            self.pipeline.start(queue, chain, task);
        }
        let rules = self.disk.rules();
        let (mut stride, mut stalled) = (0, false);
        // After a stall the rules may be out of date, and the control plane may be waiting.
        while !stalled && self.pipeline.has_room() && self.gate.has_room() {
            let Some(chain) = queue.pop() else { break };
            let limits = &self.disk.limits;
            if let Err(delay) = limits.requests.ready().and_then(|()| limits.bytes.ready()) {
                queue.unpop(chain);
                self.pipeline.counters().throttled.add(1);
                wake.at(Instant::now() + delay);
                break;
            }
            let moved = self.start(queue, chain, &rules);
            self.disk.limits.requests.charge(1);
            self.disk.limits.bytes.charge(moved);
            stride += moved;
            if stride >= STRIDE && queue.available() != 0 {
                stride = 0;
                self.pipeline.submit();
                queue.publish();
            }
            stalled = self.pipeline.take_stalled();
        }
        self.pipeline.advance(queue, wake);
        self.gate.rest(queue, wake, self.pipeline.has_room());
        // A stall leaves the requests that came during it in the queue.
        if self.pipeline.take_stalled() || stalled {
            wake.again();
        }
        Ok(())
    }

    fn has_work(&mut self) -> bool {
        self.pipeline.is_ready()
    }

    fn drain(&mut self, queues: &mut [Queue]) {
        let queue = &mut queues[0];
        self.gate.put_back(queue);
        self.pipeline.drain(queue);
        self.gate.leave();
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
    }
}
