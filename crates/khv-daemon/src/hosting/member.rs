//! The member's side. It reads nothing from a guest or a frontend, and has no sandbox, because it
//! must open its slot again for each host.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use khv_client::control::Reply;
use khv_client::handover::{Handover, LONGEST_LINE, Progress, Whom};
use khv_client::{Error, ErrorKind, GuestNode, State, sys};
use khv_transport::History;
use khv_transport::slot::Slot;
use nix::poll::{PollFd, PollFlags};
use nix::sys::signalfd::SignalFd;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::{Value, json};

use crate::control::server::Server;
use crate::control::witness::Witness;
use crate::daemon::{Daemon, GRACE, Way};
use crate::frontends::{FIRST_RETRY, Frontends, SLOWEST_RETRY};
use crate::sandbox::Dialer;
use crate::systemd::Notifier;
use crate::{signals, socket};

/// What a member keeps from one host to the next.
struct Standing<'a> {
    host: &'a Path,
    dialer: Dialer,
    /// The host's name in messages.
    title: &'a str,
    handover: Handover,
    seat: Seat,
    control: Option<Server>,
    witness: Option<File>,
    ending: SignalFd,
    notifier: Option<Notifier>,
}

enum Seat {
    /// The slot is held only until a host has it. With no host it is free, as when a daemon is dead.
    Guest(GuestNode, u32, Option<Slot>),
    Socket(Frontends),
}

impl Daemon {
    /// Has the [host](Self::host) at the socket `host` serve in this daemon's place, and gives it
    /// `device`. It waits for a host that is not there, and for the successor of one that ends.
    /// `title`, such as "the switch lan", names the host in messages.
    pub fn hand_over(self, host: &Path, title: &str, device: Value) -> Result<()> {
        let control = self.control;
        let (seat, witness) = match self.way {
            Way::Guest(guest, slot) => {
                let node = GuestNode::open(guest)?;
                (Seat::Guest(node, slot.number(), Some(slot)), None)
            }
            Way::VhostUser(frontends) => {
                let witness = control.as_ref().and_then(|it| Witness::file(&it.path));
                (Seat::Socket(frontends), witness)
            }
        };
        let mut standing = Standing {
            host,
            dialer: Dialer::new([host])?,
            title,
            handover: Handover {
                whom: Whom::Listener,
                control: control.is_some(),
                witness: witness.is_some(),
                identity: self.answers.identity,
                claims: self.answers.claims,
                device,
            },
            seat,
            control,
            witness,
            ending: signals::divert().context("cannot watch for signals")?,
            notifier: Some(Notifier::connect()),
        };
        while let Some(stream) = standing.find_host()? {
            standing.send(&stream)?;
            if standing.follow(stream)? {
                break;
            }
            if let Seat::Socket(Frontends::Connected(_)) = standing.seat {
                let error = Error::new(ErrorKind::State, format!("{title} has ended"));
                bail!(error.remedy("connect the frontend anew, or give it a listening socket"));
            }
            tracing::warn!("{title} has ended");
            // A host that hangs up at once must not make the daemon spin.
            if !standing.pause(FIRST_RETRY)? {
                break;
            }
        }
        Ok(())
    }
}

impl Standing<'_> {
    /// `None` if a signal comes first, or the guest is destroyed.
    fn find_host(&mut self) -> Result<Option<UnixStream>> {
        let (title, mut pause) = (self.title, FIRST_RETRY);
        loop {
            if let Seat::Guest(node, ..) = &self.seat
                && node.state()? == State::Destroyed
            {
                return Ok(None);
            }
            match self.dialer.try_stream(self.host) {
                Ok(stream) => return Ok(Some(stream)),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    let error = Error::from(error).context(format!("cannot reach {title}"));
                    bail!(error.remedy(format!("run as a user who may write {:?}", self.host)));
                }
                Err(error) if pause == FIRST_RETRY => {
                    tracing::info!("waiting for {title} at {:?}: {error}", self.host);
                }
                Err(_) => {}
            }
            if let Seat::Guest(.., slot) = &mut self.seat {
                *slot = None;
            }
            if !self.pause(pause)? {
                return Ok(None);
            }
            pause = SLOWEST_RETRY.min(2 * pause);
        }
    }

    /// Tells the control socket's clients why nothing is served. False if a signal has come.
    fn pause(&mut self, time: Duration) -> Result<bool> {
        let deadline = Instant::now() + time;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let mut fds = vec![PollFd::new(self.ending.as_fd(), PollFlags::POLLIN)];
            fds.extend(self.control.iter().flat_map(Server::interests));
            sys::poll(&mut fds, Some(left))?;
            let ready: Vec<_> = fds.iter().map(|fd| !sys::happened(fd).is_empty()).collect();
            if ready[0] {
                return Ok(false);
            }
            let away = Error::new(ErrorKind::State, format!("{} is not running", self.title));
            if let Some(server) = &mut self.control {
                server.advance(&ready[1..], |_, _| Err(away.clone().remedy("start it")));
            }
        }
        Ok(true)
    }

    /// Whether the host has taken it shows in what [`follow`](Self::follow) reads.
    fn send(&mut self, mut stream: &UnixStream) -> Result<()> {
        self.control.iter_mut().for_each(Server::dismiss_clients);
        let slot;
        let mut files: Vec<BorrowedFd>;
        (self.handover.whom, files) = match &mut self.seat {
            Seat::Guest(node, number, held) => {
                let (guest, identity) = (node.number(), &self.handover.identity);
                let reopen = || Slot::open(guest, Some(*number), identity);
                slot = held.take().map_or_else(reopen, Ok)?;
                // Its number may have gone to another guest in the meantime.
                if node.state()? == State::Destroyed {
                    bail!(node.gone());
                }
                let (history, files) = slot.parts();
                let whom = Whom::Guest {
                    guest,
                    slot: *number,
                    resumed: history == History::Running,
                };
                (whom, files.into())
            }
            Seat::Socket(Frontends::Listener(socket)) => (Whom::Listener, vec![(*socket).as_fd()]),
            Seat::Socket(Frontends::Connected(socket)) => {
                (Whom::Connected, vec![(*socket).as_fd()])
            }
            Seat::Socket(Frontends::Client(..)) => {
                let error = Error::invalid(format!("{} cannot connect to frontends", self.title));
                bail!(error.remedy("leave out --client, and have the frontend connect"));
            }
        };
        files.extend(self.control.iter().map(AsFd::as_fd));
        files.extend(self.witness.iter().map(AsFd::as_fd));
        let files: Vec<_> = files.iter().map(AsRawFd::as_raw_fd).collect();
        let line = format!("{}\n", json!(self.handover));
        let (bytes, rights) = (line.as_bytes(), [ControlMessage::ScmRights(&files)]);
        let (first, flags) = ([IoSlice::new(bytes)], MsgFlags::MSG_NOSIGNAL);
        match sendmsg::<()>(stream.as_raw_fd(), &first, &rights, flags, None) {
            Ok(sent) => _ = stream.write_all(&bytes[sent..]),
            Err(_) => _ = stream.shutdown(Shutdown::Write),
        }
        Ok(())
    }

    /// Waits while the host serves. True if the work is over, and false if the host has gone.
    fn follow(&mut self, stream: UnixStream) -> Result<bool> {
        stream.set_read_timeout(Some(GRACE))?;
        let mut lines = BufReader::new((&stream).take(2 * LONGEST_LINE as u64));
        loop {
            let mut fds =
                [self.ending.as_fd(), stream.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            sys::poll(
                &mut fds,
                (!lines.buffer().is_empty()).then_some(Duration::ZERO),
            )?;
            if !sys::happened(&fds[0]).is_empty() {
                socket::remove_all();
                // Once the host has closed too, a successor finds the slot and the address free.
                let _ = stream.shutdown(Shutdown::Write);
                let _ = io::copy(&mut lines, &mut io::sink());
                return Ok(true);
            }
            let mut line = Vec::new();
            if lines.read_until(b'\n', &mut line).is_err() || !line.ends_with(b"\n") {
                return Ok(false);
            }
            match serde_json::from_slice(&line) {
                Ok(Reply::Done {
                    ok: Progress::Ready,
                }) => self.notifier.take().into_iter().for_each(Notifier::ready),
                Ok(Reply::Done { ok: Progress::Done }) => return Ok(true),
                Ok(Reply::Refused(error)) => bail!(error.context(self.title)),
                Err(_) => {
                    let problem = format!("{:?} is not the socket of {}", self.host, self.title);
                    bail!(Error::new(ErrorKind::Protocol, problem).remedy("check its path"));
                }
            }
        }
    }
}
