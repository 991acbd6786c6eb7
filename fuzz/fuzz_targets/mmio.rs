//! The virtio-mmio registers, in any order, with a daemon's successor at any point.

#![no_main]

use std::sync::Arc;

use arbitrary::Arbitrary;
use khv_fuzz::{GuestMemory, Number, Sink};
use khv_transport::slot::Registers;

const STATUS: u16 = 0x70;
const DRIVER_OK: u32 = 4;
const FEATURES_OK: u32 = 8;
const NEEDS_RESET: u32 = 64;

#[derive(Arbitrary, Debug)]
enum Step {
    Write(u8, Number),
    WriteAnyhow(u16, u8, u32),
    Read(u16, u8),
    /// The low half of the features.
    Negotiate(Option<u32>),
    /// A queue, its size, and the offsets in memory of its three parts.
    SetUpQueue(u8, Number, [u16; 3]),
    SetStatus(u8),
    /// The guest's write to its memory.
    Scribble(u16, u16),
    Reset,
    Wake,
    Succeed,
}

/// What a successor must show as its predecessor did. Either may find that a queue has failed.
fn visible(registers: &mut impl Registers) -> Vec<u32> {
    let offsets = [0x10, 0x34, 0x44, STATUS, 0xfc, 0x100, 0x104];
    let read = |offset| registers.read(offset, 4) & !(NEEDS_RESET * u32::from(offset == STATUS));
    offsets.map(read).into()
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let memory = GuestMemory::zeroed();
    let slot = khv_fuzz::slot(&memory);
    let attach = || slot.registers(Arc::new(Sink::default())).unwrap();
    let mut registers = attach();

    for step in steps.into_iter().take(64) {
        let (before, mut resets) = (registers.read(STATUS, 4), matches!(step, Step::Reset));
        let mut write = |offset: u16, width: u8, value: u32| {
            resets |= (offset, width, value) == (STATUS, 4, 0);
            registers.write(offset, width, value);
        };
        match step {
            Step::Write(word, value) => write(4 * u16::from(word % 72), 4, value.get() as u32),
            Step::WriteAnyhow(offset, width, value) => write(offset % 4096, width % 8, value),
            Step::SetStatus(status) => write(STATUS, 4, status.into()),
            Step::Negotiate(low) => {
                for (half, bits) in [(0, low.unwrap_or(0)), (1, 1)] {
                    write(0x24, 4, half);
                    write(0x20, 4, bits);
                }
                write(STATUS, 4, FEATURES_OK | 3);
            }
            Step::SetUpQueue(queue, size, offsets) => {
                write(0x30, 4, (queue % 4).into());
                write(0x38, 4, size.get() as u32);
                for (register, offset) in [0x80, 0x90, 0xa0].into_iter().zip(offsets) {
                    write(register, 4, GuestMemory::BASE as u32 + u32::from(offset));
                }
                write(0x44, 4, 1);
            }
            Step::Read(offset, width) => _ = registers.read(offset % 4096, width % 8),
            Step::Scribble(offset, value) => {
                memory.write(GuestMemory::BASE + u64::from(offset), &value.to_le_bytes());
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
        let status = registers.read(STATUS, 4);
        assert_eq!(status & before, if resets { 0 } else { before });
        assert!(status & DRIVER_OK == 0 || status & FEATURES_OK != 0);
        assert!(status & NEEDS_RESET == 0 || status & DRIVER_OK != 0);
    }
});
