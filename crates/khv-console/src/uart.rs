//! A 16550, for guests that have no virtio console driver.

use std::convert::Infallible;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use khv_transport::Signal;
use khv_transport::slot::Registers;
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};

use crate::Port;

const DATA: u16 = 0;
/// IIR when it is read, and FCR when it is written.
const CAUSE_OR_FIFO: u16 = 2;
const LINE_STATUS: u16 = 5;
const LAST_REGISTER: u16 = 7;

const IER_RECEIVED: u8 = 1 << 0;
const IER_TRANSMITTED: u8 = 1 << 1;
const IIR_NONE: u8 = 1;
const IIR_TRANSMITTED: u8 = 2;
const IIR_RECEIVED: u8 = 4;
const IIR_FIFOS: u8 = 0xc0;
const FCR_ENABLE: u8 = 1 << 0;
const FCR_RESET_RECEIVER: u8 = 1 << 1;
const LCR_DIVISOR: u8 = 1 << 7;
const LSR_DATA_READY: u8 = 1 << 0;

/// The first byte of the keepsake, once it holds registers.
const SAVED: u8 = 1;
const SAVED_WITHOUT_FIFOS: u8 = 3;

/// A driver that reads the line status this often in a row is polling for input. One that only
/// waits to transmit reads it once, since the transmitter is always empty.
const POLLS_FOR_INPUT: u8 = 8;

/// vm-superio reports several causes at once, and forgets them all when IIR is read. So it only
/// keeps the registers, and [`Uart`] decides on interrupts.
struct Silent;

impl Trigger for Silent {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        Ok(())
    }
}

struct Output(Arc<Port>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.push_output(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A 16550 with byte-wide registers at offsets 0 to 7.
pub struct Uart<K> {
    serial: Serial<Silent, NoEvents, Output>,
    port: Arc<Port>,
    interrupt: Signal,
    keepsake: K,
    fifos: bool,
    /// The transmitter has become empty, and IIR has not reported that yet.
    transmitted: bool,
    /// Input is held back until then, because a driver empties the receiver as it starts.
    listening: bool,
    polls: u8,
}

impl<K: Deref<Target = [AtomicU64]>> Uart<K> {
    /// A UART that raises `interrupt` for each edge.
    ///
    /// It keeps its registers in the first word of `keepsake`, and carries on from what a
    /// predecessor left there. A new one starts from 0.
    pub fn new(port: Arc<Port>, interrupt: Signal, keepsake: K) -> Self {
        let [saved, listening, ier, lcr, mcr, scratch, low, high] =
            keepsake[0].load(Relaxed).to_le_bytes();
        let state = match saved {
            0 => SerialState::default(),
            _ => SerialState {
                interrupt_enable: ier,
                line_control: lcr,
                modem_control: mcr,
                scratch,
                baud_divisor_low: low,
                baud_divisor_high: high,
                ..SerialState::default()
            },
        };
        let this = Self {
            serial: serial(&state, &port),
            port,
            interrupt,
            keepsake,
            fifos: saved == SAVED,
            // The driver may be waiting for an edge that died with the predecessor.
            transmitted: saved != 0,
            listening: listening != 0,
            polls: 0,
        };
        this.signal(IIR_NONE);
        this
    }

    fn save(&mut self) {
        let state = self.serial.state();
        self.listening |=
            state.interrupt_enable & IER_RECEIVED != 0 || self.polls == POLLS_FOR_INPUT;
        let word = u64::from_le_bytes([
            if self.fifos {
                SAVED
            } else {
                SAVED_WITHOUT_FIFOS
            },
            self.listening.into(),
            state.interrupt_enable,
            state.line_control,
            state.modem_control,
            state.scratch,
            state.baud_divisor_low,
            state.baud_divisor_high,
        ]);
        self.keepsake[0].store(word, Relaxed);
    }

    fn feed(&mut self) {
        if self.listening {
            // A full FIFO takes nothing, and is fed again when the driver reads from it.
            let room = self.serial.fifo_capacity();
            let enqueue = |bytes: &[u8]| self.serial.enqueue_raw_bytes(bytes).unwrap_or(0);
            self.port.pop_input(room, enqueue);
        }
    }

    /// The enabled cause that has the highest priority.
    fn cause(&self) -> u8 {
        let state = self.serial.state();
        if state.interrupt_enable & IER_RECEIVED != 0 && state.line_status & LSR_DATA_READY != 0 {
            IIR_RECEIVED
        } else if state.interrupt_enable & IER_TRANSMITTED != 0 && self.transmitted {
            IIR_TRANSMITTED
        } else {
            IIR_NONE
        }
    }

    /// Sends an edge if there is a cause now, other than the one that the driver knows of.
    fn signal(&self, known: u8) {
        if ![IIR_NONE, known].contains(&self.cause()) {
            self.interrupt.raise();
        }
    }

    /// The cause that has had its edge, and that an access at `offset` does not deal with.
    ///
    /// A 16550's line is a level, so a driver may move one byte for each interrupt.
    fn known_cause(&self, offset: u16) -> u8 {
        if self.is_data(offset) {
            IIR_NONE
        } else {
            self.cause()
        }
    }

    fn is_data(&self, offset: u16) -> bool {
        offset == DATA && self.serial.state().line_control & LCR_DIVISOR == 0
    }

    fn control_fifos(&mut self, value: u8) {
        let enable = value & FCR_ENABLE != 0;
        // Linux turns the FIFOs on last. What waits by then counts as having come a moment later.
        if self.fifos && !enable || enable && value & FCR_RESET_RECEIVER != 0 {
            let mut state = self.serial.state();
            state.in_buffer.clear();
            state.line_status &= !LSR_DATA_READY;
            self.serial = serial(&state, &self.port);
            // A driver is starting, and may reset it again.
            self.listening = false;
        }
        self.fifos = enable;
    }
}

fn serial(state: &SerialState, port: &Arc<Port>) -> Serial<Silent, NoEvents, Output> {
    Serial::from_state(state, Silent, NoEvents, Output(port.clone()))
        .expect("the FIFO is empty, and the interrupt cannot fail")
}

impl<K: Deref<Target = [AtomicU64]>> Registers for Uart<K> {
    fn read(&mut self, offset: u16, _: u8) -> u32 {
        if offset > LAST_REGISTER {
            return 0;
        }
        let known = self.known_cause(offset);
        let value = if offset == CAUSE_OR_FIFO {
            self.transmitted &= known != IIR_TRANSMITTED;
            known | if self.fifos { IIR_FIFOS } else { 0 }
        } else {
            self.serial.read(offset as u8)
        };
        if !self.listening {
            self.polls = if offset == LINE_STATUS {
                self.polls + 1
            } else {
                0
            };
            self.save();
        }
        if matches!(offset, DATA | LINE_STATUS) {
            self.feed();
        }
        self.signal(known);
        value.into()
    }

    fn write(&mut self, offset: u16, _: u8, value: u32) {
        if offset > LAST_REGISTER {
            return;
        }
        let (known, before) = (
            self.known_cause(offset),
            self.serial.state().interrupt_enable,
        );
        self.transmitted |= self.is_data(offset);
        match offset {
            CAUSE_OR_FIFO => self.control_fifos(value as u8),
            _ => self
                .serial
                .write(offset as u8, value as u8)
                .expect("neither output nor interrupt can fail"),
        }
        // The transmitter is always empty, so enabling its interrupt raises it.
        self.transmitted |= self.serial.state().interrupt_enable & !before & IER_TRANSMITTED != 0;
        self.polls = 0;
        self.save();
        self.feed();
        self.signal(known);
    }

    fn reset(&mut self) {
        self.serial = serial(&SerialState::default(), &self.port);
        (self.fifos, self.transmitted, self.listening, self.polls) = (false, false, false, 0);
        self.keepsake[0].store(0, Relaxed);
    }

    fn wake_on(&self) -> Option<BorrowedFd<'_>> {
        Some(self.port.for_guest.as_fd())
    }

    fn wake(&mut self) {
        let known = self.cause();
        self.port.for_guest.take();
        self.feed();
        self.signal(known);
    }
}
