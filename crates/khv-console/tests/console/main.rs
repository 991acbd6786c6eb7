//! The virtio console over vhost-user, against the test driver.

mod attach;
mod lossless;
mod ports;

use std::io::Read;
use std::os::unix::net::UnixStream;

use khv_client::control;
use khv_daemon::Value;
use khv_rig::{Buffer, DEADLINE, Daemon, Frontend, Options, Protocol};

const PROGRAM: &str = env!("CARGO_BIN_EXE_khv-console");

/// A daemon, and a guest that accepts all of its features.
struct Fixture {
    daemon: Daemon,
    guest: Frontend,
}

impl Fixture {
    fn start(flags: &[&str], queues: usize) -> Self {
        let daemon = Daemon::start(PROGRAM, flags);
        let guest = Self::frontend(&daemon, queues);
        Self { daemon, guest }
    }

    fn frontend(daemon: &Daemon, queues: usize) -> Frontend {
        let options = Options {
            device_features: if queues > 2 { 3 } else { 1 },
            queues,
            protocol: Options::default().protocol | Protocol::INFLIGHT_SHMFD,
            ..Options::default()
        };
        Frontend::start(&daemon.socket, options)
    }

    fn kill_and_restart(&mut self) {
        self.daemon.kill_and_restart();
        self.guest
            .reconnect(&self.daemon.socket, khv_rig::Base::Used);
    }

    fn attach(&self, name: &str) -> UnixStream {
        let stream = UnixStream::connect(self.daemon.socket.with_added_extension(name)).unwrap();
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

    fn receive_all(&mut self, queue: usize, length: usize) -> Vec<u8> {
        let mut received = Vec::new();
        while received.len() < length {
            received.extend(self.receive(queue));
        }
        received
    }

    fn figure(&self, port: usize, name: &str) -> Value {
        control::stats(&self.daemon.socket).unwrap().device["ports"][port][name].take()
    }

    #[track_caller]
    fn wait_for_figure(&self, port: usize, name: &str, value: usize) {
        khv_rig::wait_until(name, || self.figure(port, name) == value);
    }

    #[track_caller]
    fn wait_for_clients(&self, port: usize, count: usize) {
        self.wait_for_figure(port, "attached", count);
    }
}

/// Text in which no stretch of eight bytes repeats.
fn numbered(length: usize) -> Vec<u8> {
    (0..)
        .flat_map(|line| format!("{line:07}\n").into_bytes())
        .take(length)
        .collect()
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
