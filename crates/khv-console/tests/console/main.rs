//! The virtio console over vhost-user, against the test driver.

mod attach;
mod ports;

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use khv_daemon::{Value, control};
use khv_rig::{Buffer, DEADLINE, Frontend, Options, Process};
use tempfile::TempDir;

/// A daemon, and a guest that accepts all of its features.
struct Fixture {
    daemon: Process,
    guest: Frontend,
    command: Command,
    socket: PathBuf,
    _folder: TempDir,
}

fn command(folder: &TempDir, flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_khv-console"));
    command
        .current_dir(folder)
        .args(["--socket-path", "s"])
        .args(flags);
    command
}

impl Fixture {
    fn start(flags: &[&str], queues: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (socket, mut command) = (folder.path().join("s"), command(&folder, flags));
        let mut daemon = Process::spawn(&mut command);
        daemon.wait_for_socket(&socket);
        let options = Options {
            device_features: if queues > 2 { 3 } else { 1 },
            queues,
            ..Options::default()
        };
        Self {
            daemon,
            guest: Frontend::start(&socket, options),
            command,
            socket,
            _folder: folder,
        }
    }

    fn kill_and_restart(&mut self) {
        self.daemon.kill();
        self.daemon = Process::spawn(&mut self.command);
        self.daemon.wait_for_socket(&self.socket);
        self.guest.reconnect(&self.socket, khv_rig::Base::Used);
    }

    fn attach(&self, name: &str) -> UnixStream {
        let stream = UnixStream::connect(self.socket.with_added_extension(name)).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream
    }

    /// The guest sends `bytes` on `queue`, and waits until they are taken.
    fn send(&mut self, queue: usize, bytes: &[u8]) {
        let buffer = Buffer::readable(self.guest.memory.alloc_with(bytes), bytes.len() as u32);
        assert_eq!(self.guest.rings[queue].request(&[buffer]), 0);
    }

    /// The guest posts one buffer on `queue`, and waits until it is filled.
    fn receive(&mut self, queue: usize) -> Vec<u8> {
        let address = self.guest.memory.alloc(4096);
        let length = self.guest.rings[queue].request(&[Buffer::writable(address, 4096)]);
        self.guest.memory.read_vec(address, length as usize)
    }

    fn figure(&self, port: usize, name: &str) -> Value {
        control::stats(&self.socket).unwrap()["device"]["ports"][port][name].take()
    }

    fn wait_for_clients(&self, port: usize, count: usize) {
        khv_rig::wait_until("the clients", || self.figure(port, "attached") == count);
    }
}

#[track_caller]
fn expect(mut client: impl Read, wanted: &[u8]) {
    let mut bytes = vec![0; wanted.len()];
    client.read_exact(&mut bytes).unwrap();
    assert!(
        bytes == wanted,
        "{:?}",
        String::from_utf8_lossy(&bytes[..bytes.len().min(200)])
    );
}
