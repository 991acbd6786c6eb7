//! A worker's thread, as the control plane holds it.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{Command, Worker};
use crate::mailbox::Mailbox;

/// How often a wait for the worker looks whether a frontend's descriptor has it stuck.
const LOOK: Duration = Duration::from_millis(50);

pub(crate) struct Thread {
    commands: Option<Sender<Command>>,
    mailbox: Arc<Mailbox>,
    handle: Option<JoinHandle<()>>,
    /// Says whether the worker has started, and is closed when it has ended.
    life: Receiver<io::Result<()>>,
    /// The answer to a request to catch up, while that is outstanding.
    lagging: RefCell<Option<Receiver<()>>>,
}

impl Thread {
    /// Starts a thread, and runs on it the worker that `make` makes there.
    pub fn spawn(
        number: u16,
        make: impl FnOnce(Arc<Mailbox>) -> io::Result<Worker> + Send + 'static,
    ) -> io::Result<Self> {
        let mailbox = Arc::new(Mailbox::new()?);
        let (commands, inbox) = mpsc::channel();
        let (report, life) = mpsc::sync_channel(1);

        let theirs = mailbox.clone();
        let body = move || match make(theirs) {
            Ok(worker) => {
                let _ = report.send(Ok(()));
                worker.run(&inbox);
            }
            Err(error) => _ = report.send(Err(error)),
        };
        let builder = thread::Builder::new().name(format!("worker-{number}"));
        let thread = Self {
            commands: Some(commands),
            mailbox,
            handle: Some(builder.spawn(body)?),
            life,
            lagging: RefCell::new(None),
        };
        thread.life.recv().map_err(io::Error::other)??;
        Ok(thread)
    }

    /// Has the worker run `command` after those before it, and does not wait.
    pub fn tell<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Receiver<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        let command = Box::new(move |worker: &mut Worker| _ = reply.send(command(worker)));
        if let Some(commands) = &self.commands {
            // A command that cannot be sent is dropped, which closes the answer.
            let _ = commands.send(command);
        }
        self.mailbox.ring();
        answer
    }

    /// Runs `command` on the worker's thread. `None` if a handler has panicked there.
    pub fn ask<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Option<T> {
        self.wait(&self.tell(command))
    }

    /// Has the handler see what is available, and waits for that until `deadline`. A worker that
    /// has not answered the last such request yet is not waited for again.
    pub fn catch_up(&self, deadline: Instant) {
        let mut lagging = self.lagging.borrow_mut();
        if lagging.as_ref().map(Receiver::try_recv) == Some(Err(TryRecvError::Empty)) {
            return;
        }
        let answer = self.tell(Worker::catch_up);
        let waited = answer.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        *lagging = waited.is_err().then_some(answer);
    }

    /// Frees the worker, or a thread that has one of its queues, if it has been stuck on a
    /// frontend's descriptor since the last call.
    pub fn rescue(&self) {
        self.mailbox.writes.rescue();
    }

    fn wait<T>(&self, answer: &Receiver<T>) -> Option<T> {
        loop {
            match answer.recv_timeout(LOOK) {
                Err(RecvTimeoutError::Timeout) => self.rescue(),
                answered => return answered.ok(),
            }
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.commands = None;
        self.mailbox.ring();
        self.wait(&self.life);
        if let Some(handle) = self.handle.take() {
            // A panic has been reported already, by its own thread.
            let _ = handle.join();
        }
    }
}
