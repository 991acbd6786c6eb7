//! A daemon's life: take a slot or a socket, close the sandbox, serve, and leave.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use khv_client::{Error, ErrorKind, paths, sys};
use khv_options::{Flags, Resource};
use khv_transport::slot::{Forwarder, Registers, Serial, Slot, Terminal};
use khv_transport::{Device, Ended, Options, Poll, Signal};
use khv_units::ParseError;
use nix::poll::{PollFd, PollFlags};
use nix::sys::resource::Resource::RLIMIT_NOFILE;
use serde_json::Value;

use crate::control::answers::Answers;
use crate::control::courier::Courier;
use crate::control::server::Server;
use crate::control::settings::{Kind, Source};
use crate::frontends::Frontends;
use crate::sandbox::{Dialer, Sandbox};
use crate::socket;
use crate::systemd::{self, Notifier};
use crate::{log, realtime, report, signals};

/// How long I/O in flight may hold up an exit.
pub(crate) const GRACE: Duration = Duration::from_secs(10);

type Task = Box<dyn FnOnce() -> Result<()> + Send>;

pub(crate) enum Way {
    Guest(u32, Slot),
    VhostUser(Frontends),
}

impl Way {
    pub(crate) fn serve(
        self,
        device: Arc<dyn Device>,
        options: &Options,
        stop: &Signal,
        courier: &Courier,
    ) -> Result<()> {
        match self {
            Self::Guest(_, slot) => Ok(slot.serve(device, options, stop).map(drop)?),
            Self::VhostUser(frontends) => frontends.serve(device, options, stop, courier),
        }
    }
}

/// A process that holds its guest's slot or its socket, and is about to serve.
pub struct Daemon {
    pub(crate) flags: Flags,
    pub(crate) way: Way,
    pub(crate) options: Options,
    pub(crate) control: Option<Server>,
    pub(crate) answers: Answers,
    pub(crate) sandbox: Sandbox,
    pub(crate) tasks: Vec<Task>,
}

impl Daemon {
    /// Takes the slot or the socket that `flags` name, and makes the control socket.
    ///
    /// `identity`, such as `blk:/srv/root.img`, is how a restarted daemon finds its slot again. No
    /// two devices of one guest may share one, unless each is given `--slot`.
    pub fn new(flags: Flags, identity: &str) -> Result<Self> {
        log::set_level(flags.log_level);
        realtime::raise_limit(RLIMIT_NOFILE);
        // The kernel counts the guest's pages against the daemon, though killing it frees none of
        // them. Without CAP_SYS_RESOURCE this fails, and the choice stays with whoever started us.
        let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
        let options = Options {
            poll: match flags.poll {
                None => Poll::default(),
                Some(Duration::ZERO) => Poll::Off,
                Some(Duration::MAX) => Poll::Always,
                Some(time) => Poll::Adaptive(time),
            },
            on_worker_start: Some(realtime::worker_hook(flags.cpu.clone(), flags.rt_priority)?),
            ..Options::default()
        };
        if flags.lock_memory {
            realtime::lock_memory()?;
        }
        let (way, control) = open(&flags, identity)?;
        let answers = Answers::new(identity, options.stats.clone());
        Ok(Self {
            flags,
            way,
            options,
            control,
            answers,
            sandbox: Sandbox::new(),
            tasks: Vec::new(),
        })
    }

    /// Like [`new`](Self::new), for one of KHV's own devices. It checks the options first.
    pub fn for_options(options: &dyn khv_options::Options) -> Result<Self> {
        options.check()?;
        Ok(Self::new(options.flags().clone(), &options.identity())?.using(options))
    }

    /// Tells `khv check` what this daemon uses, so that it gives the same to no other.
    pub fn using(mut self, options: &dyn khv_options::Options) -> Self {
        let resources = self.guest().and_then(|_| options.resources().ok());
        self.answers.claims = resources
            .iter()
            .flatten()
            .filter_map(Resource::claim)
            .collect();
        self
    }

    /// With `--guest`, the guest's number and the slot that this daemon holds.
    pub fn guest(&self) -> Option<(u32, &Slot)> {
        match &self.way {
            Way::Guest(guest, slot) => Some((*guest, slot)),
            Way::VhostUser(_) => None,
        }
    }

    /// Widens the sandbox by what the device needs.
    pub fn sandbox(mut self, sandbox: Sandbox) -> Self {
        self.sandbox = sandbox;
        self
    }

    /// Gives the control socket's `stats` a JSON object of the device's own figures.
    pub fn stats(mut self, figures: impl FnMut() -> Value + 'static) -> Self {
        self.answers.device = Box::new(figures);
        self
    }

    /// Lets the control socket's `set` change `name`. `apply` gets the value as it was typed, runs
    /// inside the sandbox, and should neither block nor change anything if it fails.
    ///
    /// The last value is kept in the slot or the in-flight area. A successor applies it again
    /// before any queue resumes. A frontend can write that area, so for what it must not choose
    /// itself, use [`limit`](Self::limit).
    pub fn setting(mut self, name: &str, apply: impl FnMut(&str) -> Result<()> + 'static) -> Self {
        self.answers
            .settings
            .add(name, Box::new(apply), Kind::Lasting);
        self
    }

    /// Like [`setting`](Self::setting), for a limit on the guest, where 0 is none. `flag` is its
    /// value from the command line, which a frontend cannot loosen.
    pub fn limit(
        mut self,
        name: &str,
        flag: u64,
        parse: fn(&str) -> Result<u64, ParseError>,
        mut apply: impl FnMut(u64) + 'static,
    ) -> Self {
        let loosens =
            move |text: &str| flag != 0 && !parse(text).is_ok_and(|it| (1..=flag).contains(&it));
        let apply = move |text: &str| Ok(parse(text).map(&mut apply)?);
        let settings = &mut self.answers.settings;
        settings.add(name, Box::new(apply), Kind::Guarded(Box::new(loosens)));
        settings.has_limit |= flag != 0;
        self
    }

    /// Like [`setting`](Self::setting), for what a successor must not do again, such as growing a
    /// file.
    pub fn action(mut self, name: &str, apply: impl FnMut(&str) -> Result<()> + 'static) -> Self {
        self.answers
            .settings
            .add(name, Box::new(apply), Kind::Action);
        self
    }

    /// Lets the control socket's `open` start the service `name`. `start` gets the descriptors that
    /// came with the request. It runs inside the sandbox, and leaves what may block to a thread.
    pub fn service(
        mut self,
        name: &str,
        start: impl FnMut(Vec<OwnedFd>) -> khv_client::Result<()> + 'static,
    ) -> Self {
        self.answers.services.insert(name.into(), Box::new(start));
        self
    }

    /// Runs `task` on a thread of its own, inside the sandbox. Nothing waits for it at exit, and
    /// its error ends the daemon.
    pub fn background(mut self, task: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        self.tasks.push(Box::new(task));
        self
    }

    /// Serves until a signal comes, the guest is destroyed, or a connected `--fd` is closed.
    pub fn serve(self, device: Arc<dyn Device>) -> Result<()> {
        self.run(move |way, options, stop, courier| way.serve(device, options, stop, &courier))
    }

    /// Like [`serve`](Self::serve), for a 16550. Only a KHV guest can have one.
    pub fn serve_uart(self, mut uart: impl Registers + Send + 'static) -> Result<()> {
        self.run_in_slot("vhost-user cannot carry a UART", move |slot, stop| {
            slot.serve_uart(&mut uart, stop)
        })
    }

    /// Like [`serve_uart`](Self::serve_uart), for the configuration space of a PCI function.
    pub fn serve_function(self, mut config: impl Registers + Send + 'static) -> Result<()> {
        self.run_in_slot(
            "only a KHV guest can own a PCI function",
            move |slot, stop| slot.serve_function(&mut config, stop),
        )
    }

    /// Like [`serve_uart`](Self::serve_uart), for the 16550 that is in the firmware.
    pub fn serve_serial(
        self,
        serial: Serial,
        mut terminal: impl Terminal + Send + 'static,
    ) -> Result<()> {
        self.run_in_slot("vhost-user cannot carry a UART", move |slot, stop| {
            slot.serve_serial(&serial, &mut terminal, stop)
        })
    }

    /// Like [`serve`](Self::serve), for another program's vhost-user backend.
    pub fn forward(self, forwarder: Forwarder) -> Result<()> {
        self.run_in_slot("only a KHV guest needs a forwarder", |slot, stop| {
            slot.forward(forwarder, stop)
        })
    }

    /// For what has no workers, so that the serving thread is pinned and raised in their place.
    fn run_in_slot(
        self,
        refusal: &'static str,
        serve: impl FnOnce(Slot, &Signal) -> khv_transport::Result<Ended> + Send + 'static,
    ) -> Result<()> {
        self.run(move |way, options, stop, _| {
            let Way::Guest(_, slot) = way else {
                bail!(Error::invalid(refusal).remedy("give --guest"));
            };
            if let Some(start) = &options.on_worker_start {
                start(0)?;
            }
            Ok(serve(slot, stop).map(drop)?)
        })
    }

    pub(crate) fn run(
        mut self,
        serve: impl FnOnce(Way, &Options, &Signal, Courier) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let notifier = Notifier::connect();
        let ending = signals::divert().context("cannot watch for signals")?;
        if let (Way::VhostUser(_), Some(control)) = (&self.way, &self.control) {
            self.answers.settings.call_witness(&control.path);
        }
        if self.flags.sandbox {
            if let Way::VhostUser(Frontends::Client(dialer, _)) = &self.way {
                self.sandbox = self.sandbox.dial(dialer);
            }
            self.sandbox.close(&self.flags)?;
        }
        // The sockets go first, so that whoever takes the slot next finds the paths free.
        let (ready, leaving) = (|| notifier.ready(), socket::remove_all);
        let (done, serving) = self.attend(serve, ending.as_fd(), ready, leaving)?;
        if !done.wait(Some(GRACE)) {
            let error = Error::new(
                ErrorKind::TimedOut,
                format!("gave up on I/O that has not ended in {GRACE:?}"),
            );
            fail(&error.remedy("check the storage").into());
        }
        serving.join().expect("a panic aborts the process")
    }

    /// Answers the control socket until `serve` ends or `ending` is readable. Returns the thread of
    /// `serve`, which has been told to stop, and the signal of its end.
    pub(crate) fn attend(
        mut self,
        serve: impl FnOnce(Way, &Options, &Signal, Courier) -> Result<()> + Send + 'static,
        ending: BorrowedFd,
        on_ready: impl FnOnce(),
        on_leaving: impl FnOnce(),
    ) -> Result<(Signal, thread::JoinHandle<Result<()>>)> {
        let mut on_ready = Some(on_ready);
        let (stop, done) = (Signal::new()?, Signal::new()?);
        let (courier, deliveries) = Courier::new()?;
        let mut serving_now = Signal::new()?;
        serving_now.raise();
        if let Way::Guest(guest, slot) = &self.way {
            tracing::debug!("serving slot {} of guest {guest}", slot.number());
            self.answers.settings.recall(slot.notes(), Source::Slot);
            // A device can still refuse a running guest, and must not have said READY by then.
            serving_now = slot.announced();
        }

        for task in self.tasks {
            spawn("background", || task().unwrap_or_else(|error| fail(&error)))?;
        }
        let serving = spawn("serve", {
            let (stop, done) = (stop.clone(), done.clone());
            move || {
                let result = serve(self.way, &self.options, &stop, courier);
                done.raise();
                result
            }
        })?;

        loop {
            let own = [
                ending.as_fd(),
                done.as_fd(),
                deliveries.arrived.as_fd(),
                serving_now.as_fd(),
            ];
            let mut fds = Vec::from(own.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            fds.extend(self.control.iter().flat_map(Server::interests));
            sys::poll(&mut fds, None)?;
            let ready: Vec<_> = fds.iter().map(|fd| !sys::happened(fd).is_empty()).collect();
            if ready[3] && serving_now.take() {
                on_ready.take().into_iter().for_each(|tell| tell());
            }
            if ready[0] || ready[1] {
                break;
            }
            if ready[2] {
                deliveries.take(&mut self.answers.settings);
            }
            if let Some(server) = &mut self.control {
                server.advance(&ready[4..], |request, files| {
                    self.answers.answer(request, files)
                });
            }
        }

        on_leaving();
        stop.raise();
        drop(deliveries);
        Ok((done, serving))
    }
}

fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<thread::JoinHandle<T>> {
    thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .context("cannot start a thread")
}

/// Ends the daemon while other threads still run.
fn fail(error: &anyhow::Error) -> ! {
    report::complain(error);
    signals::exit(1)
}

fn open(flags: &Flags, identity: &str) -> Result<(Way, Option<Server>)> {
    let (way, control) = if let Some(guest) = flags.guest()? {
        let slot = Slot::open(guest, flags.slot, identity)?;
        // If this fails, so does listening there, with a better message.
        let _ = std::fs::create_dir_all(paths::run_dir(guest));
        let control = open_control(flags, Some(paths::control_socket(guest, slot.number())));
        (Way::Guest(guest, slot), control)
    } else if let Some(path) = &flags.socket_path {
        // Whoever sees the main socket can count on the control socket.
        let control = open_control(flags, Some(paths::control_socket_beside(path)));
        let frontends = match flags.client {
            true => Frontends::Client(Dialer::new([path])?, path.clone()),
            false => Frontends::Listener(socket::listen(path)?),
        };
        (Way::VhostUser(frontends), control)
    } else {
        let fd = flags
            .fd
            .map_or_else(systemd::activated, |fd| Ok(Some(fd)))?;
        let fd = fd.ok_or(
            Error::invalid("there is nobody to serve")
                .remedy("give --guest N, or --socket-path PATH"),
        )?;
        let frontends = Frontends::inherit(fd)?;
        let control = open_control(
            flags,
            frontends
                .listening_path()
                .as_deref()
                .map(paths::control_socket_beside),
        );
        (Way::VhostUser(frontends), control)
    };

    match control {
        Err(error) if flags.control.is_none() => {
            let cause = error.message();
            tracing::warn!("serving with no control socket: {cause}; --control gives another path");
            Ok((way, None))
        }
        control => Ok((way, control?)),
    }
}

fn open_control(flags: &Flags, default: Option<PathBuf>) -> khv_client::Result<Option<Server>> {
    let path = flags
        .control
        .clone()
        .or(default)
        .filter(|path| path != Path::new("off"));
    path.as_deref().map(Server::listen).transpose()
}
