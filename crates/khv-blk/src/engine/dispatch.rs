//! Choosing where each of a queue's tasks runs: on the queue's thread, in a ring, or on a helper.

use std::io;
use std::sync::Arc;

use khv_transport::{Activation, Wake};
use nix::libc;

use super::helpers::Helpers;
use super::rings::Borrower;
use super::uring::Uring;
use super::{Engines, Storage, Tag, Task};
use crate::command::Action;
use crate::qcow2::{Pin, Route};

/// With direct I/O, submit each task at once while no more than this many are under way. A disk
/// that gets them in a batch tends to complete them in one, and then waits for the next.
const SHALLOW: usize = 32;

/// How many blocking calls of one queue can run at once, besides a write to the page cache.
const HELPERS: usize = 16;
/// On qcow2, writes that copy a cluster take a helper each, and share one flush.
const QCOW2_HELPERS: usize = 32;

/// What has become of a task. `J` is what the caller keeps with it.
pub(crate) enum Started<J> {
    Done(J, io::Result<()>),
    /// [`Dispatcher::next_outcome`] will report it.
    Away,
    /// Nothing yet. It takes a system call that is quickest on the queue's own thread, but that
    /// may stall. The caller makes it, or uses [`Dispatcher::hand_over`].
    MayStall(J),
    /// Nothing yet. It will wait for the storage, so it is for [`Dispatcher::hand_over`].
    Stalls(J),
}

/// Where a read or a write goes: to an offset in one of the store's files.
#[derive(Default)]
struct Spot {
    file: usize,
    offset: u64,
    /// Keeps the cluster of a qcow2 image from being reused meanwhile.
    pin: Option<Pin>,
}

struct Away<J> {
    job: J,
    task: Task,
    /// For a task in the ring: the image's length before a write, or the number of a flush.
    note: u64,
    /// For a task in the ring.
    spot: Spot,
}

pub(crate) struct Dispatcher<J> {
    storage: Arc<Storage>,
    /// Only the io_uring engine has one.
    borrower: Option<Borrower>,
    in_ring: usize,
    /// Writes to the page cache take the file's lock, so one thread does as well as many.
    writer: Helpers,
    helpers: Helpers,
    /// Whether a helper has been given a task since the last [`Self::rest`].
    helpers_due: bool,
    /// By tag. It is dropped after the helpers have ended, since it keeps their memory mapped.
    away: Vec<Option<Away<J>>>,
    free: Vec<Tag>,
    reads_away: usize,
}

impl<J> Dispatcher<J> {
    pub fn new(engines: &Engines, activation: &Activation) -> io::Result<Self> {
        let storage = engines.storage.clone();
        let helpers = |most| Helpers::new(storage.clone(), activation.waker.clone(), most);
        let borrower = (engines.rings.clone()).map(|rings| Borrower::new(rings, activation));
        Ok(Self {
            borrower: borrower.transpose()?,
            in_ring: 0,
            writer: helpers(1),
            helpers: helpers(if storage.is_qcow2() {
                QCOW2_HELPERS
            } else {
                HELPERS
            }),
            helpers_due: false,
            away: Vec::new(),
            free: Vec::new(),
            reads_away: 0,
            storage,
        })
    }

    /// Only one flush may be under way.
    #[inline]
    pub fn start(&mut self, job: J, task: Task) -> Started<J> {
        let (storage, action) = (&*self.storage, task.command.action);
        if self.borrower.is_none() {
            return self.start_here(job, task);
        }
        let (data, offset) = (task.data(), task.command.offset);
        let route = match (action, storage.store.qcow2()) {
            (Action::Discard | Action::Zero { .. }, _) | (Action::Flush, Some(_)) => {
                Route::Blocking
            }
            (Action::Flush, None) => return self.start_in_ring(job, task, Spot::default()),
            (_, None) => {
                let (file, pin) = (0, None);
                return self.transfer(job, task, Spot { file, offset, pin });
            }
            (Action::Read, Some(qcow2)) => qcow2.route_read(data, offset),
            (Action::Write, Some(qcow2)) => qcow2.route_write(data, offset),
        };
        match route {
            Route::Done => Started::Done(job, Ok(())),
            Route::Transfer { file, offset, pin } => {
                let pin = Some(pin);
                self.transfer(job, task, Spot { file, offset, pin })
            }
            Route::Blocking => Started::Stalls(job),
        }
    }

    #[inline]
    fn start_here(&self, job: J, task: Task) -> Started<J> {
        match task.command.action {
            Action::Read => Started::Done(job, self.storage.execute(&task)),
            _ => Started::MayStall(job),
        }
    }

    #[inline]
    fn transfer(&mut self, job: J, task: Task, spot: Spot) -> Started<J> {
        let file = self.storage.store.file(spot.file);
        // On most file systems a ring would hand a buffered write to a thread, and on tmpfs a read.
        let suits = match task.command.action {
            Action::Read => spot.file == 0 || !file.is_in_memory(),
            _ => file.is_direct(),
        };
        if suits && file.is_aligned(task.data(), spot.offset) {
            return self.start_in_ring(job, task, spot);
        }
        self.leave(spot);
        self.start_here(job, task)
    }

    #[inline]
    fn leave(&self, spot: Spot) {
        if let Some((pin, qcow2)) = spot.pin.zip(self.storage.store.qcow2()) {
            qcow2.unpin(pin);
        }
    }

    /// A queue that finds no ring free uses its helpers instead.
    fn start_in_ring(&mut self, job: J, task: Task, spot: Spot) -> Started<J> {
        let (image, command) = (self.storage.store.file(spot.file), &task.command);
        if let Some(ring) = self.borrower.as_mut().and_then(Borrower::borrow) {
            let note = match command.action {
                Action::Write => match image.begin_change(spot.offset + command.len) {
                    Ok(len) => len,
                    Err(error) => {
                        self.leave(spot);
                        return Started::Done(job, Err(error));
                    }
                },
                Action::Flush => self.storage.flusher.begin(),
                _ => 0,
            };
            let tag = self.free.last().copied().unwrap_or(self.away.len());
            if ring.push(tag, &task, spot.file, spot.offset) {
                self.in_ring += 1;
                if image.is_direct() && self.in_ring <= SHALLOW {
                    ring.submit();
                }
                self.keep(Away {
                    job,
                    task,
                    note,
                    spot,
                });
                return Started::Away;
            }
        }
        let cached =
            command.action == Action::Read && image.read_if_cached(task.data(), spot.offset);
        self.leave(spot);
        if cached {
            return Started::Done(job, Ok(()));
        }
        self.hand_over(job, task, false);
        Started::Away
    }

    /// Has a helper carry out a task. If it `stalls` for certain, no other is to wait behind it.
    pub fn hand_over(&mut self, job: J, task: Task, stalls: bool) {
        let (note, spot) = Default::default();
        let tag = self.keep(Away {
            job,
            task,
            note,
            spot,
        });
        self.helpers_due = true;
        let is_buffered = !self.storage.store.file(0).is_direct();
        match task.command.action == Action::Write && is_buffered && !stalls {
            true => self.writer.give(tag, task),
            false => self.helpers.give(tag, task),
        }
    }

    fn keep(&mut self, away: Away<J>) -> Tag {
        self.reads_away += usize::from(away.task.command.action == Action::Read);
        let tag = self.free.pop().unwrap_or_else(|| {
            self.away.push(None);
            self.away.len() - 1
        });
        self.away[tag] = Some(away);
        tag
    }

    fn retrieve(&mut self, tag: Tag) -> Away<J> {
        let away = self.away[tag].take().expect("each task is reported once");
        self.reads_away -= usize::from(away.task.command.action == Action::Read);
        self.free.push(tag);
        away
    }

    /// How many tasks are away.
    #[inline]
    pub fn under_way(&self) -> usize {
        self.away.len() - self.free.len()
    }

    /// Whether the queue's thread has to stay free: a read would wait for it to report its
    /// outcome, or earlier writes are stuck already.
    pub fn needs_thread(&self) -> bool {
        self.reads_away > 0 || self.writer.is_busy()
    }

    #[inline]
    fn busy_ring(&mut self) -> Option<&mut Uring> {
        let borrower = self.borrower.as_mut().filter(|_| self.in_ring > 0);
        borrower.and_then(Borrower::ring)
    }

    /// Hands what was started to the kernel.
    #[inline]
    pub fn submit(&mut self) {
        if let Some(ring) = self.busy_ring() {
            ring.submit();
        }
    }

    /// Whether the ring has something to report. The helpers wake the handler themselves.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        self.busy_ring().is_some_and(Uring::is_ready)
    }

    pub fn next_outcome(&mut self) -> Option<(J, io::Result<()>)> {
        while let Some((tag, code)) = self.busy_ring().and_then(Uring::pop) {
            self.in_ring -= 1;
            let away = self.retrieve(tag);
            let result = self.interpret(&away, code);
            self.leave(away.spot);
            match result {
                Some(result) => return Some((away.job, result)),
                None => self.hand_over(away.job, away.task, false),
            }
        }
        let (tag, result) = self.writer.take().or_else(|| self.helpers.take())?;
        Some((self.retrieve(tag).job, result))
    }

    /// The meaning of a ring's answer, or `None` if the task was cut short and is to be done again.
    fn interpret(&self, away: &Away<J>, code: i32) -> Option<io::Result<()>> {
        let (image, command) = (self.storage.store.file(away.spot.file), &away.task.command);
        let end = away.spot.offset + command.len;
        let result = match -code {
            _ if u64::try_from(code) == Ok(command.len) => Ok(()),
            ..=0 | libc::EAGAIN | libc::EINTR | libc::ECANCELED | libc::EINVAL => return None,
            errno => Err(io::Error::from_raw_os_error(errno)),
        };
        Some(match command.action {
            Action::Write => image.end_change(end, away.note, result),
            Action::Flush => self.storage.flusher.judge(away.note, result),
            _ => image.check_intact(end).and(result),
        })
    }

    /// Sleeps until `next_outcome` may have something to report. A task must be under way.
    pub fn wait(&mut self) {
        if let Some(ring) = self.busy_ring() {
            ring.wait();
        } else if self.writer.is_busy() {
            self.writer.wait();
        } else {
            self.helpers.wait();
        }
    }

    /// To be called after each batch.
    #[inline]
    pub fn rest(&mut self, wake: &mut Wake) {
        if let Some(borrower) = self.borrower.as_mut().filter(|_| self.in_ring == 0) {
            borrower.rest(wake);
        }
        if std::mem::take(&mut self.helpers_due) {
            // Helpers inherit the thread's CPU and its real-time priority, if it has them, and
            // would then not run for as long as it polls.
            std::thread::yield_now();
        }
    }
}
