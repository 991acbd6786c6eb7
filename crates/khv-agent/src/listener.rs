//! Takes the root's connections, and nobody else's.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use khv_client::{Error, Result};
use khv_exec::PORT;
use khv_exec::frame::Frame;
use nix::libc::{VMADDR_CID_ANY, VMADDR_CID_HOST};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, VsockAddr};

/// khv-vsock gives a lower port only to the clients of its privileged socket.
const FIRST_ORDINARY_PORT: u32 = 1024;

/// Serves for ever. An agent that does not `obey` reads nothing that the root sends.
pub fn serve(obeys: bool) -> Result<()> {
    let listener = listen().map_err(|error| {
        (Error::from(error).context(format!("cannot listen at vsock port {PORT}")))
            .remedy("run one agent, as root, on a kernel with CONFIG_VIRTIO_VSOCKETS")
    })?;
    loop {
        let served = accept(&listener).and_then(|connection| match connection {
            Some(connection) if obeys => start_session(connection),
            Some(connection) => Frame::Sealed.write(connection),
            None => Ok(()),
        });
        if let Err(error) = served {
            let _ = writeln!(io::stderr(), "khv-agent: cannot serve a call: {error}");
            // Short of memory or descriptors, the next would fail at once too.
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

fn listen() -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC;
    let listener = socket::socket(AddressFamily::Vsock, SockType::Stream, flags, None)?;
    socket::bind(listener.as_raw_fd(), &VsockAddr::new(VMADDR_CID_ANY, PORT))?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener)
}

/// The next connection, unless it comes from another guest, from a process in this one, or from a
/// program in the root that may only use the guest's ordinary vsock services.
fn accept(listener: &OwnedFd) -> io::Result<Option<File>> {
    let fd = socket::accept4(listener.as_raw_fd(), SockFlag::SOCK_CLOEXEC)?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let connection = unsafe { File::from_raw_fd(fd) };
    let is_root = |it: VsockAddr| it.cid() == VMADDR_CID_HOST && it.port() < FIRST_ORDINARY_PORT;
    Ok((socket::getpeername(fd).is_ok_and(is_root)).then_some(connection))
}

/// Each session is a process, so that a command can restart or upgrade the agent, and carry on.
fn start_session(connection: File) -> io::Result<()> {
    let mut session = Command::new("/proc/self/exe");
    session.arg0("khv-agent").arg("--session").stdin(connection);
    let mut session = session.spawn()?;
    std::thread::Builder::new().spawn(move || session.wait())?;
    Ok(())
}
