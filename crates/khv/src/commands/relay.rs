//! Carries bytes between this process's standard streams and a console's socket.

use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use khv::signals::Signals;
use khv::{Guest, Result, Slot};
use rustix::event::{PollFd, PollFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Termios};

use super::output;

/// Ctrl-], as in telnet and virsh.
const ESCAPE: u8 = 0x1d;
const RECONNECT: Duration = Duration::from_millis(50);
/// A terminal is read even while the guest takes nothing, so that the escape key always works.
/// What is typed beyond this much is dropped.
const MOST_TYPED: usize = 1 << 20;

/// Passes every key on, and puts the terminal back when dropped.
struct Raw(Termios);

impl Raw {
    fn enter() -> io::Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        // Our own messages, and the daemons', end their lines with a bare line feed.
        raw.output_modes |= OutputModes::OPOST;
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(saved))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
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
    path: PathBuf,
    socket: Option<UnixStream>,
    raw: Option<Raw>,
    input_open: bool,
    unsent: Vec<u8>,
    has_sent: bool,
    resized: Signals,
    size_is_stale: bool,
    /// When a byte last went either way.
    active: Instant,
}

impl Relay {
    /// Connects to `path` whenever a daemon listens there.
    pub fn new(path: PathBuf) -> Result<Self> {
        let terminal = io::stdin().is_terminal();
        // A background job that touched its terminal would be suspended.
        let background =
            termios::tcgetpgrp(io::stdin()).is_ok_and(|it| it != rustix::process::getpgrp());
        Ok(Self {
            path,
            socket: None,
            raw: (terminal && !background).then(Raw::enter).transpose()?,
            input_open: !background,
            unsent: Vec::new(),
            has_sent: false,
            resized: Signals::catch(&[libc::SIGWINCH])?,
            size_is_stale: true,
            active: Instant::now(),
        })
    }

    pub fn is_interactive(&self) -> bool {
        self.raw.is_some()
    }

    pub fn is_connected(&self) -> bool {
        self.socket.is_some()
    }

    /// Once piped input has ended and is all sent: for how long nothing has moved.
    pub fn quiet_after_input(&self) -> Option<Duration> {
        (!self.input_open && self.has_sent && self.unsent.is_empty()).then(|| self.active.elapsed())
    }

    /// Moves what can be moved, after waiting for that, for one of `others`, or for `timeout`.
    pub fn step(
        &mut self,
        guest: &Guest,
        others: &[BorrowedFd<'_>],
        timeout: Option<Duration>,
    ) -> Result<Event> {
        if self.socket.is_none() {
            self.socket = UnixStream::connect(&self.path).ok();
            self.socket
                .iter()
                .try_for_each(|socket| socket.set_nonblocking(true))?;
            self.size_is_stale = true;
        }
        self.size_is_stale |= self.resized.take();
        if self.is_connected() && std::mem::take(&mut self.size_is_stale) {
            tell_size(guest);
        }

        let stdin = io::stdin();
        let reads = self.input_open && (self.is_interactive() || self.unsent.is_empty());
        let inputs = reads
            .then(|| stdin.as_fd())
            .into_iter()
            .chain([self.resized.as_fd()]);
        let watched = inputs.chain(others.iter().copied());
        let mut fds: Vec<_> = watched
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let sends = if self.unsent.is_empty() {
            PollFlags::empty()
        } else {
            PollFlags::OUT
        };
        fds.extend(
            self.socket
                .iter()
                .map(|socket| PollFd::new(socket, PollFlags::IN | sends)),
        );
        let retry = (!self.is_connected()).then_some(RECONNECT);
        khv::poll(&mut fds, timeout.into_iter().chain(retry).min())?;

        if reads && !fds[0].revents().is_empty() && self.read_input() {
            return Ok(Event::Escape);
        }
        self.exchange()
            .map(|moved| moved.map_or(Event::OutputClosed, |_| Event::Nothing))
    }

    /// Prints what the daemon still has, for a guest that has stopped.
    pub fn drain(&mut self) -> Result<()> {
        while let Some(socket) = &self.socket {
            khv::poll(
                &mut [PollFd::new(socket, PollFlags::IN)],
                Some(2 * RECONNECT),
            )?;
            if self.exchange()?.is_none_or(|received| received == 0) {
                break;
            }
        }
        Ok(())
    }

    /// Tells whether the escape key was pressed.
    fn read_input(&mut self) -> bool {
        let mut buffer = [0; 4096];
        // Not through `Stdin`, whose buffer would hide bytes from poll.
        let bytes = match rustix::io::read(io::stdin(), &mut buffer) {
            Err(rustix::io::Errno::INTR | rustix::io::Errno::AGAIN) => return false,
            count => &buffer[..count.unwrap_or(0)],
        };
        self.input_open = !bytes.is_empty();
        let escape = bytes
            .iter()
            .position(|&byte| byte == ESCAPE && self.is_interactive());
        if self.unsent.len() < MOST_TYPED {
            self.unsent.extend(&bytes[..escape.unwrap_or(bytes.len())]);
        }
        escape.is_some() && self.exchange().is_ok()
    }

    /// Sends and receives once. Gives how much was received, unless the output is closed.
    fn exchange(&mut self) -> Result<Option<usize>> {
        let Some(socket) = &mut self.socket else {
            return Ok(Some(0));
        };
        if !self.unsent.is_empty()
            && let Ok(sent) = socket.write(&self.unsent)
        {
            self.unsent.drain(..sent);
            (self.has_sent, self.active) = (true, Instant::now());
        }
        let mut buffer = [0; 16384];
        match socket.read(&mut buffer) {
            Ok(count @ 1..) => {
                self.active = Instant::now();
                return Ok(output::write(&buffer[..count])?.then_some(count));
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => {
                self.socket = None;
                // A daemon that hangs up at once must not make this spin.
                std::thread::sleep(RECONNECT);
            }
        }
        Ok(Some(0))
    }
}

/// Passes the window's size to the virtio console, if there are both.
fn tell_size(guest: &Guest) {
    let (Ok(size), Ok(status)) = (termios::tcgetwinsize(io::stdout()), guest.status()) else {
        return;
    };
    let console = Slot::all(&status)
        .into_iter()
        .find(|slot| slot.kind == "console");
    if let Some(console) = console.filter(|_| size.ws_col != 0) {
        let control = khv_daemon::control::slot_path(guest.number(), console.slot);
        let size = format!("{}x{}", size.ws_col, size.ws_row);
        // On a thread, so that a stuck daemon does not hold up the escape key.
        std::thread::spawn(move || khv_daemon::control::set(&control, &[("size", &size)]));
    }
}
