//! A guest that tries what khv-guest offers a real-time program, for `tests/board/tests/board/runtime.rs`.
//!
//! Its command line holds `try=SCENARIO[,ARGUMENT...]`. A failed assertion stops it as crashed.

#![no_std]
#![no_main]

mod handlers;
mod sending;
mod stacks;

use khv_guest::{Machine, Periodic, Stacks, cpu, println};

const STACKS: Stacks = Stacks {
    first: 256 << 10,
    others: 32 << 10,
    ..Stacks::DEFAULT
};

khv_guest::entry!(main, STACKS);

fn main(machine: &Machine) {
    let mut words = machine.options("try").next().unwrap().split(',');
    let name = words.next().unwrap();
    let mut number = || words.next().unwrap().parse().unwrap();
    match name {
        "wait" => wait(machine, number()),
        "tick" => handlers::tick(machine, number()),
        "registers" => handlers::registers(machine),
        "handlers" => handlers::every_kind(machine),
        "recurse" => stacks::on_hart(number(), stacks::recurse, number()),
        "leap" => stacks::on_hart(number(), stacks::leap, number()),
        "numbers" => stacks::any_numbers(),
        "fault" => stacks::fault(),
        "barrier" => sending::barrier(),
        "send" => sending::count(machine, words.next().unwrap()),
        "devices" => devices(machine),
        _ => panic!("no scenario {name}"),
    }
}

/// Sleeps through ticks, none of which may come early.
fn wait(machine: &Machine, ticks: usize) {
    let start = cpu::time();
    let mut timer = Periodic::new(machine, handlers::MILLISECOND);
    let mut periods = 0;
    for _ in 0..ticks {
        periods += 1 + timer.wait().missed;
        assert!(cpu::time() - start >= periods * machine.ticks_per_second / 1000);
    }
}

fn devices(machine: &Machine) {
    for compatible in ["google,goldfish-rtc", "ns16550a"] {
        let device = machine.device(compatible);
        println!("{:x?}", device.map(|device| device.registers.start));
    }
}
