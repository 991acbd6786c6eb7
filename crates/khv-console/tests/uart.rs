//! The 16550's registers, as a driver uses them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use khv_console::{Port, Uart};
use khv_transport::Signal;
use khv_transport::slot::Registers;

const DATA: u16 = 0;
const IER: u16 = 1;
const IIR: u16 = 2;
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
