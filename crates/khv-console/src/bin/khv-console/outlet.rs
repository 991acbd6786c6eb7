//! The host's end of each port, all served by one thread that never waits for any one client.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use khv_console::{Port, WindowSize};
use khv_daemon::{Result, Value, json};
use rustix::event::{PollFd, PollFlags, poll};

use crate::client::Client;
use crate::pty::Pty;

const MOST_CLIENTS: usize = 16;

/// How much of the backlog a new client gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replay {
    /// A person wants to see what was on the screen.
    All,
    /// A program must not get the same data twice.
    Unread,
}

#[derive(Default)]
struct Counters {
    attached: AtomicU64,
    missed: AtomicU64,
}

pub struct Outlet {
    name: String,
    path: PathBuf,
    port: Arc<Port>,
    listener: UnixListener,
    replay: Replay,
    /// If there is one, it is the first client, for good.
    pty: Option<Pty>,
    clients: Vec<Client>,
    /// The furthest position that any connection has been sent.
    read: u64,
    counters: Arc<Counters>,
}

impl Outlet {
    pub fn open(
        name: &str,
        path: &Path,
        port: Arc<Port>,
        replay: Replay,
        pty: bool,
    ) -> Result<Self> {
        // The socket first: holding it shows that no live daemon owns the link.
        let listener = khv_daemon::listen(path)?;
        let (pty, file) = pty
            .then(|| Pty::open(&path.with_added_extension("pty")))
            .transpose()?
            .unzip();
        Ok(Self {
            name: name.into(),
            path: path.into(),
            port,
            listener,
            replay,
            pty,
            clients: file
                .map(|file| Client::new(file, 0, 0))
                .into_iter()
                .collect(),
            read: 0,
            counters: Arc::default(),
        })
    }

    /// Reads this port's part of `stats`, from any thread.
    pub fn figures(&self) -> impl Fn() -> Value + use<> {
        let (name, path) = (self.name.clone(), self.path.display().to_string());
        let (port, counters) = (self.port.clone(), self.counters.clone());
        move || {
            json!({
                "name": name,
                "path": path,
                "output_bytes": port.totals().output,
                "input_bytes": port.totals().input,
                "attached": counters.attached.load(Relaxed),
                "missed_bytes": counters.missed.load(Relaxed),
            })
        }
    }

    fn accept(&mut self) {
        let Some(mut stream) = khv_daemon::accept(&self.listener) else {
            return;
        };
        if stream.set_nonblocking(true).is_err() {
            return;
        }
        if self.connections().len() >= MOST_CLIENTS && !self.make_room() {
            tracing::warn!(
                "refused a client of {}: {MOST_CLIENTS} are attached",
                self.name
            );
            if self.replay == Replay::All {
                let _ = write!(
                    stream,
                    "khv-console: {MOST_CLIENTS} clients are attached; detach one\r\n"
                );
            }
            return;
        }
        let (wanted, history_end) = match self.replay {
            Replay::All => (0, self.port.totals().output),
            Replay::Unread => (self.read, 0),
        };
        let position = self.port.read_output(wanted, 0, &mut Vec::new());
        self.clients.push(Client::new(
            OwnedFd::from(stream).into(),
            position,
            history_end,
        ));
    }

    /// Clients that have left pile up while the guest takes no input, and must not keep everyone
    /// from seeing why. The latest goes, so that what is delivered first stays whole.
    fn make_room(&mut self) -> bool {
        let Some(index) = self.connections().iter().rposition(Client::has_left) else {
            return false;
        };
        self.clients.remove(index + usize::from(self.pty.is_some()));
        tracing::warn!(
            "dropped the unread input of a client that left {}",
            self.name
        );
        true
    }

    fn connections(&self) -> &[Client] {
        &self.clients[self.pty.is_some().into()..]
    }

    fn tidy(&mut self) {
        self.read = self
            .connections()
            .iter()
            .map(Client::sent)
            .fold(self.read, u64::max);
        let mut permanent = self.pty.is_some();
        self.clients
            .retain(|client| std::mem::take(&mut permanent) || !client.is_gone());
        self.counters
            .attached
            .store(self.connections().len() as u64, Relaxed);
    }
}

#[derive(Clone, Copy)]
enum Source {
    Port,
    Client(usize),
    Listener,
}

/// Serves for ever. `resize` is told when the first port's pseudo-terminal has a new size.
pub fn serve(mut outlets: Vec<Outlet>, resize: impl Fn(WindowSize)) -> Result<()> {
    loop {
        for (number, source, events) in wait(&outlets)? {
            let outlet = &mut outlets[number];
            match source {
                Source::Port => outlet.port.acknowledge(),
                Source::Client(index) => {
                    if (number, index) == (0, 0)
                        && events.contains(PollFlags::IN)
                        && let Some(size) = outlet.pty.as_mut().and_then(Pty::resized)
                    {
                        resize(size);
                    }
                    let missed = outlet.clients[index].advance(&outlet.port, events);
                    outlet.counters.missed.fetch_add(missed, Relaxed);
                }
                Source::Listener => {
                    outlet.tidy();
                    outlet.accept();
                }
            }
        }
        outlets.iter_mut().for_each(Outlet::tidy);
    }
}

/// Sleeps until something is ready. An outlet's listener comes after its clients, whose indices
/// it changes.
fn wait(outlets: &[Outlet]) -> Result<Vec<(usize, Source, PollFlags)>> {
    let (mut sources, mut fds) = (Vec::new(), Vec::new());
    for (number, outlet) in outlets.iter().enumerate() {
        let mut watch = |source, fd| {
            sources.push((number, source));
            fds.push(fd);
        };
        // With nobody attached, the guest's output wakes nothing here.
        if !outlet.clients.is_empty() {
            watch(
                Source::Port,
                PollFd::from_borrowed_fd(outlet.port.changed(), PollFlags::IN),
            );
        }
        for (index, client) in outlet.clients.iter().enumerate() {
            if let Some(fd) = client.interest(&outlet.port) {
                watch(Source::Client(index), fd);
            }
        }
        watch(
            Source::Listener,
            PollFd::new(&outlet.listener, PollFlags::IN),
        );
    }
    rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
    let all = sources
        .into_iter()
        .zip(fds)
        .map(|((number, source), fd)| (number, source, fd.revents()));
    Ok(all.filter(|(.., events)| !events.is_empty()).collect())
}
