//! A daemon in a folder of its own, and the host programs that talk to it.

mod driver;
mod guest;

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use khv_rig::{DEADLINE, Process, wait_for};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use tempfile::TempDir;

pub use driver::*;
pub use guest::*;

pub const CID: u64 = 3;
pub const F_SEQPACKET: u64 = 1 << 1;

pub fn command(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_khv-vsock"));
    command.current_dir(folder);
    command
}

/// Bytes with a long period, so that a lost or repeated piece shows.
pub fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..65_521u32)
        .map(|i| (i.wrapping_mul(i) >> 3) as u8)
        .collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

pub fn read_exactly(mut stream: &UnixStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// A Unix socket that is closed with bytes unread ends with a reset.
pub fn read_to_end(mut stream: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    bytes
}

/// Of either type: the standard library's stream does for SEQPACKET too.
fn socket(kind: u16) -> UnixStream {
    let kind = [SockType::Stream, SockType::SeqPacket][usize::from(kind == SEQPACKET)];
    let socket = socket::socket(AddressFamily::Unix, kind, SockFlag::SOCK_CLOEXEC, None);
    patient(socket.unwrap().into())
}

fn patient(stream: UnixStream) -> UnixStream {
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.set_write_timeout(Some(DEADLINE)).unwrap();
    stream
}

pub fn accept(listener: &UnixListener) -> UnixStream {
    patient(listener.accept().unwrap().0)
}

pub struct Host {
    pub daemon: Process,
    pub folder: TempDir,
    flags: Vec<String>,
}

/// A daemon with these further flags, and a guest whose driver is up.
pub fn start(flags: &[&str]) -> (Host, Guest) {
    let host = Host::start(flags);
    let guest = host.guest(CID);
    (host, guest)
}

impl Host {
    pub fn start(flags: &[&str]) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), flags)
    }

    pub fn start_in(folder: TempDir, flags: &[&str]) -> Self {
        let flags: Vec<_> = flags.iter().map(|&flag| flag.into()).collect();
        Self {
            daemon: Self::spawn(folder.path(), &flags),
            folder,
            flags,
        }
    }

    fn spawn(folder: &Path, flags: &[String]) -> Process {
        let paths = ["--socket-path", "vhost", "--uds-path", "v"];
        let mut daemon = Process::spawn(command(folder).args(paths).args(flags));
        daemon.wait_for_socket(folder.join("vhost"));
        daemon
    }

    pub fn kill_and_restart(&mut self) {
        self.daemon.kill();
        self.daemon = Self::spawn(self.folder.path(), &self.flags);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A guest with the two rings that QEMU hands over.
    pub fn guest(&self, cid: u64) -> Guest {
        let mut driver = Driver::bare(&self.path("vhost"), 2, F_SEQPACKET);
        driver.fill();
        Guest::new(driver, cid)
    }

    pub fn listen(&self, kind: u16, port: u32, queue: i32) -> UnixListener {
        let (socket, path) = (socket(kind), self.path(&format!("v_{port}")));
        let _ = std::fs::remove_file(&path);
        socket::bind(socket.as_raw_fd(), &UnixAddr::new(&path).unwrap()).unwrap();
        socket::listen(&socket, Backlog::new(queue).unwrap()).unwrap();
        std::os::fd::OwnedFd::from(socket).into()
    }

    /// A client that has sent `line`, and has read nothing.
    pub fn dial(&self, kind: u16, line: &str) -> UnixStream {
        let path = self.path(if kind == STREAM { "v" } else { "v.seqpacket" });
        let mut client = socket(kind);
        socket::connect(client.as_raw_fd(), &UnixAddr::new(&path).unwrap()).unwrap();
        client.write_all(line.as_bytes()).unwrap();
        client
    }

    /// Has the guest accept a client that has asked, and checks what the client is told.
    pub fn finish_call(&self, guest: &mut Guest, client: &UnixStream) -> Id {
        let id = guest.answer(RESPONSE);
        let expected = format!("OK {}\n", id.2);
        assert_eq!(read_exactly(client, expected.len()), expected.as_bytes());
        id
    }

    /// A connection that the host made.
    pub fn call(&self, guest: &mut Guest, kind: u16) -> (UnixStream, Id) {
        let client = self.dial(kind, "CONNECT 52\n");
        let id = self.finish_call(guest, &client);
        assert_eq!((id.0, id.1), (52, HOST));
        (client, id)
    }

    /// A connection that the guest made.
    pub fn be_called(&self, guest: &mut Guest, kind: u16) -> (UnixStream, Id) {
        let listener = self.listen(kind, 80, 1);
        let id = guest.connect(kind, HOST, 80).unwrap();
        (accept(&listener), id)
    }

    pub fn stat(&self, name: &str) -> usize {
        let stats = khv_daemon::json!(khv_client::control::stats(&self.path("vhost")).unwrap());
        stats["device"][name].as_u64().unwrap() as usize
    }

    #[track_caller]
    pub fn wait_for_stat(&self, name: &str, value: usize) {
        wait_for(name, || (self.stat(name) == value).then_some(()));
    }
}

/// Shows that a new connection carries a byte each way.
#[track_caller]
pub fn assert_works(host: &Host, guest: &mut Guest) {
    let (mut client, id) = host.call(guest, STREAM);
    client.write_all(b"?").unwrap();
    assert_eq!(guest.read(id, 1), b"?");
    guest.write(id, b"!");
    assert_eq!(read_exactly(&client, 1), b"!");
    guest.control(id, RST, 0);
    assert_eq!(read_to_end(&client), b"");
}
