//! A device for tests, and ways to run it.

// Each test file uses its own part.
#![allow(dead_code)]

pub mod lines;

use std::io::{self, Read, Write};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use khv_rig::{Buffer, DEADLINE, Frontend, Protocol, Ring, feature, wait_until};
use khv_transport::{
    Activation, Chain, Device, Ended, Handler, History, Layout, Memory, Notes, Options, Queue,
    QueueConfig, QueueStats, Runner, Signal, Wake, Waker, vhost_user,
};

pub const FEATURES: u64 = feature::VERSION_1 | feature::INDIRECT_DESC | feature::EVENT_IDX;
/// A request that starts with this byte stays in flight until the handler is drained.
pub const SLOW: u8 = 0xf0;

/// Copies each request's readable bytes to its writable ones. It has two queues, each with a worker.
pub struct Echo {
    pub shared: Arc<Shared>,
    pub config: Mutex<Vec<u8>>,
    pub changed: Signal,
}

#[derive(Default)]
pub struct Shared {
    /// Calls of `process`.
    pub calls: AtomicUsize,
    /// Slow requests in flight.
    pub held: AtomicUsize,
    /// Drop slow requests when drained, as a process that is killed does.
    pub forgetful: AtomicBool,
    /// Serve slow requests like any other.
    pub hurry: AtomicBool,
    pub resets: AtomicUsize,
    /// For each handler made, its features and whether it resumed.
    pub handlers: Mutex<Vec<(u64, bool)>>,
    pub waker: Mutex<Option<Waker>>,
    /// Handlers wait while this is locked, as they do for slow storage.
    pub gate: Mutex<()>,
    /// Go on serving queues that are disabled, with empty answers.
    pub serves_disabled: AtomicBool,
    /// What each call of `recall` was given.
    pub recalled: Mutex<Vec<(Notes, History)>>,
    /// What each call of `frontend_changed` was given.
    pub frontends: Mutex<Vec<bool>>,
}

impl Echo {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            shared: Arc::default(),
            config: Mutex::new(vec![1, 2, 3, 4, 5, 6, 7, 8]),
            changed: Signal::new().unwrap(),
        })
    }

    pub fn wait_until_held(&self, count: usize) {
        wait_until("slow requests to be popped", || {
            self.shared.held.load(SeqCst) == count
        });
    }

    pub fn last_recall(&self) -> (Notes, History) {
        self.shared.recalled.lock().unwrap().last().unwrap().clone()
    }

    pub fn handlers(&self) -> Vec<(u64, bool)> {
        self.shared.handlers.lock().unwrap().clone()
    }
}

impl Device for Echo {
    fn id(&self) -> u32 {
        42
    }

    fn features(&self) -> u64 {
        0b11
    }

    fn queue_count(&self) -> u16 {
        2
    }

    fn queues_per_worker(&self) -> u16 {
        1
    }

    fn config(&self) -> Vec<u8> {
        self.config.lock().unwrap().clone()
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        if let Some(field) = self
            .config
            .lock()
            .unwrap()
            .get_mut(offset..offset + data.len())
        {
            field.copy_from_slice(data);
        }
    }

    fn config_changed(&self) -> Option<&Signal> {
        Some(&self.changed)
    }

    fn serves_disabled(&self, _: u16) -> bool {
        self.shared.serves_disabled.load(SeqCst)
    }

    fn recall(&self, notes: &Notes, history: History) -> io::Result<()> {
        let mut recalled = self.shared.recalled.lock().unwrap();
        recalled.push((notes.clone(), history));
        notes
            .get("refuse")
            .map(io::Error::other)
            .map_or(Ok(()), Err)
    }

    fn frontend_changed(&self, present: bool) {
        self.shared.frontends.lock().unwrap().push(present);
    }

    fn reset(&self) {
        self.shared.resets.fetch_add(1, SeqCst);
    }

    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
        let made = (activation.features, activation.resumed);
        self.shared.handlers.lock().unwrap().push(made);
        *self.shared.waker.lock().unwrap() = Some(activation.waker.clone());
        Ok(Box::new(Echoing(self.shared.clone(), Vec::new())))
    }
}

struct Echoing(Arc<Shared>, Vec<Chain>);

fn echo(queue: &mut Queue, chain: Chain) {
    let mut bytes = Vec::new();
    let read = chain.reader().read_to_end(&mut bytes);
    let written = read.and_then(|_| chain.writer().write(&bytes));
    queue.complete(chain, written.unwrap_or(0) as u32);
}

impl Handler for Echoing {
    fn process(&mut self, queues: &mut [Queue], _: &mut Wake) -> io::Result<()> {
        self.0.calls.fetch_add(1, SeqCst);
        drop(self.0.gate.lock());
        while let Some(chain) = queues[0].pop() {
            if !queues[0].is_enabled() {
                queues[0].complete(chain, 0);
            } else if chain.reader().read_array() == Some([SLOW]) && !self.0.hurry.load(SeqCst) {
                self.1.push(chain);
                self.0.held.fetch_add(1, SeqCst);
            } else {
                echo(&mut queues[0], chain);
            }
        }
        Ok(())
    }

    fn drain(&mut self, queues: &mut [Queue]) {
        for chain in self.1.drain(..) {
            self.0.held.fetch_sub(1, SeqCst);
            if !self.0.forgetful.load(SeqCst) {
                echo(&mut queues[0], chain);
            }
        }
    }
}

/// The two buffers of a request that sends `bytes`.
pub fn request(memory: &khv_rig::Memory, bytes: &[u8]) -> [Buffer; 2] {
    let len = bytes.len() as u32;
    [
        Buffer::readable(memory.alloc_with(bytes), len),
        Buffer::writable(memory.alloc(bytes.len()), len),
    ]
}

#[track_caller]
pub fn assert_echoes(memory: &khv_rig::Memory, ring: &mut Ring) {
    let buffers = request(memory, b"hello");
    assert_eq!(ring.request(&buffers), 5);
    assert_eq!(memory.read_vec(buffers[1].address, 5), b"hello");
}

pub fn layout(ring: &Ring) -> Layout {
    let layout = ring.layout();
    Layout {
        size: layout.size,
        descriptors: layout.descriptors,
        available: layout.available,
        used: layout.used,
    }
}

pub fn queue_config(ring: &Ring) -> QueueConfig {
    QueueConfig {
        layout: layout(ring),
        kick: ring.kick_fd.try_clone().unwrap(),
        call: ring.call_fd.try_clone().ok(),
        error: ring.error_fd.try_clone().ok(),
    }
}

/// A device embedded as in a VMM, with queue 0 running.
pub struct Embedded {
    pub runner: Runner,
    pub memory: khv_rig::Memory,
    pub ring: Ring,
    pub options: Options,
}

impl Embedded {
    pub fn start(device: Arc<dyn Device>, size: u16, features: u64, options: Options) -> Self {
        let memory = khv_rig::Memory::new(256 << 20);
        let ring = Ring::new(&memory, size, features);
        let mut runner = Runner::new(
            device,
            Memory::new(memory.mapping().clone()),
            options.clone(),
        );
        runner.set_features(features).unwrap();
        runner.start_queue(0, queue_config(&ring)).unwrap();
        Self {
            runner,
            memory,
            ring,
            options,
        }
    }

    pub fn stats(&self) -> QueueStats {
        self.options.stats.snapshot().remove(0)
    }
}

/// Serves one frontend after another on a socket, from a thread.
pub struct Server {
    pub path: PathBuf,
    pub stop: Signal,
    endings: Receiver<Result<Ended, String>>,
    thread: Option<JoinHandle<()>>,
    _folder: tempfile::TempDir,
}

impl Server {
    pub fn start(device: Arc<dyn Device>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let stop = Signal::new().unwrap();
        let (report, endings) = mpsc::channel();
        let signal = stop.clone();
        let thread = thread::spawn(move || {
            while !signal.is_raised() {
                let (stream, _) = listener.accept().unwrap();
                let ended = vhost_user::serve(device.clone(), stream, &Options::default(), &signal);
                let _ = report.send(ended.map_err(|error| error.to_string()));
            }
        });
        Self {
            path,
            stop,
            endings,
            thread: Some(thread),
            _folder: folder,
        }
    }

    /// How the next connection to end did.
    pub fn ending(&self) -> Result<Ended, String> {
        self.endings.recv_timeout(DEADLINE).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.raise();
        let _ = std::os::unix::net::UnixStream::connect(&self.path);
        let _ = self.thread.take().unwrap().join();
    }
}

pub fn start(options: khv_rig::Options) -> (Arc<Echo>, Server, Frontend) {
    let device = Echo::new();
    let server = Server::start(device.clone());
    let frontend = Frontend::start(&server.path, options);
    (device, server, frontend)
}

pub fn with(protocol: Protocol) -> khv_rig::Options {
    khv_rig::Options {
        protocol: khv_rig::Options::default().protocol | protocol,
        ..khv_rig::Options::default()
    }
}

#[track_caller]
pub fn assert_works(frontend: &mut Frontend) {
    for ring in &mut frontend.rings {
        assert_echoes(&frontend.memory, ring);
    }
}

pub fn add_slow(device: &Echo, frontend: &mut Frontend, count: usize) {
    for _ in 0..count {
        frontend.rings[0].add(&request(&frontend.memory, &[SLOW]));
    }
    frontend.rings[0].kick();
    device.wait_until_held(count);
}

pub fn raw(request: u32, flags: u32, body: &[u8]) -> Vec<u8> {
    let header = [request, flags, body.len() as u32].map(u32::to_ne_bytes);
    [header.as_flattened(), body].concat()
}
