//! The way of one queue's checked requests to their completion.
//!
//! A change waits for its claim, is carried out, and then waits for a flush if it must be durable.
//! If the storage has no room at any step, the request is held and later starts over. A read waits
//! for none of this.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use khv_transport::{Activation, Chain, Queue, Wake};

use crate::claims::{Bell, Claim};
use crate::command::Action;
use crate::counters::Counters;
use crate::engine::{DEPTH, Dispatcher, Seat, Started, Task, is_full};
use crate::first_sector::FirstSector;
use crate::reply::finish;
use crate::shared::Shared;
use crate::understudy::Understudy;

/// How often held requests are tried. Linux gives no notice when there is room again.
const RETRY: Duration = Duration::from_millis(500);

/// A file system zeroes part of one of its blocks through the page cache, even under direct I/O.
const FILE_SYSTEM_BLOCK: u64 = 4096;

struct Request {
    chain: Chain,
    task: Task,
    /// What the task writes at the start of the disk.
    first_sector: Option<Box<FirstSector>>,
    claim: Option<Claim>,
    /// The flusher's count of losses when the task last started.
    losses: u64,
    /// Whether it has found the storage full.
    held: bool,
}

/// A request that is not being worked on. It has a claim, which is also its place in line.
struct Parked {
    request: Request,
    /// Whether it waits for the next retry, and not only for its claim.
    resting: bool,
}

enum Job {
    Request(Request),
    /// The flush that answers `flushing`.
    Flush,
}

pub(crate) struct Pipeline {
    dispatcher: Dispatcher<Job>,
    understudy: Understudy,
    disk: Arc<Shared>,
    seat: Seat,
    bell: Arc<Bell>,
    /// How many of the requests have a claim.
    claims: usize,
    /// In the order of their claims.
    parked: VecDeque<Parked>,
    retry_at: Option<Instant>,
    /// The requests that the running flush answers.
    flushing: Vec<Request>,
    /// Those that wait for the next flush.
    to_flush: Vec<Request>,
    /// Kept for the next write to the first sector.
    spare: Option<Box<FirstSector>>,
    draining: bool,
}

impl Pipeline {
    pub fn new(disk: Arc<Shared>, activation: &Activation) -> io::Result<Self> {
        Ok(Self {
            seat: disk.engines.seat(activation.worker)?,
            dispatcher: Dispatcher::new(&disk.engines, activation)?,
            understudy: Understudy::default(),
            bell: Bell::new(activation.waker.clone()),
            disk,
            claims: 0,
            parked: VecDeque::new(),
            retry_at: None,
            flushing: Vec::new(),
            to_flush: Vec::new(),
            spare: None,
            draining: false,
        })
    }

    #[inline]
    pub fn counters(&self) -> &Counters {
        self.seat.counters()
    }

    /// The requests that have started and not completed, and the running flush.
    #[inline]
    fn unfinished(&self) -> usize {
        self.dispatcher.under_way() + self.parked.len() + self.flushing.len() + self.to_flush.len()
    }

    /// Whether another request may start.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.unfinished() < DEPTH + usize::from(!self.flushing.is_empty())
    }

    /// Whether a call has kept the thread for long since this was last asked.
    #[inline]
    pub fn take_stalled(&mut self) -> bool {
        self.understudy.take_stepped_in()
    }

    /// `task` is the chain's, which is kept until the task's outcome is known.
    #[inline]
    pub fn start(&mut self, queue: &mut Queue, chain: Chain, task: Task) {
        let (storage, command) = (&self.disk.engines.storage, &task.command);
        let is_first = command.action == Action::Write && command.offset == 0;
        let may_copy = command.action == Action::Read || self.claims == 0 && !is_first;
        let copied = may_copy && storage.try_copy(&task);
        if copied && !command.durable {
            return finish(queue, self.counters(), chain, command, Ok(()));
        }
        let mut request = Request {
            chain,
            task,
            first_sector: None,
            claim: None,
            losses: 0,
            held: false,
        };
        if copied {
            request.losses = storage.flusher.losses();
            return self.executed(queue, request, Ok(()));
        }
        if is_first && let Err(error) = self.admit_first_sector(&mut request) {
            return self.conclude(queue, request, Err(error));
        }
        let needs_claim = match task.command.action {
            Action::Read | Action::Flush => false,
            // A buffered write is mostly over before the next request is looked at.
            Action::Write => self.claims > 0 || self.disk.store.file(0).is_direct(),
            Action::Discard | Action::Zero { .. } => true,
        };
        match needs_claim && !self.claim(&mut request) {
            true => self.park(request, false),
            false => self.run(queue, request),
        }
    }

    #[cold]
    fn admit_first_sector(&mut self, request: &mut Request) -> io::Result<()> {
        let copy = self.spare.take().unwrap_or_else(FirstSector::new);
        let copy = request.first_sector.insert(copy);
        // SAFETY: the request keeps the copy until the task's outcome is known.
        request.task = unsafe { copy.substitute(&request.task) };
        // A request that is held starts over after this check, so it must not be held here.
        (self.disk.admit_first_sector(copy.bytes())).map_err(io::Error::other)
    }

    /// Hands what was started to the storage.
    pub fn submit(&mut self) {
        self.dispatcher.submit();
    }

    /// Whether [`Self::advance`] has something to do. It makes no system call.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        self.dispatcher.is_ready()
    }

    /// Ends a batch: takes every request as far as it goes without waiting.
    #[inline]
    pub fn advance(&mut self, queue: &mut Queue, wake: &mut Wake) {
        if self.unfinished() > 0 {
            let retry = self.retry_at.take_if(|at| *at <= Instant::now());
            self.proceed(queue, retry.is_some());
            if let Some(at) = self.retry_at {
                wake.at(at);
            }
        }
        self.dispatcher.rest(wake);
    }

    /// Finishes what can be finished, and puts the rest back into the queue.
    pub fn drain(&mut self, queue: &mut Queue) {
        self.draining = true;
        self.proceed(queue, true);
        while self.dispatcher.under_way() > 0 {
            self.dispatcher.wait();
            self.proceed(queue, false);
        }
        while let Some(Parked { mut request, .. }) = self.parked.pop_back() {
            self.let_go(&mut request, false);
            queue.unpop(request.chain);
        }
        (self.retry_at, self.draining) = (None, false);
    }

    fn proceed(&mut self, queue: &mut Queue, mut retry: bool) {
        loop {
            self.collect(queue);
            if self.bell.take() || retry {
                self.resume(queue, mem::take(&mut retry));
            } else if self.flushing.is_empty() && !self.to_flush.is_empty() {
                self.flush(queue);
            } else {
                return;
            }
        }
    }

    fn collect(&mut self, queue: &mut Queue) {
        self.dispatcher.submit();
        while let Some((job, result)) = self.dispatcher.next_outcome() {
            self.done(queue, job, result);
        }
    }

    /// Runs the parked requests whose turn it is. With `retry`, that includes the held ones.
    fn resume(&mut self, queue: &mut Queue, retry: bool) {
        if retry {
            (self.parked.iter_mut()).for_each(|parked| parked.resting = false);
        }
        let mut index = 0;
        while let Some(Parked { request, resting }) = self.parked.get(index) {
            let granted = |claim| self.disk.engines.claims.is_granted(claim);
            if *resting || !request.claim.is_some_and(granted) {
                index += 1;
            } else if let Some(parked) = self.parked.remove(index) {
                self.run(queue, parked.request);
            }
        }
    }

    #[inline]
    fn run(&mut self, queue: &mut Queue, mut request: Request) {
        request.losses = self.disk.engines.storage.flusher.losses();
        let task = request.task;
        match task.command.action {
            Action::Flush => self.executed(queue, request, Ok(())),
            _ => self.dispatch(queue, Job::Request(request), task),
        }
    }

    fn flush(&mut self, queue: &mut Queue) {
        self.flushing.append(&mut self.to_flush);
        self.dispatch(queue, Job::Flush, Task::FLUSH);
    }

    #[inline]
    fn dispatch(&mut self, queue: &mut Queue, job: Job, task: Task) {
        match self.dispatcher.start(job, task) {
            Started::Done(job, result) => self.done(queue, job, result),
            Started::Away => {}
            Started::MayStall(job) => self.call(queue, job, task),
            Started::Stalls(job) => self.hand_over(job, task, true),
        }
    }

    /// Makes a blocking call so that no read waits for it.
    fn call(&mut self, queue: &mut Queue, job: Job, task: Task) {
        self.collect(queue);
        let result = if self.draining {
            self.disk.engines.storage.execute(&task)
        } else if self.dispatcher.needs_thread() || self.understudy.is_wary() {
            return self.hand_over(job, task, false);
        } else {
            (self.understudy).cover(&self.disk, self.seat.counters(), queue, &task)
        };
        self.done(queue, job, result);
    }

    fn hand_over(&mut self, mut job: Job, task: Task, stalls: bool) {
        if let Job::Request(request @ Request { claim: None, .. }) = &mut job
            && task.command.action != Action::Read
        {
            // This holds back later changes. Only another queue can have an earlier claim, and
            // the kernel keeps buffered writes from harming that.
            self.claim(request);
        }
        self.dispatcher.hand_over(job, task, stalls);
    }

    #[inline]
    fn done(&mut self, queue: &mut Queue, job: Job, result: io::Result<()>) {
        match job {
            Job::Request(request) => self.executed(queue, request, result),
            Job::Flush => self.flushed(queue, &result),
        }
    }

    #[inline]
    fn executed(&mut self, queue: &mut Queue, mut request: Request, mut result: io::Result<()>) {
        let (storage, command) = (&self.disk.engines.storage, &request.task.command);
        if result.is_ok() && command.action != Action::Read {
            if command.durable {
                self.release(&mut request);
                return self.to_flush.push(request);
            }
            if storage.is_cached(&request.task) {
                result = storage.flusher.leave_cached(request.losses);
            }
        }
        self.conclude(queue, request, result);
    }

    fn flushed(&mut self, queue: &mut Queue, result: &io::Result<()>) {
        let mut flushing = mem::take(&mut self.flushing);
        for request in flushing.drain(..) {
            let result = match result {
                Ok(()) => self.disk.engines.storage.flusher.check_kept(request.losses),
                // `io::Error` is not `Clone`.
                Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
            };
            self.conclude(queue, request, result);
        }
        self.flushing = flushing;
    }

    #[inline]
    fn conclude(&mut self, queue: &mut Queue, mut request: Request, result: io::Result<()>) {
        match result {
            Err(error) if is_full(&error) => self.hold(request, &error),
            result => {
                self.let_go(&mut request, result.is_ok());
                let command = &request.task.command;
                finish(queue, self.counters(), request.chain, command, result);
            }
        }
    }

    #[cold]
    fn hold(&mut self, mut request: Request, error: &io::Error) {
        if !mem::replace(&mut request.held, true) {
            self.disk.engines.room.hold(&request.task.command, error);
        }
        if request.claim.is_none() {
            self.claim(&mut request);
        }
        self.retry_at.get_or_insert_with(|| Instant::now() + RETRY);
        self.park(request, true);
    }

    fn park(&mut self, request: Request, resting: bool) {
        let place = (self.parked).partition_point(|parked| parked.request.claim < request.claim);
        self.parked.insert(place, Parked { request, resting });
    }

    /// Returns whether the claim is granted at once.
    fn claim(&mut self, request: &mut Request) -> bool {
        let bytes = self.blocks(&request.task);
        let (claim, granted) = self.disk.engines.claims.claim(bytes, &self.bell);
        request.claim = Some(claim);
        self.claims += 1;
        granted
    }

    /// The bytes that the storage may rewrite for a task.
    fn blocks(&self, task: &Task) -> Range<u64> {
        let (image, command) = (self.disk.store.file(0), &task.command);
        let block = match command.action {
            Action::Read | Action::Flush => return 0..0,
            Action::Discard | Action::Zero { .. } if image.is_direct() => {
                image.block_alignment().max(FILE_SYSTEM_BLOCK)
            }
            _ => image.block_alignment(),
        };
        command.offset / block * block..command.end().next_multiple_of(block)
    }

    #[inline]
    fn release(&mut self, request: &mut Request) {
        if let Some(claim) = request.claim.take() {
            self.disk.engines.claims.release(claim);
            self.claims -= 1;
        }
    }

    /// Ends all that the disk keeps of a request.
    #[inline]
    fn let_go(&mut self, request: &mut Request, succeeded: bool) {
        self.release(request);
        if request.first_sector.is_some() {
            self.spare = request.first_sector.take();
        }
        if request.held {
            self.disk.engines.room.let_go(succeeded);
        }
    }
}
