//! DMA by QEMU's `edu` device, which copies between memory and a buffer of its own.

use crate::attempt::{EXTERNAL_INTERRUPT, await_interrupt};
use crate::devices::{PLIC_CLAIM, Window};
use crate::start::Machine;

const CAUSES: usize = 0x24;
const ACKNOWLEDGE: usize = 0x64;
const SOURCE: usize = 0x80;
const DESTINATION: usize = 0x88;
const COUNT: usize = 0x90;
const COMMAND: usize = 0x98;
const BUFFER: usize = 0x4_0000;
const START: usize = 1;
const TO_MEMORY: usize = 2;
const INTERRUPT: usize = 4;

const MARK: u64 = 0x6d61_726b_6d61_726b;

struct Edu {
    registers: usize,
    source: u32,
    window: Window,
}

impl Edu {
    fn new(machine: &Machine) -> Self {
        let device = machine.device("pci1234,11e8").unwrap();
        let edu = Self {
            registers: device.registers.start,
            source: device.source.unwrap(),
            window: Window::At(machine.window),
        };
        // The device has no reset, so its last owner may have left a cause.
        Window::At(edu.registers).write(ACKNOWLEDGE, u32::MAX);
        edu.window.listen(edu.source);
        edu
    }

    fn start(&self, from: usize, to: usize) {
        let command = START | INTERRUPT | if from == BUFFER { TO_MEMORY } else { 0 };
        for (register, value) in [
            (SOURCE, from),
            (DESTINATION, to),
            (COUNT, 8),
            (COMMAND, command),
        ] {
            // SAFETY: the guest owns the device.
            unsafe { ((self.registers + register) as *mut usize).write_volatile(value) };
        }
    }

    fn copy(&self, from: usize, to: usize) {
        self.start(from, to);
        let (registers, mut causes) = (Window::At(self.registers), 0);
        // QEMU's APLIC repeats a level interrupt once after its line has dropped.
        while causes == 0 {
            await_interrupt(EXTERNAL_INTERRUPT);
            assert_eq!(self.window.read(PLIC_CLAIM), self.source);
            causes = registers.read(CAUSES);
            registers.write(ACKNOWLEDGE, causes);
            self.window.write(PLIC_CLAIM, self.source);
        }
    }

    /// Sets the word in the device's buffer.
    fn hold(&self, machine: &Machine, word: u64) {
        // SAFETY: the page is the guest's own, and in use for nothing else.
        unsafe { (machine.ring as *mut u64).write_volatile(word) };
        self.copy(machine.ring, BUFFER);
    }

    /// Has the device write its word to the guest's own memory, and reads it there.
    fn held(&self, at: usize) -> u64 {
        self.copy(BUFFER, at);
        // SAFETY: the caller names a word of the guest's that nothing uses.
        unsafe { (at as *const u64).read_volatile() }
    }
}

/// Copies a word to both ends of its memory. Then it reads each address, and writes to it.
pub fn run(machine: &Machine, addresses: impl Iterator<Item = usize>) {
    let edu = Edu::new(machine);
    edu.hold(machine, MARK);
    // The first word is code that has run.
    for own in [machine.memory.start, machine.memory.end - 8] {
        assert_eq!(edu.held(own), MARK);
    }
    say!("own memory works");
    for address in addresses {
        edu.hold(machine, 0);
        edu.copy(address, BUFFER);
        say!("{address:#x} reads {:#x}", edu.held(machine.ring));
        edu.hold(machine, MARK);
        edu.copy(BUFFER, address);
    }
}

/// Powers off with a write to the address still to come.
pub fn start_and_leave(machine: &Machine, address: usize) {
    let edu = Edu::new(machine);
    edu.hold(machine, MARK);
    edu.start(BUFFER, address);
}
