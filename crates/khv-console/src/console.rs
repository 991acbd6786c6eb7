//! The virtio console: its description, and the data queues of its ports.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};

use khv_options::library::console::MAX_NAMED_PORTS;
use khv_transport::{
    Activation, Device, Handler, History, Interest, Notes, Queue, Signal, Wake, Watched,
};

use crate::multiport::Multiport;
use crate::{Port, WindowSize};

const DEVICE_ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;
const F_SIZE: u64 = 1 << 0;
const F_MULTIPORT: u64 = 1 << 1;

/// A virtio console. Clones are the same device.
#[derive(Clone, Debug)]
pub struct Console(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// The console first.
    ports: Vec<Arc<Port>>,
    /// Of the ports after the first.
    names: Vec<String>,
    size: Mutex<WindowSize>,
    /// Only a flag: the mutex orders `size`.
    resized: AtomicBool,
    /// Whether the current frontend has started a ring.
    served: AtomicBool,
    config_changed: Signal,
    notes: Mutex<Option<Notes>>,
}

impl Console {
    /// A device whose port 0 is `console` (`hvc0` in Linux), followed by up to 14 `named` ports
    /// (`/dev/virtio-ports/NAME`). Make those with [`Port::lossless`] unless they are terminals.
    pub fn new(console: Arc<Port>, named: Vec<(String, Arc<Port>)>) -> io::Result<Self> {
        if named.len() > MAX_NAMED_PORTS {
            let count = named.len();
            let message = format!("a console can have {MAX_NAMED_PORTS} named ports, not {count}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let (names, mut ports): (_, Vec<_>) = named.into_iter().unzip();
        ports.insert(0, console);
        Ok(Self(Arc::new(Shared {
            ports,
            names,
            size: Mutex::default(),
            resized: AtomicBool::new(false),
            served: AtomicBool::new(false),
            config_changed: Signal::new()?,
            notes: Mutex::default(),
        })))
    }

    /// The size of port 0.
    pub fn size(&self) -> WindowSize {
        *self.0.size.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the guest the size of port 0, now or once its driver has started.
    pub fn set_size(&self, size: WindowSize) {
        *self.0.size.lock().unwrap_or_else(PoisonError::into_inner) = size;
        self.0.resized.store(true, SeqCst);
        self.0.ports[0].for_guest.raise();
    }

    /// One port needs no control queues, and then the simplest driver will do.
    fn is_multiport(&self) -> bool {
        !self.0.names.is_empty()
    }
}

impl Device for Console {
    fn id(&self) -> u32 {
        DEVICE_ID
    }

    fn features(&self) -> u64 {
        F_SIZE | if self.is_multiport() { F_MULTIPORT } else { 0 }
    }

    fn queue_count(&self) -> u16 {
        receive_queue(self.0.ports.len() - 1) as u16 + 2
    }

    // Linux fills each receive queue with pages, which a small guest would miss.
    fn queue_size(&self) -> u16 {
        64
    }

    fn config(&self) -> Vec<u8> {
        let max_nr_ports = self.0.ports.len() as u32;
        [self.size().to_bytes(), max_nr_ports.to_le_bytes(), [0; 4]].concat()
    }

    fn config_changed(&self) -> Option<&Signal> {
        Some(&self.0.config_changed)
    }

    fn recall(&self, notes: &Notes, _: History) -> io::Result<()> {
        *self.0.notes.lock().unwrap_or_else(PoisonError::into_inner) = Some(notes.clone());
        Ok(())
    }

    fn frontend_changed(&self, present: bool) {
        // One that started no ring, such as a check that the socket listens, was sent nothing.
        if present || self.0.served.swap(false, SeqCst) {
            for port in &self.0.ports {
                port.frontend_changed(present);
            }
        }
    }

    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
        self.0.served.store(true, SeqCst);
        let multiport = activation.features & F_MULTIPORT != 0;
        let ports = &self.0.ports[..if multiport { self.0.ports.len() } else { 1 }];
        let watch = |(token, port): (u32, &Arc<Port>)| {
            activation
                .poller
                .watch(port.for_guest.clone(), token, Interest::READ)
        };
        // With several ports, the size is part of setting up port 0.
        self.0.resized.store(!multiport, SeqCst);
        let notes = self.0.notes.lock().unwrap_or_else(PoisonError::into_inner);
        let start = || Multiport::new(self.0.names.clone(), notes.clone(), activation.resumed);
        Ok(Box::new(Pump {
            console: self.clone(),
            signals: (0..).zip(ports).map(watch).collect::<io::Result<_>>()?,
            multiport: multiport.then(start),
        }))
    }
}

/// Each port transmits on the queue after this one. Queues 2 and 3 carry control messages.
fn receive_queue(port: usize) -> usize {
    if port == 0 { 0 } else { 2 * port + 2 }
}

struct Pump {
    console: Console,
    /// One for each port that the driver can reach.
    signals: Vec<Watched<Signal>>,
    multiport: Option<Multiport>,
}

impl Handler for Pump {
    fn process(&mut self, queues: &mut [Queue], wake: &mut Wake) -> io::Result<()> {
        for event in wake.events() {
            self.signals[event.token as usize].take();
        }
        let shared = &self.console.0;
        let size = || Some(self.console.size()).filter(|size| *size != WindowSize::default());
        match &mut self.multiport {
            Some(multiport) => {
                multiport.exchange(queues, shared.resized.swap(false, SeqCst), size())?;
            }
            // Until the driver has posted a buffer, it may not have made its port.
            None if shared.resized.load(SeqCst) && has_buffer(&mut queues[0]) => {
                shared.resized.store(false, SeqCst);
                if size().is_some() {
                    shared.config_changed.raise();
                }
            }
            None => {}
        }

        for (number, port) in shared.ports[..self.signals.len()].iter().enumerate() {
            let receive = receive_queue(number);
            take_output(&mut queues[receive + 1], port, || port.wants_output())?;
            if self
                .multiport
                .as_ref()
                .is_none_or(|multiport| multiport.is_open(number))
            {
                give_input(&mut queues[receive], port);
            }
        }
        Ok(())
    }

    // Linux's `write` returns as soon as its buffer is in the ring, so a guest can stop with a
    // ring full of output that it counts as sent.
    fn drain(&mut self, queues: &mut [Queue]) {
        for (number, port) in (0..self.signals.len()).zip(&self.console.0.ports) {
            let queue = &mut queues[receive_queue(number) + 1];
            if let Err(error) = take_output(queue, port, || true) {
                tracing::warn!("cannot take the last output of port {number}: {error}");
            } else if let left @ 1.. = queue.available() {
                tracing::warn!(
                    "port {number} is too full for {left} buffers, which are lost if the guest \
                     has stopped; attach a reader"
                );
            }
        }
    }

    // Linux reads the size only when it is told of a change, so each start is one.
    fn queues_changed(&mut self, _: &mut [Queue]) {
        if self.multiport.is_none() {
            self.console.0.resized.store(true, SeqCst);
        }
    }
}

/// If there is none, the handler is called when one comes.
fn has_buffer(queue: &mut Queue) -> bool {
    queue.pop().map(|chain| queue.unpop(chain)).is_some()
}

/// Takes buffers while `is_wanted`. Those that stay in the ring make the guest wait, on this port
/// alone: Linux sleeps in `write` once the ring is full.
fn take_output(queue: &mut Queue, port: &Port, is_wanted: impl Fn() -> bool) -> io::Result<()> {
    while is_wanted()
        && let Some(chain) = queue.pop()
    {
        let length = chain.reader().len();
        if !port.can_keep(length) {
            queue.unpop(chain);
            if length > Port::RESERVE {
                queue.fail(format_args!(
                    "a buffer has {length} bytes, and a named port takes {} at once",
                    Port::RESERVE
                ));
            }
            break;
        }
        port.consume(chain.reader())?;
        queue.complete(chain, 0);
        if port.is_lossless() {
            // A successor would take again whatever is kept and not published.
            queue.publish();
        }
    }
    Ok(())
}

fn give_input(queue: &mut Queue, port: &Port) {
    while port.has_input()
        && let Some(chain) = queue.pop()
    {
        port.pop_input(chain.writer().len(), |bytes| {
            let written = chain.writer().write(bytes).unwrap_or(0);
            queue.complete(chain, written as u32);
            // Before the port forgets the bytes, so that a kill cannot lose them.
            queue.publish();
            written
        });
    }
}
