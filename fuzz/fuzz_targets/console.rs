//! The virtio console's data and control queues, and the 16550's registers.

#![no_main]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arbitrary::Arbitrary;
use khv_console::{Console, Port, Uart, WindowSize};
use khv_fuzz::{Cuts, Driver, Length, Number};
use khv_transport::Signal;
use khv_transport::slot::Registers;

const BACKLOG: usize = 5000;
const F_MULTIPORT: u64 = 2;
/// Each port's. It transmits on the next.
const RECEIVE: [u16; 2] = [0, 4];
const CONTROL_RECEIVE: u16 = 2;
const CONTROL_TRANSMIT: u16 = 3;

#[derive(Arbitrary, Debug)]
enum Step {
    Print(bool, Length, Cuts),
    /// The named port's reader takes this much.
    Release(Length),
    Offer(bool, Length, Cuts),
    Type(bool, Length),
    /// A port, an event, its value, and how many bytes are missing.
    Control(Number, u8, bool, Option<u8>, Cuts),
    OfferControl(u8, Cuts),
    Resize(u8, u8),
    Restart(u8),
    Succeed,
    UartRead(u8),
    UartWrite(u8, u8),
    UartType(Length),
    UartSucceed,
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Step>)| {
    let [first, serial] = [(); 2].map(|()| Arc::new(Port::new(BACKLOG).unwrap()));
    let named = Arc::new(Port::lossless(BACKLOG).unwrap());
    let console = Console::new(first.clone(), vec![("name".into(), named.clone())]).unwrap();
    let mut driver = Driver::new(Arc::new(console.clone()), input.0.into());
    let multiport = driver.features & F_MULTIPORT != 0;
    let keepsake = [AtomicU64::new(0)];
    let new_uart = || Uart::new(serial.clone(), Signal::new().unwrap(), &keepsake[..]);
    let mut uart = new_uart();

    let (ports, mut typed) = ([first, named], [Vec::new(), Vec::new()]);
    let mut unread = Vec::new();
    let number = |named: bool| usize::from(named && multiport);
    for step in input.1.into_iter().take(64) {
        match step {
            Step::Print(named, len, cuts) => {
                driver.add(RECEIVE[number(named)] + 1, &len.bytes(), 0, cuts);
            }
            Step::Release(len) => {
                let mut read = Vec::new();
                let start = ports[1].read_output(0, len.get().min(unread.len()), &mut read);
                assert!(unread.drain(..read.len()).as_slice() == read);
                ports[1].release_output(start + read.len() as u64);
            }
            Step::Offer(named, room, cuts) => {
                driver.add(RECEIVE[number(named)], &[], room.get(), cuts);
            }
            Step::Type(named, len) => {
                let taken = ports[number(named)].write_input(&len.bytes());
                typed[number(named)].extend_from_slice(&len.bytes()[..taken]);
            }
            Step::Control(port, event, value, missing, cuts) => {
                let port = (port.get() as u32).to_le_bytes();
                let message = [port, [event % 10, 0, value.into(), 0]].concat();
                let len = 8 - usize::from(missing.unwrap_or(0) % 9);
                driver.add(CONTROL_TRANSMIT, &message[..len], 0, cuts);
            }
            Step::OfferControl(room, cuts) => {
                driver.add(CONTROL_RECEIVE, &[], room.into(), cuts);
            }
            Step::Resize(columns, rows) => console.set_size(WindowSize {
                columns: columns.into(),
                rows: rows.into(),
            }),
            Step::Restart(queue) => driver.restart(queue.into()),
            Step::Succeed => driver.succeed(),
            Step::UartRead(offset) => assert!(uart.read((offset % 9).into(), 1) <= 0xff),
            Step::UartWrite(offset, byte) => uart.write((offset % 9).into(), 1, byte.into()),
            Step::UartType(len) => {
                serial.write_input(&len.bytes());
                uart.wake();
            }
            Step::UartSucceed => uart = new_uart(),
        }
        for used in driver.run() {
            let (port, got) = (usize::from(used.queue / 4), &used.reply[..used.len]);
            match used.queue {
                CONTROL_RECEIVE => assert!(got.is_empty() || (got.len() >= 8 && got[0] < 2)),
                CONTROL_TRANSMIT => {}
                0 | 4 => assert!(typed[port].drain(..got.len()).as_slice() == got),
                5 => unread.extend_from_slice(&used.request),
                _ => {
                    let (len, mut kept) = (used.request.len().min(BACKLOG), Vec::new());
                    ports[port].read_output(0, usize::MAX, &mut kept);
                    assert!(kept.len() <= BACKLOG);
                    assert!(kept.ends_with(&used.request[used.request.len() - len..]));
                }
            }
        }
        assert_eq!(driver.in_flight(1), 0);
        assert_eq!(ports[1].waiting().output, unread.len());
        assert!(driver.in_flight(5) == 0 || unread.len() >= BACKLOG);
        assert!(!multiport || driver.in_flight(CONTROL_TRANSMIT) == 0);
    }
});
