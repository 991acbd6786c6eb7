//! When a handler is called, and when it is left alone.

mod common;

use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use common::{Echo, Embedded, FEATURES, assert_echoes, queue_config, request};
use khv_rig::{Buffer, DEADLINE, Descriptor, Ring, feature, wait_until};
use khv_transport::{Activation, Device, Handler, Interest, Options, Poll, Queue, Wake};
use nix::libc;

type Process = Box<dyn FnMut(&mut Queue, &mut Wake) -> io::Result<()>>;

/// A device with one queue, whose handler is a closure.
struct Scripted<F>(F);

struct Script(Process);

impl<F: Fn(&Activation) -> Process + Send + Sync + 'static> Device for Scripted<F> {
    fn id(&self) -> u32 {
        42
    }

    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
        Ok(Box::new(Script(self.0(activation))))
    }
}

impl Handler for Script {
    fn process(&mut self, queues: &mut [Queue], wake: &mut Wake) -> io::Result<()> {
        self.0(&mut queues[0], wake)
    }
}

/// A device with its worker's thread ID, to see what that thread does.
struct Observed {
    guest: Embedded,
    thread: Arc<Mutex<i32>>,
}

impl Observed {
    fn start(device: Arc<dyn Device>, features: u64, poll: Poll) -> Self {
        let thread = Arc::new(Mutex::new(0));
        let seen = thread.clone();
        let options = Options {
            poll,
            on_worker_start: Some(Arc::new(move |_| {
                // SAFETY: the call has no arguments, and cannot fail.
                *seen.lock().unwrap() = unsafe { libc::gettid() };
                Ok(())
            })),
            ..Options::default()
        };
        let guest = Embedded::start(device, 16, features, options);
        Self { guest, thread }
    }

    fn script(make: impl Fn(&Activation) -> Process + Send + Sync + 'static) -> Self {
        Self::start(Arc::new(Scripted(make)), FEATURES, Poll::default())
    }

    /// Waits until the worker sleeps, and then is not scheduled at all for a while.
    fn wait_until_idle(&self) {
        let path = format!("/proc/self/task/{}/status", self.thread.lock().unwrap());
        let status = || {
            let text = std::fs::read_to_string(&path).unwrap();
            let wanted = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
            text.lines().filter(wanted).collect::<String>()
        };
        let mut last = (status(), Instant::now());
        wait_until("the worker to stay asleep", || {
            if status() != last.0 {
                last = (status(), Instant::now());
            }
            last.0.contains("sleeping") && last.1.elapsed() > Duration::from_millis(50)
        });
    }
}

/// Receives datagrams as a network device does: each across as many buffers as it needs.
fn receiver() -> (Observed, UnixDatagram) {
    let (sender, socket) = UnixDatagram::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    let device = Observed::script(move |activation| {
        let watched = activation
            .poller
            .watch(socket.try_clone().unwrap(), 7, Interest::READ);
        let (mut socket, mut frame) = (watched.unwrap(), Vec::new());
        Box::new(move |queue, _| {
            loop {
                if frame.is_empty() {
                    let mut buffer = [0; 64];
                    let Ok(len) = socket.recv(&mut buffer) else {
                        return socket.set_interest(Interest::READ);
                    };
                    frame.extend(&buffer[..len]);
                }
                let (mut chains, mut room) = (Vec::new(), 0);
                while room < frame.len() {
                    let Some(chain) = queue.pop() else {
                        chains
                            .into_iter()
                            .rev()
                            .for_each(|chain| queue.unpop(chain));
                        return socket.set_interest(Interest::NONE);
                    };
                    room += chain.writer().len();
                    chains.push(chain);
                }
                for chain in chains {
                    let written = chain.writer().write(&frame)?;
                    frame.drain(..written);
                    queue.complete(chain, written as u32);
                }
            }
        })
    });
    (device, sender)
}

#[test]
fn a_frame_waits_without_spinning_until_enough_buffers_come_and_appears_whole() {
    let (mut device, sender) = receiver();
    let base = device.guest.memory.alloc(12);
    sender.send(b"three pieces").unwrap();
    sender.send(b"next").unwrap();
    for piece in 0..3 {
        device.wait_until_idle();
        assert_eq!(device.guest.ring.used_index(), 0);
        device
            .guest
            .ring
            .add(&[Buffer::writable(base + 4 * piece, 4)]);
        assert!(device.guest.ring.kick());
    }
    device.guest.ring.wait();
    assert_eq!(device.guest.ring.used_index(), 3);
    assert_eq!(device.guest.memory.read_vec(base, 12), b"three pieces");
}

#[test]
fn a_queue_with_buffers_to_spare_asks_for_no_kicks() {
    let (mut device, sender) = receiver();
    let buffer = [Buffer::writable(device.guest.memory.alloc(8), 8)];
    (0..4).for_each(|_| _ = device.guest.ring.add(&buffer));
    device.guest.ring.kick();
    for _ in 0..3 {
        sender.send(b"frame").unwrap();
        assert_eq!(device.guest.ring.wait().len, 5);
        device.wait_until_idle();
        device.guest.ring.add(&buffer);
        assert!(!device.guest.ring.kick());
    }
}

#[test]
fn a_ready_descriptor_does_not_spin_the_worker_of_a_stopped_or_failed_queue() {
    let (mut device, sender) = receiver();
    device.guest.runner.stop_queue(0);
    sender.send(b"frame").unwrap();
    device.wait_until_idle();

    let config = queue_config(&device.guest.ring);
    device.guest.runner.start_queue(0, config).unwrap();
    device.guest.ring.set_available_index(1000);
    device.guest.ring.notify();
    assert!(device.guest.ring.wait_error(DEADLINE));
    sender.send(b"frame").unwrap();
    device.wait_until_idle();
}

#[test]
fn a_worker_that_polls_adaptively_falls_asleep_and_one_that_always_polls_needs_no_kick() {
    let mut device = Observed::start(Echo::new(), FEATURES, Poll::default());
    assert_echoes(&device.guest.memory, &mut device.guest.ring);
    device.wait_until_idle();

    for features in [FEATURES, feature::VERSION_1] {
        let Observed { mut guest, .. } = Observed::start(Echo::new(), features, Poll::Always);
        assert_echoes(&guest.memory, &mut guest.ring);
        let kicks = guest.ring.kicks;
        (0..10).for_each(|_| assert_echoes(&guest.memory, &mut guest.ring));
        assert_eq!(guest.ring.kicks, kicks);
    }
}

#[test]
fn a_handler_that_takes_one_chain_a_call_is_called_until_none_is_left() {
    let Observed { mut guest, .. } = Observed::script(|_| {
        Box::new(|queue, _| {
            if let Some(chain) = queue.pop() {
                queue.complete(chain, 0);
            }
            Ok(())
        })
    });
    (0..8).for_each(|_| _ = guest.ring.add(&request(&guest.memory, b"x")));
    guest.ring.kick();
    (0..8).for_each(|_| _ = guest.ring.wait());
}

#[test]
fn a_deadline_calls_a_handler_that_put_a_chain_back() {
    let ready = Instant::now() + Duration::from_millis(100);
    let Observed { mut guest, .. } = Observed::script(move |_| {
        Box::new(move |queue, wake| {
            match queue.pop() {
                Some(chain) if Instant::now() >= ready => queue.complete(chain, 0),
                Some(chain) => {
                    queue.unpop(chain);
                    wake.at(ready);
                }
                None => {}
            }
            Ok(())
        })
    });
    guest.ring.request(&request(&guest.memory, b"x"));
    assert!(Instant::now() >= ready);
}

#[test]
fn a_waker_calls_a_sleeping_handler() {
    let echo = Echo::new();
    let device = Observed::start(echo.clone(), FEATURES, Poll::Off);
    device.wait_until_idle();
    let calls = echo.shared.calls.load(SeqCst);
    echo.shared.waker.lock().unwrap().as_ref().unwrap().wake();
    wait_until("a call", || echo.shared.calls.load(SeqCst) > calls);
    device.wait_until_idle();
}

#[test]
fn a_handlers_error_fails_its_queue_and_leaves_the_worker_idle() {
    let device = Observed::script(|_| Box::new(|_, _| Err(io::Error::other("the tap is gone"))));
    assert!(device.guest.ring.wait_error(DEADLINE));
    device.wait_until_idle();
    assert_eq!(device.guest.stats().failures, 1);
}

#[test]
fn a_handler_that_cannot_be_replaced_fails_the_queues_that_still_run() {
    /// Two queues on one worker, and only one handler to give.
    struct Once(Mutex<Option<Arc<Echo>>>);
    impl Device for Once {
        fn id(&self) -> u32 {
            42
        }
        fn queue_count(&self) -> u16 {
            2
        }
        fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
            let echo = self.0.lock().unwrap().take();
            echo.ok_or(io::ErrorKind::OutOfMemory)?.handler(activation)
        }
    }
    let device = Arc::new(Once(Mutex::new(Some(Echo::new()))));
    let mut guest = Embedded::start(device, 8, FEATURES, Options::default());
    let other = Ring::new(&guest.memory, 8, FEATURES);
    guest.runner.start_queue(1, queue_config(&other)).unwrap();
    assert_echoes(&guest.memory, &mut guest.ring);

    guest.runner.stop_queue(0);
    guest.ring.reset(0);
    let config = queue_config(&guest.ring);
    assert!(guest.runner.start_queue(0, config).is_err());
    assert!(other.wait_error(Duration::ZERO));
}

#[test]
fn an_error_of_the_start_hook_refuses_the_queue() {
    let Embedded { ring, .. } = Embedded::start(Echo::new(), 8, FEATURES, Options::default());
    let options = Options {
        on_worker_start: Some(Arc::new(|worker| {
            Err(io::Error::other(format!("no CPU for {worker}")))
        })),
        ..Options::default()
    };
    let mut runner = khv_transport::Runner::new(Echo::new(), Default::default(), options);
    let error = runner.start_queue(1, queue_config(&ring)).unwrap_err();
    assert_eq!(
        error.to_string(),
        "cannot start a worker thread: no CPU for 1"
    );
}

#[test]
fn counters_add_up_across_a_reset() {
    let Observed { mut guest, .. } = Observed::start(Echo::new(), FEATURES, Poll::Off);
    for _ in 0..2 {
        (0..20).for_each(|_| assert_echoes(&guest.memory, &mut guest.ring));
        guest.runner.reset();
        guest.ring.reset(0);
        guest.runner.set_features(FEATURES).unwrap();
        guest
            .runner
            .start_queue(0, queue_config(&guest.ring))
            .unwrap();
    }
    let stats = guest.stats();
    assert_eq!(
        (stats.requests, stats.bytes_from_guest, stats.bytes_to_guest),
        (40, 200, 200)
    );
    assert_eq!(stats.latency.samples(), 4);
}

#[test]
fn a_chain_that_was_put_back_is_forgotten_when_the_ring_restarts_zeroed() {
    let (mut device, sender) = receiver();
    let Embedded { memory, ring, .. } = &mut device.guest;
    ring.add(&[Buffer::writable(memory.alloc(2), 2)]);
    ring.kick();
    sender.send(b"frame").unwrap();
    device.wait_until_idle();

    let Embedded {
        memory,
        ring,
        runner,
        ..
    } = &mut device.guest;
    runner.stop_queue(0);
    ring.reset(0);
    let buffer = Descriptor {
        address: memory.alloc(8),
        len: 8,
        flags: Descriptor::WRITE,
        next: 0,
    };
    ring.set_descriptor(5, buffer);
    ring.offer(5);
    ring.publish();
    runner.start_queue(0, queue_config(ring)).unwrap();
    wait_until("the frame", || ring.used_index() == 1);
    assert_eq!(memory.read_vec(buffer.address, 5), b"frame");
}

#[test]
fn any_range_of_a_chain_goes_to_and_from_a_file_without_a_copy() {
    let Observed { mut guest, .. } = Observed::script(|_| {
        let (near, far) = UnixDatagram::pair().unwrap();
        Box::new(move |queue, _| {
            while let Some(mut chain) = queue.pop() {
                chain.writer().fill(b'.');
                chain.reader().skip(2).limit(5).write_to(&near)?;
                chain.writer().skip(1).read_from(&far)?;
                let lengths = |pieces: &[libc::iovec]| {
                    Vec::from_iter(pieces.iter().map(|piece| piece.iov_len))
                };
                assert_eq!(lengths(chain.readable_iovecs(2..7)), [1, 1, 3]);
                assert_eq!(lengths(chain.writable_iovecs(3..100)), [7]);
                queue.complete(chain, 10);
            }
            Ok(())
        })
    });
    let [sent, room] = request(&guest.memory, b"0123456789");
    guest
        .ring
        .request(&[sent.split(&[3, 4]), room.split(&[2])].concat());
    assert_eq!(guest.memory.read_vec(room.address, 10), b".23456....");
}

#[test]
fn a_descriptor_that_can_wait_is_seen_even_by_a_worker_that_never_sleeps() {
    let signal = khv_transport::Signal::new().unwrap();
    let watched = signal.clone();
    let make = move |activation: &Activation| -> Process {
        let poller = &activation.poller;
        let watched = poller
            .watch_asleep(watched.clone(), 7, Interest::READ)
            .unwrap();
        Box::new(move |_, wake| {
            if wake.is_ready(7) {
                watched.take();
            }
            Ok(())
        })
    };
    let _device = Observed::start(Arc::new(Scripted(make)), FEATURES, Poll::Always);
    signal.raise();
    wait_until("the handler to take the signal", || !signal.is_raised());
}
