//! The 16550's registers, as a driver uses them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use khv_console::{Port, Uart};
use khv_transport::Signal;
use khv_transport::slot::Registers;

const DATA: u16 = 0;
const IER: u16 = 1;
const IIR: u16 = 2;
const FCR: u16 = 2;
const LCR: u16 = 3;
const LSR: u16 = 5;

struct Rig {
    uart: Uart<Arc<[AtomicU64]>>,
    port: Arc<Port>,
    interrupt: Signal,
    keepsake: Arc<[AtomicU64]>,
}

impl Rig {
    fn new() -> Self {
        Self::after(Arc::new([AtomicU64::new(0)]))
    }

    fn after(keepsake: Arc<[AtomicU64]>) -> Self {
        let (port, interrupt) = (Arc::new(Port::new(4096).unwrap()), Signal::new().unwrap());
        let uart = Uart::new(port.clone(), interrupt.clone(), keepsake.clone());
        Self {
            uart,
            port,
            interrupt,
            keepsake,
        }
    }

    fn type_in(&mut self, bytes: &[u8]) {
        assert_eq!(self.port.write_input(bytes), bytes.len());
        self.uart.wake();
    }

    fn receive(&mut self) -> Vec<u8> {
        let next = || (self.uart.read(LSR, 1) & 1 != 0).then(|| self.uart.read(DATA, 1) as u8);
        std::iter::from_fn(next).collect()
    }
}

#[test]
fn output_reaches_the_port_and_no_other_offset_is_a_register() {
    let mut rig = Rig::new();
    for (offset, byte) in [(DATA, b'o'), (8, b'x'), (0x100, b'x'), (DATA, b'k')] {
        rig.uart.write(offset, 1, byte.into());
    }
    let mut output = Vec::new();
    rig.port.read_output(0, 100, &mut output);
    assert_eq!(output, b"ok");
    assert_eq!(rig.uart.read(0x100 + LSR, 1), 0);
}

#[test]
fn early_input_outlasts_the_drivers_start_and_none_overruns_the_fifo() {
    let mut rig = Rig::new();
    let typed: Vec<_> = (0..=255).cycle().take(1000).collect();
    rig.type_in(&typed);
    for offset in [LSR, DATA, IIR, LSR, DATA] {
        rig.uart.read(offset, 1);
    }
    assert!(!rig.interrupt.take());
    rig.uart.write(IER, 1, 1);
    assert!(rig.interrupt.take());
    assert_eq!(rig.receive(), typed);
}

#[test]
fn a_driver_that_only_polls_gets_its_input() {
    let mut rig = Rig::new();
    rig.type_in(b"boot\n");
    assert_eq!(
        (0..20).flat_map(|_| rig.receive()).collect::<Vec<_>>(),
        b"boot\n"
    );
}

#[test]
fn a_successor_has_the_registers_and_repeats_the_interrupt() {
    let mut first = Rig::new();
    first.uart.write(FCR, 1, 1);
    first.uart.write(LCR, 1, 0x1b);
    first.uart.write(IER, 1, 3);

    let mut second = Rig::after(first.keepsake);
    assert!(second.interrupt.take());
    assert_eq!(
        [IER, LCR, IIR].map(|offset| second.uart.read(offset, 1)),
        [3, 0x1b, 0xc2]
    );
    second.type_in(b"a");
    assert!(second.interrupt.take());

    second.uart.reset();
    assert_eq!(second.uart.read(IER, 1), 0);
    assert_eq!(Rig::after(second.keepsake).uart.read(IER, 1), 0);
}

#[test]
fn iir_names_one_cause_and_keeps_naming_data_until_that_is_read() {
    let mut rig = Rig::new();
    assert_eq!(rig.uart.read(IIR, 1), 1);
    rig.uart.write(IER, 1, 3);
    rig.type_in(b"a");
    let values = [IIR, IIR, DATA, IIR, IIR].map(|offset| rig.uart.read(offset, 1));
    assert_eq!(values, [4, 4, b'a'.into(), 2, 1]);

    rig.uart.write(FCR, 1, 1);
    for (offset, value, cause) in [
        (DATA, 0, 0xc2),
        (IER, 3, 0xc1),
        (IER, 1, 0xc1),
        (DATA, 0, 0xc1),
        (IER, 3, 0xc2),
    ] {
        rig.interrupt.take();
        rig.uart.write(offset, 1, value);
        assert_eq!(
            (rig.interrupt.take(), rig.uart.read(IIR, 1)),
            (cause == 0xc2, cause)
        );
    }
}

#[test]
fn a_driver_that_moves_one_byte_for_each_interrupt_moves_them_all() {
    let mut rig = Rig::new();
    rig.uart.write(IER, 1, 1);
    rig.type_in(&[7; 100]);
    let received = std::iter::from_fn(|| rig.interrupt.take().then(|| rig.uart.read(DATA, 1)));
    assert_eq!(Vec::from_iter(received), [7; 100]);

    rig.uart.write(IER, 1, 2);
    for _ in 0..3 {
        assert!(rig.interrupt.take());
        rig.uart.write(DATA, 1, 0);
    }
}

#[test]
fn a_reset_of_the_fifo_drops_what_it_has_received_and_no_earlier_input() {
    let mut rig = Rig::new();
    rig.type_in(b"early");
    rig.uart.write(FCR, 1, 7);
    rig.uart.write(IER, 1, 1);
    assert_eq!(rig.receive(), b"early");
    // Only the transmitter's reset, then the receiver's, then the FIFOs are switched off.
    for (value, left) in [(5, &b"abc"[..]), (3, b""), (0, b"")] {
        rig.type_in(b"abc");
        rig.uart.write(FCR, 1, value);
        assert_eq!(rig.receive(), left);
    }
}
