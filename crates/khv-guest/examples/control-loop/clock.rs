//! The goldfish real-time clock, which counts nanoseconds.

use khv_guest::Machine;

const TIME_LOW: usize = 0x00;
const TIME_HIGH: usize = 0x04;
const ALARM_LOW: usize = 0x08;
const ALARM_HIGH: usize = 0x0c;
const INTERRUPT_ENABLED: usize = 0x10;
const CLEAR_ALARM: usize = 0x14;
const CLEAR_INTERRUPT: usize = 0x1c;

pub struct Clock {
    registers: usize,
    pub source: u32,
}

impl Clock {
    pub fn new(machine: &Machine) -> Option<Self> {
        let device = machine.device("google,goldfish-rtc")?;
        let clock = Self {
            registers: device.registers.start,
            source: device.source?,
        };
        clock.write(INTERRUPT_ENABLED, 1);
        Some(clock)
    }

    pub fn now(&self) -> u64 {
        // Reading the low half latches the high one.
        let low = self.read(TIME_LOW);
        u64::from(self.read(TIME_HIGH)) << 32 | u64::from(low)
    }

    /// A time that has passed interrupts at once.
    pub fn set_alarm(&self, time: u64) {
        self.write(ALARM_HIGH, (time >> 32) as u32);
        self.write(ALARM_LOW, time as u32);
    }

    pub fn clear_interrupt(&self) {
        self.write(CLEAR_INTERRUPT, 1);
    }

    fn read(&self, register: usize) -> u32 {
        // SAFETY: the guest owns these registers.
        unsafe { ((self.registers + register) as *const u32).read_volatile() }
    }

    fn write(&self, register: usize, value: u32) {
        // SAFETY: the guest owns these registers, and the clock reaches no memory.
        unsafe { ((self.registers + register) as *mut u32).write_volatile(value) }
    }
}

/// Nobody resets a device between owners.
impl Drop for Clock {
    fn drop(&mut self) {
        self.write(INTERRUPT_ENABLED, 0);
        self.write(CLEAR_ALARM, 1);
        self.clear_interrupt();
    }
}
