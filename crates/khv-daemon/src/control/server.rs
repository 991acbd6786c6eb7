//! Serves control clients without ever waiting for one.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use khv_client::control::{Reply, Request};
use khv_client::{Error, Result, sys};
use nix::poll::{PollFd, PollFlags};
use serde_json::{Value, json};

use crate::socket;

/// One more displaces the client that has been quiet for longest, so idle ones lock nobody out.
const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: usize = 4096;
/// Further descriptors that come with a request are closed.
const MOST_FILES: usize = 8;

fn parse(line: &[u8]) -> Result<Request> {
    serde_json::from_slice(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)).map_err(
        |cause| {
            let what = if cause.is_data() {
                "the request is wrong"
            } else {
                "the request is not JSON"
            };
            Error::from(cause).context(what).remedy(
                r#"send {"command":"stats"} or {"command":"set","name":"...","value":"..."}"#,
            )
        },
    )
}

pub(crate) struct Server {
    pub(crate) path: PathBuf,
    listener: UnixListener,
    /// The most recently active is last.
    clients: VecDeque<Client>,
}

impl Server {
    pub(crate) fn listen(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            ..Self::over(socket::listen_privately(path)?)
        })
    }

    /// Serves at a listener that another process has made, and whose path is that one's affair.
    pub(crate) fn over(listener: UnixListener) -> Self {
        Self {
            path: PathBuf::new(),
            listener,
            clients: VecDeque::new(),
        }
    }

    pub(crate) fn dismiss_clients(&mut self) {
        self.clients.clear();
    }

    /// What to wait for: each client, then the listener.
    pub(crate) fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let clients = self.clients.iter().map(|client| match client.has_work() {
            true => PollFd::new(client.stream.as_fd(), PollFlags::POLLOUT),
            false => PollFd::new(client.stream.as_fd(), PollFlags::POLLIN),
        });
        clients.chain([PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)])
    }

    /// Takes one step for each of [`interests`](Self::interests) that is `ready`.
    pub(crate) fn advance(
        &mut self,
        ready: &[bool],
        mut answer: impl FnMut(Request, Vec<OwnedFd>) -> Result<Value>,
    ) {
        let mut active = Vec::new();
        for (mut client, &ready) in std::mem::take(&mut self.clients).into_iter().zip(ready) {
            if !ready {
                self.clients.push_back(client);
                continue;
            }
            match client.step(&mut answer) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => {}
                _ if client.ended && !client.has_work() => {}
                _ => active.push(client),
            }
        }
        self.clients.extend(active);

        if ready.last() == Some(&true)
            && let Some(stream) = socket::accept(&self.listener)
            && stream.set_nonblocking(true).is_ok()
        {
            if self.clients.len() == MOST_CLIENTS {
                self.clients.pop_front();
            }
            let (input, files, output) = Default::default();
            self.clients.push_back(Client {
                stream,
                input,
                files,
                output,
                ended: false,
            });
        }
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

struct Client {
    stream: UnixStream,
    input: Vec<u8>,
    /// The descriptors that have come since the last request.
    files: Vec<OwnedFd>,
    /// At most one reply: a client that does not read is not listened to.
    output: Vec<u8>,
    ended: bool,
}

impl Client {
    fn has_work(&self) -> bool {
        !self.output.is_empty() || self.input.contains(&b'\n')
    }

    fn step(
        &mut self,
        answer: impl FnOnce(Request, Vec<OwnedFd>) -> Result<Value>,
    ) -> io::Result<()> {
        if !self.has_work() {
            self.receive()?;
        }
        if self.output.is_empty()
            && let Some(end) = self.input.iter().position(|&byte| byte == b'\n')
        {
            let line: Vec<u8> = self.input.drain(..=end).collect();
            if !line.trim_ascii().is_empty() {
                let files = std::mem::take(&mut self.files);
                self.reply(parse(&line).and_then(|request| answer(request, files)));
            }
        }
        if !self.output.is_empty() {
            let written = self.stream.write(&self.output)?;
            self.output.drain(..written);
        }
        Ok(())
    }

    fn receive(&mut self) -> io::Result<()> {
        let mut buffer = [0; LONGEST_REQUEST];
        let room = &mut buffer[..LONGEST_REQUEST - self.input.len()];
        let count = sys::receive(&self.stream, room, &mut self.files)?;
        self.files.truncate(MOST_FILES);
        self.input.extend(&buffer[..count]);
        if count == 0 {
            // The last request may lack its newline.
            self.input.push(b'\n');
            self.ended = true;
        } else if self.input.len() == LONGEST_REQUEST && !self.has_work() {
            self.input.clear();
            self.ended = true;
            self.reply(Err(Error::invalid(format!(
                "the request is longer than {LONGEST_REQUEST} bytes"
            ))));
        }
        Ok(())
    }

    fn reply(&mut self, result: Result<Value>) {
        self.output = khv_units::escape_json(&format!("{}\n", json!(Reply::from(result)))).into();
    }
}
