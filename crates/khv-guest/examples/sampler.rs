//! A control loop that runs a thousand times a second, and streams a sample of each tick through the
//! channel `control`. No reader can hold it up. `khv stop` ends it.

#![no_std]
#![no_main]

use core::time::Duration;

use khv_guest::channel::{Channel, Sender};
use khv_guest::{Machine, POWER_BUTTON, Periodic, Plic, cpu};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Sample {
    sequence: u64,
    /// By the `time` register, which all members share.
    time: u64,
    speed: f64,
}

khv_guest::entry!(main);

fn main(machine: &Machine) {
    let channel = Channel::find(machine, "control").expect("it needs --channel control");
    let mut samples = Sender::new(channel.region(), &channel).expect("the channel is writable");
    let mut timer = Periodic::new(machine, Duration::from_millis(1));
    Plic::of_hart(0).enable(POWER_BUTTON, 1);

    let mut speed = 0.0;
    for sequence in 0.. {
        timer.wait();
        // A first-order lag stands where a motor and its controller would be.
        speed += 0.02 * (3000.0 - speed);
        let time = cpu::time() as u64;
        samples.overwrite(&Sample {
            sequence,
            time,
            speed,
        });
        khv_guest::pet_watchdog();
        if cpu::pending_interrupts() & cpu::EXTERNAL_INTERRUPT != 0 {
            return;
        }
    }
}
