//! The host's side: a thread for each member, which does what a daemon's main thread does.

use std::fs::File;
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use khv_client::control::Reply;
use khv_client::handover::{Handover, LONGEST_LINE, Progress, Whom};
use khv_client::{Error, ErrorKind, sys};
use khv_options::Flags;
use khv_transport::slot::{self, Slot};
use khv_transport::{Device, History, Options, Signal, Stats, WorkerHook};
use nix::poll::PollFlags;
use serde_json::{Value, json};

use crate::control::answers::Answers;
use crate::control::server::Server;
use crate::daemon::{Daemon, Way};
use crate::frontends::Frontends;
use crate::report::describe;
use crate::sandbox::Sandbox;

/// Far more than a machine has guests, and few enough that each can have its threads.
const MOST_MEMBERS: usize = 256;
/// A member sends its handover as soon as it has connected and has its slot.
const PATIENCE: Duration = Duration::from_secs(30);

/// A daemon that has handed its guest or its socket to this process.
pub struct Member {
    /// What it gave to [`Daemon::hand_over`].
    pub device: Value,
    daemon: Daemon,
    stream: Arc<UnixStream>,
}

impl Member {
    /// As [`Daemon::guest`].
    pub fn guest(&self) -> Option<(u32, &Slot)> {
        self.daemon.guest()
    }

    /// Serves `device` until the member, its guest or this process ends. `equip` adds the
    /// device's settings and statistics.
    pub fn serve(
        self,
        device: Arc<dyn Device>,
        equip: impl FnOnce(Daemon) -> Daemon,
    ) -> Result<()> {
        let (_, serving) = equip(self.daemon).attend(
            |way, options, stop, courier| way.serve(device, options, stop, &courier),
            self.stream.as_fd(),
            || tell(&self.stream, Ok(Progress::Ready)),
            || {},
        )?;
        serving.join().expect("a panic aborts the process")
    }

    fn new(
        (handover, files): (Handover, Vec<OwnedFd>),
        stream: Arc<UnixStream>,
        flags: Flags,
        options: Options,
    ) -> Result<Self> {
        let mut files = files.into_iter();
        let mut next = || files.next().expect("the handover has counted them");
        let way = match handover.whom {
            Whom::Guest {
                guest,
                slot,
                resumed,
            } => {
                let history = match resumed {
                    true => History::Running,
                    false => History::Fresh,
                };
                Way::Guest(guest, Slot::adopt(guest, slot, history, [next(), next()])?)
            }
            Whom::Listener => Way::VhostUser(Frontends::Listener(next().into())),
            Whom::Connected => Way::VhostUser(Frontends::Connected(next().into())),
        };
        let control = handover.control.then(|| Server::over(next().into()));
        let mut answers = Answers::new(&handover.identity, options.stats.clone());
        answers.claims = handover.claims;
        if handover.witness {
            answers.settings.take_witness(File::from(next()));
        }
        Ok(Self {
            device: handover.device,
            daemon: Daemon {
                flags,
                way,
                options,
                control,
                answers,
                sandbox: Sandbox::new(),
                tasks: Vec::new(),
            },
            stream,
        })
    }
}

impl Daemon {
    /// Serves the daemons that [hand over](Self::hand_over) at this one's socket, in place of
    /// frontends. `serve` is called for each on a thread of its own, and its error ends only that
    /// member. The flags for real time apply to all their workers.
    pub fn host(
        mut self,
        serve: impl Fn(Member) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.sandbox = self.sandbox.ioctls(&slot::ADOPTION_IOCTLS);
        let flags = self.flags.clone();
        self.run(move |way, options, stop, _| {
            let Way::VhostUser(listener @ Frontends::Listener(_)) = way else {
                bail!(Error::invalid("members need a listening socket").remedy("pass one"));
            };
            let on_worker_start = options.on_worker_start.clone().map(in_turn);
            let host = |stream: Arc<UnixStream>| {
                let Some(handover) = receive(&stream)? else {
                    return Ok(());
                };
                let options = Options {
                    poll: options.poll,
                    stats: Stats::default(),
                    on_worker_start: on_worker_start.clone(),
                };
                serve(Member::new(handover, stream, flags.clone(), options)?)
            };
            accept_all(&listener, stop, &host)
        })
    }
}

/// Every member has a worker 0, so workers are numbered as they start.
fn in_turn(hook: WorkerHook) -> WorkerHook {
    let started = AtomicUsize::new(0);
    Arc::new(move |_| hook(started.fetch_add(1, Relaxed)))
}

fn accept_all(
    listener: &Frontends,
    stop: &Signal,
    host: &(impl Fn(Arc<UnixStream>) -> Result<()> + Sync),
) -> Result<()> {
    thread::scope(|scope| {
        let mut members = Vec::<Weak<UnixStream>>::new();
        let outcome = loop {
            let stream = match listener.next(stop) {
                Ok(Some(stream)) => Arc::new(stream),
                other => break other.map(drop),
            };
            members.retain(|member| member.strong_count() != 0);
            if members.len() == MOST_MEMBERS {
                let problem = format!("it has {MOST_MEMBERS} members, which is the most");
                let error = Error::new(ErrorKind::Exhausted, problem);
                tell(&stream, Err(error.remedy("stop one, or start another")));
                continue;
            }
            members.push(Arc::downgrade(&stream));
            let theirs = stream.clone();
            let attend = move || {
                let outcome = host(theirs.clone()).map_err(|error| describe(&error));
                tell(&theirs, outcome.map(|()| Progress::Done));
            };
            let builder = thread::Builder::new().name("member".into());
            if let Err(error) = builder.spawn_scoped(scope, attend) {
                let error = Error::from(error).context("cannot start a thread");
                tell(&stream, Err(error));
            }
        };
        // This ends each thread, and its member hears no more, so it waits for a successor.
        for member in members.iter().filter_map(Weak::upgrade) {
            let _ = member.shutdown(Shutdown::Both);
        }
        outcome
    })
}

/// `None` if the peer only wanted to see that somebody listens.
fn receive(stream: &UnixStream) -> Result<Option<(Handover, Vec<OwnedFd>)>> {
    let (mut line, mut files, began) = (Vec::new(), Vec::new(), Instant::now());
    // No handover has more than four descriptors, and parsing says so.
    while line.last() != Some(&b'\n') && line.len() < LONGEST_LINE && files.len() <= 4 {
        let left = PATIENCE.saturating_sub(began.elapsed());
        if sys::poll_one(stream, PollFlags::POLLIN, Some(left)).is_empty() {
            let problem = format!("no handover has come in {PATIENCE:?}");
            bail!(Error::new(ErrorKind::TimedOut, problem));
        }
        let mut buffer = [0; 4096];
        match sys::receive(stream, &mut buffer, &mut files)? {
            0 => return Ok(None),
            count => line.extend(&buffer[..count]),
        }
    }
    Ok(Some((Handover::parse(&line, files.len())?, files)))
}

/// A member gets two short lines at most, so this never waits. It may have gone.
fn tell(mut stream: &UnixStream, news: khv_client::Result<Progress>) {
    let _ = stream.write_all(format!("{}\n", json!(Reply::from(news))).as_bytes());
}
