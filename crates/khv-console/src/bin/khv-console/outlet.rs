//! The host's end of one port: its socket, and the clients that are attached.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use khv_client::sys;
use khv_console::{Port, Waiting, WindowSize};
use khv_daemon::{Result, Value, json};
use nix::poll::{PollFd, PollFlags};

use crate::client::Client;
use crate::files;
use crate::pty::Pty;
use crate::receipt::Receipts;

const MOST_CLIENTS: usize = 16;

#[derive(Default)]
struct Counters {
    attached: AtomicU64,
    missed: AtomicU64,
}

/// Something that an outlet waits for.
#[derive(Clone, Copy)]
pub enum Source {
    Port,
    Receipts,
    Client(usize),
    Listener,
}

pub struct Outlet {
    name: String,
    path: PathBuf,
    port: Arc<Port>,
    listener: UnixListener,
    receipts: Receipts,
    /// If there is one, it is the first client, for good.
    pty: Option<Pty>,
    clients: Vec<Client>,
    /// The furthest position that any client has read.
    read: u64,
    counters: Arc<Counters>,
}

impl Outlet {
    /// `is_new` says that no daemon has served this guest's console before.
    pub fn open(name: &str, path: &Path, port: Arc<Port>, pty: bool, is_new: bool) -> Result<Self> {
        // The socket first: holding it shows that no live daemon owns the files or the link.
        let listener = khv_daemon::listen(path)?;
        if port.is_lossless() {
            files::attach(&port, path, is_new)?;
        }
        let mut this = Self {
            name: name.into(),
            path: path.into(),
            port,
            listener,
            receipts: Receipts::new()?,
            pty: None,
            clients: Vec::new(),
            read: 0,
            counters: Arc::default(),
        };
        if pty {
            let (pty, file) = Pty::open(&path.with_added_extension("pty"))?;
            this.add(file.into(), Some(pty.terminal()?))?;
            this.pty = Some(pty);
        }
        Ok(this)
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
                "backlog_bytes": port.waiting().output,
                "waiting_input_bytes": port.waiting().input,
                "attached": counters.attached.load(Relaxed),
                "missed_bytes": counters.missed.load(Relaxed),
            })
        }
    }

    /// What to wait for. The listener comes after the clients, whose indices it changes.
    pub fn interests(&self) -> impl Iterator<Item = (Source, PollFd<'_>)> {
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        // With nobody attached, the guest's output wakes nothing here.
        let port =
            (!self.clients.is_empty()).then(|| (Source::Port, readable(self.port.changed())));
        let receipts = (Source::Receipts, readable(self.receipts.as_fd()));
        let receipts = self.port.is_lossless().then_some(receipts);
        let clients = self.clients.iter().enumerate();
        let clients = clients.map(|(at, client)| (Source::Client(at), client.interest(&self.port)));
        let listener = (
            Source::Listener,
            PollFd::new(self.listener.as_fd(), PollFlags::POLLIN),
        );
        let first = port.into_iter().chain(receipts);
        first.chain(clients).chain([listener])
    }

    /// The pseudo-terminal's size, if this is a key press there and its user has changed it.
    pub fn resized(&mut self, source: Source, events: PollFlags) -> Option<WindowSize> {
        let is_typing = matches!(source, Source::Client(0)) && events.contains(PollFlags::POLLIN);
        self.pty.as_mut().filter(|_| is_typing)?.resized()
    }

    /// Serves what is ready.
    pub fn advance(&mut self, source: Source, events: PollFlags) {
        match source {
            Source::Port => self.port.acknowledge(),
            Source::Receipts => self.receipts.acknowledge(),
            Source::Client(index) => {
                let missed = self.clients[index].advance(&self.port, events);
                self.counters.missed.fetch_add(missed, Relaxed);
            }
            Source::Listener => _ = self.accept(),
        }
    }

    /// Says whether anybody was waiting to be accepted.
    fn accept(&mut self) -> bool {
        // First, so that a new client starts where one that has just left stopped.
        self.dismiss_those_that_left();
        let Some(mut stream) = khv_daemon::accept(&self.listener) else {
            return false;
        };
        let added = stream.set_nonblocking(true).and_then(|()| {
            if self.connections().len() < MOST_CLIENTS {
                return self.add(stream.into(), None);
            }
            if !self.port.is_lossless() {
                let _ = write!(
                    stream,
                    "khv-console: {MOST_CLIENTS} clients are attached; detach one\r\n"
                );
            }
            Err(io::Error::other(format!("{MOST_CLIENTS} are attached")))
        });
        if let Err(error) = added {
            tracing::warn!("refused a client of {}: {error}", self.name);
        }
        true
    }

    fn add(&mut self, end: OwnedFd, terminal: Option<OwnedFd>) -> io::Result<()> {
        let client = Client::new(end.into(), terminal, &self.port, self.read);
        if self.port.is_lossless() {
            client.ends().try_for_each(|end| self.receipts.watch(end))?;
        }
        self.clients.push(client);
        Ok(())
    }

    fn dismiss_those_that_left(&mut self) {
        for client in &mut self.clients[self.pty.is_some().into()..] {
            let mut fds = [client.interest(&self.port)];
            let _ = sys::poll(&mut fds, Some(std::time::Duration::ZERO));
            if sys::happened(&fds[0]).contains(PollFlags::POLLHUP) {
                client.advance(&self.port, PollFlags::POLLHUP);
            }
        }
        self.tidy();
    }

    fn connections(&self) -> &[Client] {
        &self.clients[self.pty.is_some().into()..]
    }

    /// Call it after anything has happened to a client.
    pub fn tidy(&mut self) {
        if self.port.is_lossless() {
            self.clients.iter_mut().for_each(Client::check_receipt);
            self.read = (self.clients.iter().map(Client::has_read)).fold(self.read, u64::max);
            // Not the pseudo-terminal, which may have no user and would then stop every connection.
            let readers = self.connections().iter().filter(|client| client.receives());
            let slowest = readers.map(Client::has_read).fold(self.read, u64::min);
            self.port.release_output(slowest);
        }
        let mut permanent = self.pty.is_some();
        self.clients
            .retain(|client| std::mem::take(&mut permanent) || !client.is_gone());
        self.counters
            .attached
            .store(self.connections().len() as u64, Relaxed);
    }

    /// Starts the daemon's exit, once the guest's last output is in the port.
    pub fn wind_up(&mut self) {
        // The socket has left the file system, so only those that came before can be waiting.
        while self.accept() {}
        for client in &mut self.clients {
            client.wind_up(&self.port);
        }
        if !self.port.is_lossless() {
            self.hand_over();
        }
    }

    /// Stops waiting for the clients to read each chunk.
    pub fn hand_over(&mut self) {
        self.clients.iter_mut().for_each(Client::hand_over);
    }

    /// Hands each client what the kernel takes. Returns how much output is left to wait for, summed
    /// over the clients that must lose nothing.
    pub fn flush(&mut self) -> u64 {
        for client in &mut self.clients {
            client.fill(&self.port);
        }
        self.tidy();
        let end = self.port.totals().output;
        // Only reading shows that a pseudo-terminal has a user.
        let unused = self.pty.is_some() && self.clients[0].has_read() == 0;
        let readers = self.clients[unused.into()..].iter();
        let readers = readers.filter(|client| client.receives() && self.port.is_lossless());
        readers.map(|client| end - client.has_read()).sum()
    }

    /// Whether a connection has yet to get output that it must not lose. Unlike the user of a
    /// pseudo-terminal, it is known to be there.
    pub fn is_awaited(&self) -> bool {
        let end = self.port.totals().output;
        let is_behind = |client: &Client| client.receives() && client.has_read() < end;
        self.port.is_lossless() && self.connections().iter().any(is_behind)
    }

    /// Says what is left for a successor.
    pub fn report(&self) {
        let waiting = self.port.waiting();
        if self.port.is_lossless() && waiting != Waiting::default() {
            tracing::warn!(
                "port {} has {} bytes for the host and {} for the guest left; they wait beside {:?} \
                 for this guest's next daemon",
                self.name,
                waiting.output,
                waiting.input,
                self.path
            );
        }
    }
}
