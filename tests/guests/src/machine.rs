//! The devices that need no daemon, and those of the machine `virt`.

use core::ptr::{read_volatile, write_volatile};
use core::sync::atomic::{Ordering, fence};

use crate::attempt::{
    EXTERNAL_INTERRUPT, TIMER_INTERRUPT, await_interrupt, load, pending_interrupts, store, time,
};
use crate::devices::{PLIC_CLAIM, Window};
use crate::start::Machine;

/// The registers and the source of the first device in the tree that is compatible with this.
fn find(machine: &Machine, compatible: &str) -> (usize, u32) {
    let node = machine.fdt().find_compatible(&[compatible]).unwrap();
    let base = node.reg().unwrap().next().unwrap().starting_address as usize;
    (
        base,
        node.property("interrupts").unwrap().as_usize().unwrap() as u32,
    )
}

fn get<T: Copy>(address: usize) -> T {
    // SAFETY: the scenarios give registers, and memory that nothing else uses.
    unsafe { read_volatile(address as *const T) }
}

fn put<T>(address: usize, value: T) {
    // SAFETY: as in `get`.
    unsafe { write_volatile(address as *mut T, value) }
}

fn send(uart: usize, byte: u8) {
    while get::<u8>(uart + 5) & 0x20 == 0 {}
    put(uart, byte);
}

/// Sends `count` letters through the UART, as a polling driver does.
pub fn flood(machine: &Machine, count: usize) {
    let (uart, _) = find(machine, "ns16550a");
    (0..count).for_each(|index| send(uart, b'a' + (index % 26) as u8));
}

/// Sends back in capitals what comes through the UART, up to a line's end.
pub fn echo(machine: &Machine) {
    let ((uart, source), window) = (find(machine, "ns16550a"), Window::Calls);
    window.listen(source);
    put(uart + 1, 1u8);
    loop {
        await_interrupt(EXTERNAL_INTERRUPT);
        assert_eq!(window.read(PLIC_CLAIM), source);
        let key: u8 = get(uart);
        window.write(PLIC_CLAIM, source);
        send(uart, key.to_ascii_uppercase());
        if key == b'\n' {
            return;
        }
    }
}

fn date(clock: usize) -> u64 {
    u64::from(get::<u32>(clock)) | u64::from(get::<u32>(clock + 4)) << 32
}

fn set_alarm(clock: usize, due: u64) {
    put(clock + 0x10, 1u32);
    put(clock + 0xc, (due >> 32) as u32);
    put(clock + 8, due as u32);
}

/// Logs the date, and has the clock's alarm ring once before the hart's own timer and once after.
pub fn clock(machine: &Machine) {
    let (clock, source) = find(machine, "google,goldfish-rtc");
    let window = Window::At(machine.window);
    say!("date {}", date(clock) / 1_000_000_000);
    window.listen(source);

    khv_guest::sbi::set_timer(time() + 3600 * machine.ticks_per_second);
    let due = date(clock) + 20_000_000;
    set_alarm(clock, due);
    await_interrupt(EXTERNAL_INTERRUPT);
    assert!(date(clock) >= due && pending_interrupts() & TIMER_INTERRUPT == 0);
    assert_eq!(window.read(PLIC_CLAIM), source);
    put(clock + 0x1c, 1u32);
    window.write(PLIC_CLAIM, source);

    set_alarm(clock, due + 3_600_000_000_000);
    let deadline = time() + machine.ticks_per_second / 50;
    khv_guest::sbi::set_timer(deadline);
    await_interrupt(TIMER_INTERRUPT);
    assert!(time() >= deadline && pending_interrupts() & EXTERNAL_INTERRUPT == 0);
    // Left set, for the hart's next owner.
    set_alarm(clock, date(clock) + 1_000_000);
    say!("rang");
}

/// Uses `virt`'s addresses and reads no tree: a legacy driver reads a disk, with an interrupt.
pub fn virt(machine: &Machine) {
    const DISK: usize = 0x1000_1000;
    const PLIC: usize = 0xc00_0000;

    let (ring, used) = (machine.ring, machine.ring + 0x1000);
    let (header, status, data) = (ring + 0x2000, ring + 0x2010, ring + 0x2200);
    assert_eq!(
        [4, 8, 0x1004, 0x1008].map(|it| get::<u32>(DISK + it)),
        [1, 2, 1, 0]
    );
    let sectors: u64 = get(DISK + 0x100);
    let steps = [
        (0x28, 4096),
        (0x70, 0),
        (0x70, 3),
        (0x20, 0),
        (0x30, 0),
        (0x38, 8),
    ];
    let ready = [(0x3c, 4096), (0x40, ring as u32 >> 12), (0x70, 7)];
    for (register, value) in steps.into_iter().chain(ready) {
        put::<u32>(DISK + register, value);
    }
    put(PLIC + 4, 1u32);
    put(PLIC + 0x2080, 2u32);
    // Hart 0's M-mode context, which must not be taken for its own.
    put(PLIC + 0x2000, 0u32);
    put(PLIC + 0x20_0000, 7u32);

    let chain = [
        (header, 16, 1 << 16 | 1),
        (data, 512, 2 << 16 | 3),
        (status, 1, 2),
    ];
    for (index, (address, len, flags)) in chain.into_iter().enumerate() {
        put::<[usize; 2]>(ring + 16 * index, [address, len | flags << 32]);
    }
    put::<u32>(ring + 16 * 8, 1 << 16);
    fence(Ordering::SeqCst);
    put(DISK + 0x50, 0u32);
    await_interrupt(EXTERNAL_INTERRUPT);
    assert_eq!(
        (
            get::<u32>(PLIC + 0x20_1004),
            get::<u16>(used + 2),
            get::<u8>(status)
        ),
        (1, 1, 0)
    );

    (0..6).for_each(|index| send(0x1000_0000, get(data + index)));
    assert!(date(0x10_1000) > 1_700_000_000_000_000_000);
    assert_eq!(get::<u32>(0x3000_0000), u32::MAX);
    // The board's own CLINT, and what lies just beyond the slots.
    assert_eq!((load(0x200_bff8), store(0x1001_1000, 0)), (Err(5), Err(7)));
    say!("{sectors} sectors");
}

/// Writes to `virt`'s test finisher.
pub fn finish(command: usize) {
    put(0x10_0000, command as u32);
}

/// Has hart 1 store to address 8 with no trap handler, while hart 0 spins.
pub fn fault() {
    khv_guest::harts::start(1, |_| {
        // SAFETY: the store faults, and that ends the guest.
        unsafe { core::arch::asm!("csrw stvec, zero", "sw zero, 8(zero)") }
    })
    .unwrap();
    loop {
        core::hint::spin_loop();
    }
}
