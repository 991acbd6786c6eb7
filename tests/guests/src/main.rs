//! A guest that tries the firmware from inside, and reports in its log.
//!
//! Its command line holds `probe=SCENARIO[,NUMBER...]`, any number of times. It runs them in turn
//! and powers off. A failed assertion stops it as crashed. With none, it is `idle`.

#![no_std]
#![no_main]

#[macro_use]
mod sbi;
#[macro_use]
mod attempt;
mod balloon;
mod channels;
mod cost;
mod devices;
mod disk;
mod dma;
mod files;
mod harts;
mod hostile;
mod isolation;
mod latency;
mod leftovers;
mod legacy;
mod machine;
mod pci;
mod start;
mod vsock;

use start::Machine;

fn number(text: &str) -> usize {
    match text.strip_prefix("0x") {
        Some(digits) => usize::from_str_radix(digits, 16).unwrap(),
        None => text.parse().unwrap(),
    }
}

fn run(machine: &Machine, scenario: &str) {
    let mut words = scenario.split(',');
    let name = words.next().unwrap();
    let mut numbers = words.map(number);
    let mut next = || numbers.next().unwrap();
    match name {
        "off" => khv_guest::power_off(),
        "reboot" => khv_guest::reboot(),
        "crash" => panic!("crashing as asked"),
        "idle" => devices::await_power_button(machine),
        "spin" => harts::spin_everywhere(),
        "tick" => tick(machine),
        "compute" => cost::compute(machine, next()),
        "enter-firmware" => cost::enter_firmware(next(), next()),
        "times" => cost::read_time_into_every_register(),
        "loads" => cost::load_into_every_register(machine),
        "time-cost" => (0..next()).for_each(|_| cost::marked(|| _ = attempt::time())),
        "read-cost" => disk::count_reads(machine, next()),
        "last-source" => devices::last_source(machine),
        "touch" => numbers.for_each(isolation::touch),
        "calls" => isolation::calls(machine),
        "leftovers" => leftovers::report_and_leave_some(machine),
        "legacy" => legacy::run(machine),
        "flood" => machine::flood(machine, next()),
        "echo" => machine::echo(machine),
        "clock" => machine::clock(machine),
        "virt" => machine::virt(machine),
        "finish" => machine::finish(next()),
        "fault" => machine::fault(),
        "slots" => devices::slots(machine),
        "alarms" => devices::alarms(machine, next(), next()),
        "cost" => cost::run(machine, next()),
        "flood-cost" => cost::marked(|| machine::flood(machine, next())),
        "dma" => dma::run(machine, numbers),
        "dma-and-leave" => dma::start_and_leave(machine, next()),
        "own-file" => files::send_to_own(machine),
        "watch-file" => files::watch(machine),
        "send" => numbers.for_each(files::send),
        "msi" => pci::aim_messages(machine, numbers),
        "configure" => pci::configure_at_random(machine, next(), next()),
        "burst" => devices::burst(machine, next()),
        "ordered" => devices::ordered(machine, next()),
        "disk" => disk::run(machine, false, next(), next()),
        "polled" => disk::run(machine, true, next(), next()),
        "digest" => digest(),
        "status" => devices::status(machine),
        "pending" => devices::leave_interrupts_pending(machine),
        "signals" => harts::signals(next()),
        "contend" => harts::contend(next(), next()),
        "hostile" => hostile::run(machine, next(), next()),
        "reach" => numbers.for_each(channels::reach),
        "ping" => channels::ping(machine, next()),
        "pong" => channels::pong(machine, next(), false),
        "polled-pong" => channels::pong(machine, next(), true),
        "watch" => channels::watch(machine, next() as u32),
        "scribble" => channels::scribble(machine),
        "endure" => channels::endure(machine, next()),
        "vsock-ping" => vsock::ping(machine, next()),
        "vsock-pong" => vsock::pong(machine),
        "late-timer" => latency::timer(machine, next()),
        "late-channel" => latency::channel(machine, next(), true),
        "late-pending" => latency::channel(machine, next(), false),
        "pace" => latency::pace(machine, next()),
        "storm" => latency::storm(machine),
        "pet" => pet(machine, next()),
        "cue" => balloon::await_cue(machine, next()),
        _ => match name.strip_prefix("page-") {
            Some(name) => balloon::run(machine, name, next),
            None => panic!("no scenario {name}"),
        },
    }
}

/// Logs a count ten times a second, for ever.
fn tick(machine: &Machine) {
    for count in 0usize.. {
        say!("tick {count}");
        let next = attempt::time() + machine.ticks_per_second / 10;
        khv_guest::sbi::set_timer(next);
        attempt::await_interrupt(attempt::TIMER_INTERRUPT);
    }
}

/// Pets the watchdog for this many hundredths of a second, and sets its own timer in between.
fn pet(machine: &Machine, count: usize) {
    for _ in 0..count {
        khv_guest::pet_watchdog();
        khv_guest::sbi::set_timer(attempt::time() + machine.ticks_per_second / 100);
        attempt::await_interrupt(attempt::TIMER_INTERRUPT);
    }
    khv_guest::sbi::set_timer(usize::MAX);
    say!("petted");
}

/// Logs the guest's own digest, as `khv show` writes it.
fn digest() {
    let digest = khv_guest::digest().unwrap();
    let [high, low] = [0, 1].map(|half| u128::from_be_bytes(digest.as_chunks().0[half]));
    say!("{high:032x}{low:032x}");
}

// The probe reports what it finds in `satp`, and measures traps with translation off.
khv_guest::entry!(
    main,
    khv_guest::Stacks {
        guarded: false,
        ..khv_guest::Stacks::DEFAULT
    }
);

fn main(machine: &khv_guest::Machine) {
    let mut scenarios = machine.options("probe");
    let machine = &Machine::new(machine);
    run(machine, scenarios.next().unwrap_or("idle"));
    scenarios.for_each(|scenario| run(machine, scenario));
}
