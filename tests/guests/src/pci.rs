//! Misusing the configuration space of the one PCI function that the guest owns.

use khv_abi::MAX_SLOTS;
use khv_abi::window::WINDOW_PCI;
use khv_guest::io;

use crate::attempt::{load, store};
use crate::files::{self, IDENTITY};
use crate::start::Machine;

/// It has the last slot.
const FUNCTION: u32 = WINDOW_PCI + ((MAX_SLOTS as u32 - 1) << 15);
const BAR: u32 = 0x10;
const CAPABILITIES: u32 = 0x34;
/// Registers of QEMU's `edu`.
const RAISE: usize = 0x60;
const ACKNOWLEDGE: usize = 0x64;

fn read(offset: u32) -> u32 {
    io::read(FUNCTION + offset, 4).unwrap()
}

fn write(offset: u32, width: u32, value: u32) {
    // SAFETY: the scenarios give the function nothing to do in memory.
    unsafe { io::write(FUNCTION + offset, width as _, value) }.unwrap();
}

fn bar() -> usize {
    let high = if read(BAR) & 4 == 0 { 0 } else { read(BAR + 4) };
    (high as usize) << 32 | read(BAR) as usize & !0xf
}

/// Has `edu` send an MSI to the guest's own file, and then to each address.
pub fn aim_messages(machine: &Machine, addresses: impl Iterator<Item = usize>) {
    let (registers, msi) = (bar(), read(CAPABILITIES));
    write(msi + 12, 2, IDENTITY);
    write(msi + 2, 2, 1);
    for address in [files::own(machine)].into_iter().chain(addresses) {
        write(msi + 4, 4, address as u32);
        write(msi + 8, 4, (address >> 32) as u32);
        store(registers + RAISE, 1).unwrap();
        store(registers + ACKNOWLEDGE, 1).unwrap();
        say!("message {:#x}", files::take());
    }
}

/// Writes all over it, and checks each time that the first register still answers where it did.
pub fn configure_at_random(_: &Machine, mut state: usize, count: usize) {
    let registers = bar();
    let first = load(registers).unwrap();
    for _ in 0..count {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        let width = 1 << (state % 3);
        let value = [(state >> 32) as u32, u32::MAX, 0, 3][state >> 8 & 3];
        write(((state >> 16) as u32 % 264) & !(width - 1), width, value);
        assert_eq!(load(registers), Ok(first));
    }
    say!("configured");
}
