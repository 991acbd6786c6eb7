//! The calling hart's timer, as a source of regular ticks.

use core::time::Duration;

use crate::cpu::{self, TIMER_INTERRUPT, riscv};
use crate::{Machine, sbi};

/// Times here have this many bits after the point, so that a period need not be a whole number of
/// the clock's steps. The ticks then drift from the clock by less than a step in 2^32 of them.
const FRACTION: u32 = 32;

/// One tick of a [`Periodic`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tick {
    /// How long after it was due it was noticed, in steps of [`cpu::time`].
    pub late: usize,
    /// How many further ticks had come due by then. They are skipped.
    pub missed: usize,
}

/// Ticks at whole periods from its start, however late each is noticed.
///
/// On harts with Sstc it never enters the firmware. On others, each sleep makes one SBI call.
#[derive(Clone, Debug)]
pub struct Periodic {
    next: u128,
    period: u128,
    sstc: bool,
}

impl Periodic {
    /// The first tick is one period from now. It panics if that is less than a step of the clock.
    pub fn new(machine: &Machine, period: Duration) -> Self {
        Self::starting(cpu::time(), period, machine.ticks_per_second, machine.sstc)
    }

    /// The next tick, if it is due. Spinning on this notices it soonest.
    pub fn poll(&mut self) -> Option<Tick> {
        self.advance(cpu::time())
    }

    /// Sleeps until the next tick. It sets the hart's one timer, so it does not go with
    /// `interrupts::on_tick` on the same hart.
    pub fn wait(&mut self) -> Tick {
        loop {
            if let Some(tick) = self.poll() {
                return tick;
            }
            self.arm();
            cpu::await_interrupt(TIMER_INTERRUPT);
        }
    }

    /// Has the calling hart's timer interrupt be pending from the next tick on.
    pub(crate) fn arm(&self) {
        if self.sstc {
            // SAFETY: sets stimecmp, which the device tree says that the hart has.
            unsafe { riscv!("csrw 0x14d, {}", in(reg) self.due()) };
        } else {
            sbi::set_timer(self.due());
        }
    }

    fn starting(now: usize, period: Duration, rate: usize, sstc: bool) -> Self {
        // A period too long for this never ends either.
        let scaled = period.as_nanos().saturating_mul((rate as u128) << FRACTION);
        let steps = scaled / 1_000_000_000;
        assert!(
            steps >> FRACTION != 0,
            "a period of {period:?} is too short for a clock of {rate} Hz"
        );
        Self {
            next: ((now as u128) << FRACTION) + steps,
            period: steps,
            sstc,
        }
    }

    fn due(&self) -> usize {
        (self.next >> FRACTION).try_into().unwrap_or(usize::MAX)
    }

    fn advance(&mut self, now: usize) -> Option<Tick> {
        let late = now.checked_sub(self.due())?;
        let mut missed = 0;
        self.next += self.period;
        if self.due() <= now {
            missed = (((now as u128 + 1) << FRACTION) - self.next).div_ceil(self.period);
            self.next += missed * self.period;
        }
        let missed = missed as usize;
        Some(Tick { late, missed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_of_no_whole_number_of_steps_does_not_drift() {
        let mut timer = Periodic::starting(5, Duration::from_millis(1), 32_768, true);
        let hour = 5..=5 + 3600 * 32_768;
        let mut ticks = 0;
        while hour.contains(&timer.due()) {
            assert_eq!(timer.advance(timer.due() - 1), None);
            let tick = timer.advance(timer.due());
            assert_eq!(tick, Some(Tick { late: 0, missed: 0 }));
            ticks += 1;
        }
        assert_eq!(ticks, 3_600_000);
    }

    #[test]
    fn ticks_that_came_due_meanwhile_are_counted_and_skipped() {
        for (now, missed, next) in [(199, 0, 200), (200, 1, 300), (1299, 11, 1300)] {
            let mut timer = Periodic::starting(0, Duration::from_micros(100), 1_000_000, true);
            let late = now - 100;
            assert_eq!(timer.advance(now), Some(Tick { late, missed }));
            assert_eq!(timer.due(), next);
        }
    }

    #[test]
    fn the_longest_period_never_ticks() {
        let mut timer = Periodic::starting(1 << 40, Duration::MAX, 1_000_000_000, true);
        assert_eq!(timer.advance(usize::MAX - 1), None);
    }
}
