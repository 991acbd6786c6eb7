//! The board's real-time clock, which tests give to a guest as a device of its own.

use crate::Board;

/// The flag of `khv create` that gives a guest the clock.
pub const RTC: &str = "--device /soc/rtc@101000";

impl Board {
    /// Asserts that the clock interrupts a probe that owns it, and afterwards the root again.
    #[track_caller]
    pub fn assert_lends_its_clock(&self) {
        let taken = "awk '/rtc/ { for (i = 2; $i ~ /^[0-9]+$/; i++) n += $i } END { print n }' /proc/interrupts";
        let before = self.sh(taken);
        assert_eq!(self.probe(RTC, "alarms,3,5"), "alarm 1\nalarm 2\nalarm 3\n");
        // The root's driver has the registers and the interrupt back.
        // busybox cannot ask the driver for an alarm, so one in the past is set behind its back.
        self.sh(
        "cat /sys/class/rtc/rtc0/since_epoch; cd /sys/bus/platform/drivers/goldfish_rtc
         echo 101000.rtc >unbind; devmem 0x10100c 32 0; devmem 0x101008 32 0; echo 101000.rtc >bind",
    );
        self.wait_until(&format!("[ $({taken}) -gt {} ]", before.trim()));
    }
}
