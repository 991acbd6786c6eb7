//! A control loop that runs a thousand times a second, on the alarm of a clock that it owns.
//!
//! Four times a second it reports its jitter and the ticks it has missed: to its log, and to whoever
//! has connected to vsock port 5000. Once the loop runs, nothing in it waits for the root.
//! With `wait=spin` on its command line it never sleeps. `khv stop` ends it.

#![no_std]
#![no_main]

mod clock;
mod jitter;

use khv_guest::cpu::{EXTERNAL_INTERRUPT, await_interrupt, pending_interrupts};
use khv_guest::virtio::{Sender, Slot};
use khv_guest::virtio_drivers::transport::DeviceType;
use khv_guest::{Machine, POWER_BUTTON, Plic, println};

use crate::clock::Clock;
use crate::jitter::Jitter;

/// In nanoseconds.
const PERIOD: u64 = 1_000_000;
const TICKS_PER_REPORT: u64 = 250;
const PORT: u32 = 5000;

khv_guest::entry!(main);

fn main(machine: &Machine) {
    let clock = Clock::new(machine).expect("it needs a goldfish clock: --device /soc/rtc@101000");
    let spin = machine.options("wait").any(|how| how == "spin");
    // Setting a device up does wait for its daemon, so that comes before the first tick.
    let mut sender = Slot::find(DeviceType::Socket).and_then(|slot| Sender::vsock(slot, PORT).ok());
    let plic = Plic::of_hart(0);
    plic.enable(clock.source, 7);
    plic.enable(POWER_BUTTON, 1);
    println!("control loop at {:#x}", machine.image.start);

    let (mut motor, mut jitter) = (Motor::default(), Jitter::default());
    let mut due = clock.now() + PERIOD;
    clock.set_alarm(due);
    loop {
        while pending_interrupts() & EXTERNAL_INTERRUPT == 0 {
            if !spin {
                await_interrupt(EXTERNAL_INTERRUPT);
            }
        }
        match plic.claim() {
            Some(POWER_BUTTON) => return,
            Some(_) => clock.clear_interrupt(),
            None => continue,
        }
        let now = clock.now();
        plic.complete(clock.source);
        // The clock's last owner may have left its interrupt raised.
        let Some(late) = now.checked_sub(due) else {
            continue;
        };
        let missed = late / PERIOD;
        due += (missed + 1) * PERIOD;
        clock.set_alarm(due);

        motor.step();

        jitter.record(late, missed);
        if jitter.ticks.is_multiple_of(TICKS_PER_REPORT) {
            let report = jitter.report(motor.speed);
            println!("{report}");
            // A report that the root is not ready for is dropped.
            _ = sender.as_mut().map(|sender| writeln!(sender, "{report}"));
        } else {
            _ = sender.as_mut().map(Sender::poll);
        }
    }
}

/// The work of a tick: a PI controller holds a motor at 3000 rpm. The emulated board has no motor,
/// so a first-order lag stands where the sensor and the actuator would be.
#[derive(Default)]
struct Motor {
    speed: f32,
    integral: f32,
}

impl Motor {
    fn step(&mut self) {
        let error = 3000.0 - self.speed;
        self.integral += 0.05 * error;
        let drive = 2.0 * error + self.integral;
        self.speed += 0.02 * (drive - self.speed);
    }
}
