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
const LINE_STATUS: u16 = 5;
const LAST_REGISTER: u16 = 7;
const IER_RECEIVED: u8 = 1 << 0;
const IIR_TRANSMITTER_EMPTY: u8 = 1 << 1;

/// A driver that reads the line status this often in a row is polling for input. One that only
/// waits to transmit reads it once, since the transmitter is always empty.
const POLLS_FOR_INPUT: u8 = 8;

struct Interrupt(Signal);

impl Trigger for Interrupt {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.raise();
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
    serial: Serial<Interrupt, NoEvents, Output>,
    port: Arc<Port>,
    keepsake: K,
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
                // The driver may be waiting for an edge that died with the predecessor.
                interrupt_identification: IIR_TRANSMITTER_EMPTY,
                ..SerialState::default()
            },
        };
        Self {
            serial: serial(&state, interrupt, &port),
            port,
            keepsake,
            listening: listening != 0,
            polls: 0,
        }
    }

    fn save(&mut self) {
        let state = self.serial.state();
        self.listening |=
            state.interrupt_enable & IER_RECEIVED != 0 || self.polls == POLLS_FOR_INPUT;
        let word = u64::from_le_bytes([
            1,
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
}

fn serial(
    state: &SerialState,
    interrupt: Signal,
    port: &Arc<Port>,
) -> Serial<Interrupt, NoEvents, Output> {
    Serial::from_state(state, Interrupt(interrupt), NoEvents, Output(port.clone()))
        .expect("the FIFO is empty, and the interrupt cannot fail")
}

impl<K: Deref<Target = [AtomicU64]>> Registers for Uart<K> {
    fn read(&mut self, offset: u16, _: u8) -> u32 {
        if offset > LAST_REGISTER {
            return 0;
        }
        let value = self.serial.read(offset as u8);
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
        value.into()
    }

    fn write(&mut self, offset: u16, _: u8, value: u32) {
        if offset <= LAST_REGISTER {
            self.serial
                .write(offset as u8, value as u8)
                .expect("neither output nor interrupt can fail");
            self.polls = 0;
            self.save();
            self.feed();
        }
    }

    fn reset(&mut self) {
        let interrupt = self.serial.interrupt_evt().0.clone();
        self.serial = serial(&SerialState::default(), interrupt, &self.port);
        (self.listening, self.polls) = (false, 0);
        self.keepsake[0].store(0, Relaxed);
    }

    fn wake_on(&self) -> Option<BorrowedFd<'_>> {
        Some(self.port.for_guest.as_fd())
    }

    fn wake(&mut self) {
        self.port.for_guest.take();
        self.feed();
    }
}
