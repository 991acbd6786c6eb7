//! The root's end of a connection. All that arrives on it is the guest's, and is not trusted.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::time::Duration;

use khv_client::{Context, Error, ErrorKind, Result};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use crate::frame::{Frame, WINDOW, chunk};

/// How long an agent gets to greet, once its kernel has taken the connection.
const GREETING: Duration = Duration::from_secs(30);
/// More than khv-vsock's `OK` and a port.
const LONGEST_LINE: u64 = 32;

/// A connection to a guest's agent, for one request. Dropping it ends the command.
#[derive(Debug)]
pub struct Agent(UnixStream);

impl Agent {
    /// Asks the khv-vsock at `path` for the guest's `port`, and gives the guest's kernel `patience`
    /// to take the call. Gives nothing if no agent is there, or none yet.
    pub fn call(path: &Path, port: u32, patience: Duration) -> Result<Option<Self>> {
        use io::ErrorKind::PermissionDenied;

        match dial(path, port, patience) {
            Ok(stream) => Self::greet(stream),
            Err(error) if error.kind() == PermissionDenied => Err(Error::from(error)
                .context(format!("cannot connect to {path:?}"))
                .remedy("ask as root, or as the user who runs the guest's khv-vsock")),
            Err(_) => Ok(None),
        }
    }

    /// Waits for the agent's greeting on a connection. Gives nothing if none comes.
    pub fn greet(stream: UnixStream) -> Result<Option<Self>> {
        stream.set_read_timeout(Some(GREETING))?;
        let greeting = Frame::read(&stream);
        stream.set_read_timeout(None)?;
        match greeting {
            Ok(Frame::Hello(_)) => Ok(Some(Self(stream))),
            Ok(Frame::Sealed) => Err(Error::new(
                ErrorKind::Sealed,
                "it is sealed, and its agent does not take the root's commands",
            )
            .remedy("only the guest can allow them, with `khv-agent --allow-sealed`")),
            Ok(_) => Err(broken("it does not greet")),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(broken(error)),
            Err(_) => Ok(None),
        }
    }

    /// Runs a command in the guest, and gives its status as a shell would. `input` is read on a
    /// thread of its own, which may still wait for it when this returns.
    pub fn run(
        self,
        command: &[OsString],
        input: impl Read + Send + 'static,
        output: impl Write,
        errors: impl Write,
    ) -> Result<u8> {
        let words = command.iter().map(|word| word.as_bytes().to_vec());
        (words.map(Frame::Argument).chain([Frame::Run]))
            .try_for_each(|frame| frame.write(&self.0))
            .doing("send the command")?;

        let (grant, credits) = sync_channel(WINDOW);
        // Credit beyond the window is dropped, so a flood of it takes no memory.
        let grant = move || _ = grant.try_send(());
        (0..WINDOW).for_each(|_| grant());
        let (stream, (fail, failure)) = (self.0.try_clone()?, channel());
        std::thread::Builder::new().spawn(move || {
            // The command must not take a part of its input for the whole.
            if let Err(error) = feed(input, &stream, credits) {
                let _ = fail.send(error);
                let _ = stream.shutdown(Shutdown::Both);
            }
        })?;
        self.follow(grant, output, errors)
            .map_err(|error| failure.try_recv().unwrap_or(error))
    }

    /// Waits until the guest's boot is over. False if it did not succeed, or the guest is going down.
    pub fn await_boot(self) -> Result<bool> {
        let asked = Frame::AwaitBoot.write(&self.0).map_err(|_| lost());
        match asked.and_then(|()| self.follow(|| {}, io::sink(), io::sink())) {
            Err(error) if error.kind() == ErrorKind::State => Ok(false),
            status => Ok(status? == 0),
        }
    }

    fn follow(
        &self,
        taken: impl Fn(),
        mut output: impl Write,
        mut errors: impl Write,
    ) -> Result<u8> {
        let pass = |data: &[u8], to: &mut dyn Write| {
            (to.write_all(data).and_then(|()| to.flush())).doing("write the command's output")
        };
        loop {
            match Frame::read(&self.0) {
                Ok(Frame::Output(data)) => pass(&data, &mut output)?,
                Ok(Frame::Errors(data)) => pass(&data, &mut errors)?,
                Ok(Frame::Taken) => taken(),
                Ok(Frame::Exit(status)) => return Ok(status),
                Ok(_) => return Err(broken("it sent a frame out of turn")),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    return Err(broken(error));
                }
                Err(_) => return Err(lost()),
            }
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // The thread that reads the input has the socket open too.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Firecracker's handshake, which khv-vsock speaks.
fn dial(path: &Path, port: u32, patience: Duration) -> io::Result<UnixStream> {
    // Calls that were given up stay in the daemon's queue until the guest has a driver. If that
    // queue is full, connecting must not wait.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let mut stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(patience))?;
    stream.write_all(format!("CONNECT {port}\n").as_bytes())?;
    // Byte by byte, as the agent's greeting follows.
    let (mut line, mut byte) = ((&stream).take(LONGEST_LINE), [0]);
    while byte != *b"\n" {
        line.read_exact(&mut byte)?;
    }
    Ok(stream)
}

/// Sends `input`, a frame for each credit. A connection that ends is for its reader to report.
fn feed(mut input: impl Read, stream: &UnixStream, credits: Receiver<()>) -> Result<()> {
    for () in credits {
        let data = chunk(&mut input).doing("read the command's input")?;
        let is_end = data.is_empty();
        if Frame::Input(data).write(stream).is_err() || is_end {
            break;
        }
    }
    Ok(())
}

fn broken(how: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("its agent is at fault: {how}"))
        .remedy("install this release's khv-guest-tools in the guest")
}

fn lost() -> Error {
    Error::new(
        ErrorKind::State,
        "the connection ended before the command did",
    )
    .remedy("the guest has stopped, or its khv-vsock has; `khv show` tells which")
}
