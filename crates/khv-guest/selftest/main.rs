//! The guest of `khv selftest`. Its command line names one step, and it reports in its log.

#![no_std]
#![no_main]

mod disk;
mod fences;
mod latency;

use khv_guest::cpu::{EXTERNAL_INTERRUPT, await_interrupt};
use khv_guest::{Machine, POWER_BUTTON, Plic, Stacks, println};

// With translation off, its addresses are the board's.
khv_guest::entry!(
    main,
    Stacks {
        guarded: false,
        ..Stacks::DEFAULT
    }
);

fn main(machine: &Machine) {
    match machine.options("step").next().unwrap_or_default() {
        "fences" => fences::try_list(machine),
        "clean" => fences::find_and_leave_values(machine),
        "disk" => disk::write_and_read(machine),
        "latency" => latency::run(machine),
        "idle" => {
            Plic::of_hart(0).enable(POWER_BUTTON, 1);
            println!("idle");
            await_interrupt(EXTERNAL_INTERRUPT);
        }
        other => panic!("there is no step {other:?}"),
    }
}
