//! Carries bytes between this process's standard streams and a console's socket.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use khv::supervise::Outlet;
use khv::{Guest, Result, SlotKind};
use khv_client::{DeviceType, control, paths, sys};
use nix::poll::PollFlags;
use nix::sys::termios::{self, OutputFlags, SetArg, Termios};
use tokio::net::UnixStream;
use tokio::select;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

/// Ctrl-], as in telnet and virsh.
const ESCAPE: u8 = 0x1d;
const RECONNECT: Duration = Duration::from_millis(50);
/// A terminal is read even while the guest takes nothing, so that the escape key always works.
/// What is typed beyond this much is dropped.
const MOST_TYPED: usize = 1 << 20;
/// No more is taken from the guest while this much waits for standard output's reader.
pub const BACKLOG: usize = 16 << 10;

/// Passes every key on, and puts the terminal back when dropped.
struct Raw(Termios);

impl Raw {
    fn enter() -> Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        termios::cfmakeraw(&mut raw);
        // Our own messages, and the daemons', end their lines with a bare line feed.
        raw.output_flags |= OutputFlags::OPOST;
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Self(saved))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}

/// What one [`Relay::step`] met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Nothing,
    Escape,
    /// Nobody reads standard output any more.
    OutputClosed,
}

pub struct Relay {
    pub path: PathBuf,
    socket: Option<UnixStream>,
    /// While there is no socket: when to try again.
    retry: Instant,
    raw: Option<Raw>,
    /// Until it ends.
    input: Option<mpsc::Receiver<Vec<u8>>>,
    unsent: Vec<u8>,
    has_sent: bool,
    resized: Signal,
    /// When a byte last went either way.
    active: Instant,
}

impl Relay {
    /// Connects to `path` whenever a daemon listens there.
    pub fn new(path: PathBuf) -> Result<Self> {
        // A background job that touched its terminal would be suspended.
        let background =
            nix::unistd::tcgetpgrp(io::stdin()).is_ok_and(|it| it != nix::unistd::getpgrp());
        Ok(Self {
            path,
            socket: None,
            retry: Instant::now(),
            raw: (io::stdin().is_terminal() && !background)
                .then(Raw::enter)
                .transpose()?,
            input: (!background).then(read_input),
            unsent: Vec::new(),
            has_sent: false,
            resized: signal(SignalKind::window_change())?,
            active: Instant::now(),
        })
    }

    /// Makes the terminal raw, or gives it back its own keys, such as Ctrl-C.
    pub fn set_raw(&mut self, raw: bool) {
        if raw != self.raw.is_some() {
            self.raw = raw.then(Raw::enter).and_then(Result::ok);
        }
    }

    pub fn is_interactive(&self) -> bool {
        self.raw.is_some()
    }

    /// Once piped input has ended and is all sent: since when nothing has moved.
    pub fn quiet_since(&self) -> Option<Instant> {
        (self.input.is_none() && self.has_sent && self.unsent.is_empty()).then_some(self.active)
    }

    /// Waits until something can be moved, and moves it. Cancelling it loses nothing.
    pub async fn step(&mut self, guest: &Guest, out: &Outlet) -> Event {
        let (socket, reads) = (
            self.socket.as_ref(),
            self.is_interactive() || self.unsent.is_empty(),
        );
        select! {
            socket = async { sleep_until(self.retry).await; UnixStream::connect(&self.path).await }, if socket.is_none() => {
                // A daemon that hangs up at once must not make this spin.
                (self.socket, self.retry) = (socket.ok(), Instant::now() + RECONNECT);
                self.socket.iter().for_each(|_| tell_size(guest));
            }
            _ = self.resized.recv() => tell_size(guest),
            Some(bytes) = async { Some(self.input.as_mut()?.recv().await) }, if reads => return self.take_input(bytes),
            Some(_) = async { Some(socket?.writable().await) }, if !self.unsent.is_empty() => self.send(),
            Some(true) = async { Some(out.drained_to(BACKLOG).await && socket?.readable().await.is_ok()) } => self.receive(out),
            () = out.closed() => return Event::OutputClosed,
        }
        Event::Nothing
    }

    /// Prints what the daemon still has, for a guest that has stopped, until `most` bytes wait for
    /// standard output's reader. It then waits for that reader.
    pub async fn drain(&mut self, out: &Outlet, most: usize) {
        if self.socket.is_none() {
            self.socket = UnixStream::connect(&self.path).await.ok();
        }
        while let Some(socket) = &self.socket {
            if !out.drained_to(most).await
                || timeout(2 * RECONNECT, socket.readable()).await.is_err()
            {
                break;
            }
            self.receive(out);
        }
    }

    fn take_input(&mut self, bytes: Option<Vec<u8>>) -> Event {
        let Some(bytes) = bytes else {
            self.input = None;
            return Event::Nothing;
        };
        let escape = bytes
            .iter()
            .position(|&byte| byte == ESCAPE && self.is_interactive());
        if self.unsent.len() < MOST_TYPED {
            self.unsent.extend(&bytes[..escape.unwrap_or(bytes.len())]);
        }
        self.send();
        escape.map_or(Event::Nothing, |_| Event::Escape)
    }

    fn send(&mut self) {
        match self
            .socket
            .as_ref()
            .filter(|_| !self.unsent.is_empty())
            .map(|it| it.try_write(&self.unsent))
        {
            Some(Ok(sent)) => {
                self.unsent.drain(..sent);
                (self.has_sent, self.active) = (true, Instant::now());
            }
            Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => self.socket = None,
            _ => {}
        }
    }

    fn receive(&mut self, out: &Outlet) {
        let mut buffer = [0; BACKLOG];
        match self.socket.as_ref().map(|it| it.try_read(&mut buffer)) {
            Some(Ok(count @ 1..)) => {
                self.active = Instant::now();
                out.write(buffer[..count].into());
            }
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.socket = None,
        }
    }
}

/// Reads standard input on a thread, since it may be a file, and its flags are not ours to change.
fn read_input() -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        loop {
            match sys::retry(|| nix::unistd::read(io::stdin(), &mut buffer)) {
                Ok(count @ 1..) if sender.blocking_send(buffer[..count].into()).is_ok() => {}
                Err(nix::Error::EAGAIN) => {
                    let _ = sys::poll_one(io::stdin(), PollFlags::POLLIN, None);
                }
                _ => return,
            }
        }
    });
    receiver
}

/// Passes the window's size to the virtio console, if there are both.
fn tell_size(guest: &Guest) {
    let (Ok(size), Ok(slots)) = (sys::tcgetwinsize(io::stdout()), guest.slots()) else {
        return;
    };
    let console = slots
        .iter()
        .find(|slot| slot.kind == SlotKind::Virtio(DeviceType::CONSOLE));
    if let Some(console) = console.filter(|_| size.ws_col != 0) {
        let control = paths::control_socket(guest.number(), console.slot);
        let size = format!("{}x{}", size.ws_col, size.ws_row);
        // On a thread, so that a stuck daemon does not hold up the escape key.
        std::thread::spawn(move || control::set(&control, &[("size", &size)]));
    }
}
