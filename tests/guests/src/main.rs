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
mod devices;
mod harts;
mod hostile;
mod isolation;
mod leftovers;
mod start;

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
        "off" => sbi::reset(0, 0),
        "reboot" => sbi::reset(1, 0),
        "crash" => panic!("crashing as asked"),
        "idle" => devices::await_power_button(machine),
        "spin" => harts::spin_everywhere(),
        "tick" => tick(machine),
        "touch" => numbers.for_each(isolation::touch),
        "calls" => isolation::calls(machine),
        "leftovers" => leftovers::report_and_leave_some(machine),
        "slots" => devices::slots(machine),
        "alarms" => devices::alarms(machine, next(), next()),
        "burst" => devices::burst(machine, next()),
        "ordered" => devices::ordered(machine, next()),
        "status" => devices::status(machine),
        "pending" => devices::leave_interrupts_pending(machine),
        "signals" => harts::signals(next()),
        "contend" => harts::contend(next(), next()),
        "hostile" => hostile::run(machine, next(), next()),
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
        sbi::call(sbi::TIME, 0, &[next]);
        attempt::await_interrupt(attempt::TIMER_INTERRUPT);
    }
}

fn main(machine: &Machine, command_line: &str) -> ! {
    let mut scenarios = command_line
        .split(' ')
        .filter_map(|word| word.strip_prefix("probe="));
    run(machine, scenarios.next().unwrap_or("idle"));
    scenarios.for_each(|scenario| run(machine, scenario));
    sbi::reset(0, 0)
}
