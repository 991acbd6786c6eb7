//! A virtio-pci function's configuration space and BAR, with a daemon's successor at any point.

#![no_main]

use std::sync::Arc;

use arbitrary::Arbitrary;
use khv_fuzz::{GuestMemory, Number, Sink};
use khv_transport::slot::Registers;

const CONFIG: u16 = 0xf00;
const TABLE: u16 = 0x800;
const STATUS: u16 = 0x14;
const FILE: u32 = 0x2800_0000;

#[derive(Arbitrary, Debug)]
enum Step {
    Configure(u8, u8, Number),
    Common(u8, u8, Number),
    /// A vector, its address unless that is the guest's file, and its data.
    Aim(u8, Option<u32>, Number),
    Write(u16, u8, u32),
    Read(u16, u8),
    /// Brings a queue up, with its rings at these offsets in memory.
    Run(u8, [u16; 3]),
    Reset,
    Wake,
    Succeed,
}

/// What a successor must show as its predecessor did. Either may find that a queue has failed.
fn visible(registers: &mut impl Registers) -> Vec<u32> {
    let words = (CONFIG..CONFIG + 0xf0)
        .chain(TABLE..TABLE + 64)
        .step_by(4)
        .map(|it| (it, 4));
    let all = words.chain([0x10, 0x16, 0x18, 0x1a, 0x1c].map(|it| (it, 2)));
    all.map(|(offset, width)| registers.read(offset, width))
        .collect()
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let memory = GuestMemory::zeroed();
    let slot = khv_fuzz::slot(&memory).on_pci(FILE.into());
    let attach = || slot.registers(Arc::new(Sink::default())).unwrap();
    let mut registers = attach();

    for step in steps.into_iter().take(64) {
        // As the firmware passes it on.
        let mut write = |offset: u16, width: u8, value: u32| {
            let width = 1 << (width % 3);
            registers.write(
                (offset % 4096) & !(u16::from(width) - 1),
                width,
                value & u32::MAX >> (32 - 8 * width),
            );
        };
        match step {
            Step::Configure(at, width, value) => {
                write(CONFIG + u16::from(at), width, value.get() as u32)
            }
            Step::Common(at, width, value) => {
                write(u16::from(at % 0x38), width, value.get() as u32)
            }
            Step::Aim(vector, address, data) => {
                let words = [address.unwrap_or(FILE), 0, data.get() as u32, 0];
                (0..).zip(words).for_each(|(at, word)| {
                    write(TABLE + u16::from(vector % 34) * 16 + 4 * at, 2, word)
                });
                write(CONFIG + 0x42, 1, 0x8000);
            }
            Step::Write(offset, width, value) => write(offset, width, value),
            Step::Run(queue, offsets) => {
                write(STATUS, 0, 11);
                write(0x16, 1, (queue % 4).into());
                for (register, offset) in [0x20, 0x28, 0x30].into_iter().zip(offsets) {
                    write(register, 2, GuestMemory::BASE as u32 + u32::from(offset));
                }
                write(0x1c, 1, 1);
                write(STATUS, 0, 15);
            }
            Step::Read(offset, width) => {
                let width = 1 << (width % 3);
                registers.read((offset % 4096) & !(u16::from(width) - 1), width);
            }
            Step::Reset => registers.reset(),
            Step::Wake => registers.wake(),
            Step::Succeed => {
                let seen = visible(&mut registers);
                drop(registers);
                registers = attach();
                assert_eq!(visible(&mut registers), seen);
            }
        }
    }
});
