//! A guest that does its worst: random calls, accesses, instructions and rings, then floods.

use core::sync::atomic::{AtomicUsize, Ordering};

use khv_abi::window::{WINDOW_SIZE, WINDOW_SPARE_HARTS};

use crate::attempt::{execute, load, store};
use crate::devices::{AVAILABLE, QUEUE_NOTIFY, RING_SIZE, SLOT_0, Window};
use crate::sbi::{self, call};
use crate::start::Machine;

static WINDOW: AtomicUsize = AtomicUsize::new(0);

struct Dice<'a> {
    state: usize,
    machine: &'a Machine,
}

impl Dice<'_> {
    fn roll(&mut self) -> usize {
        self.state ^= self.state << 13;
        self.state ^= self.state >> 7;
        self.state ^= self.state << 17;
        self.state
    }

    fn below(&mut self, limit: usize) -> usize {
        (self.roll() >> 8) % limit
    }

    fn pick(&mut self, choices: &[usize]) -> usize {
        choices[self.below(choices.len())]
    }

    /// Mostly values at edges. None is in the guest's own code, which has to survive this.
    fn value(&mut self) -> usize {
        let (memory, spare) = (&self.machine.memory, self.machine.image.end + 0x1000);
        let near = self.below(8) * 4;
        let choices = [
            0,
            self.below(4),
            self.below(70),
            usize::MAX - self.below(3),
            1 << self.below(31),
            self.roll() | 1 << 60,
            spare + near,
            memory.end - near,
            memory.start - 4 - near,
            0x8000_0000 + near * 0x1_0000
                - if memory.start == 0x8000_0000 {
                    1 << 30
                } else {
                    0
                },
        ];
        self.pick(&choices)
    }

    fn call(&mut self) {
        use sbi::{BASE, CONSOLE, HSM, IPI, KHV, PMU, RESET, RFENCE, TIME};
        const LEGACY_SHUTDOWN: usize = 8;
        let (any, legacy) = (self.value(), self.below(8));
        let extension = self.pick(&[
            BASE, TIME, IPI, RFENCE, HSM, RESET, PMU, PMU, KHV, CONSOLE, any, legacy,
        ]);
        let function = self.below(9) + self.pick(&[0, 0, 0, 0x10, 0x20, 0x30, 0x100]);
        let arguments: [usize; 6] = core::array::from_fn(|_| self.value());
        // These would only end the test: a valid reset, a stop, a sleep, a hart in garbage.
        let ends = match (extension, function) {
            (RESET, 0) => arguments[0] as u32 <= 2 && arguments[1] as u32 <= 1,
            (HSM, 0) => self.machine.memory.contains(&arguments[1]),
            (HSM, 1 | 3) | (LEGACY_SHUTDOWN, _) => true,
            _ => false,
        };
        if !ends {
            call(extension, function, &arguments);
        }
    }

    fn access(&mut self) {
        let choices = [
            self.below(0x100),
            0x2000 + self.below(0x1100),
            0x20_0000 + self.below(40) * 0x1000 + self.below(8),
            SLOT_0 + self.below(0x140),
            SLOT_0 + self.below(0x1_1000),
            WINDOW_SPARE_HARTS as usize,
            self.below(2 * WINDOW_SIZE as usize),
        ];
        let at = self.machine.window + self.pick(&choices);
        let value = self.value();
        let _ = match self.below(8) {
            0..=2 => store(at & !3, value as u32),
            3 => load(at).map(drop),
            4 => attempt!("sb {v}, ({a})", v = in(reg) value, a = in(reg) at),
            5 => attempt!("lh {v}, ({a})", v = out(reg) _, a = in(reg) at),
            6 => attempt!("sd {v}, ({a})", v = in(reg) value, a = in(reg) at),
            _ => execute(at & !3),
        };
    }

    /// Runs a random SYSTEM instruction that is no CSR access, which OpenSBI would print about.
    fn illegal_instruction(&mut self) {
        let at = self.machine.image.end + 0x2000;
        store(at, 0xfff0_0073 | (self.below(0x400) as u32) << 15).unwrap();
        attempt!("fence.i").unwrap();
        let _ = execute(at);
    }

    fn bad_ring(&mut self) {
        let ring = self.machine.image.end;
        for descriptor in (ring..).step_by(16).take(RING_SIZE as usize) {
            let (address, length) = (self.value(), self.value());
            let flags_and_next = self.below(8) | self.below(10) << 16;
            let words = [address, address >> 32, length, flags_and_next];
            for (at, word) in (descriptor..).step_by(4).zip(words) {
                store(at, word as u32).unwrap();
            }
        }
        store(ring + AVAILABLE, 0).unwrap();
        let window = Window::At(self.machine.window);
        window.set_up(ring);
        store(ring + AVAILABLE, (self.value() as u32) << 16).unwrap();
        window.write(SLOT_0 + QUEUE_NOTIFY, 0);
    }
}

fn flood(_hart: usize) {
    let window = Window::At(WINDOW.load(Ordering::SeqCst));
    loop {
        (0..40).for_each(|queue| window.write(SLOT_0 + QUEUE_NOTIFY, queue));
        call(sbi::IPI, 0, &[0, usize::MAX]);
        call(sbi::RFENCE, 0, &[0, usize::MAX]);
    }
}

/// Never returns: it ends spinning with interrupts off, beside a hart that floods.
pub fn run(machine: &Machine, seed: usize, steps: usize) {
    WINDOW.store(machine.window, Ordering::SeqCst);
    let state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut dice = Dice { state, machine };
    for step in 0..steps {
        if step == steps / 10 * 9 {
            khv_guest::harts::start(1, flood).unwrap();
        }
        match dice.below(200) {
            0 => dice.bad_ring(),
            1..=4 => dice.illegal_instruction(),
            5..=80 => dice.access(),
            _ => dice.call(),
        }
    }
    say!("\nhostile: spinning");
    crate::harts::spin(0)
}
