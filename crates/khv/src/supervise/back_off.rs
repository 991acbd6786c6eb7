//! The pause before a restart.

use std::time::Duration;

/// None after a healthy run, and longer after each short one.
#[derive(Default)]
pub struct BackOff(Duration);

impl BackOff {
    const HEALTHY: Duration = Duration::from_secs(10);
    const LONGEST: Duration = Duration::from_secs(5);
    /// For a daemon that refuses to start: someone has to act first, and each try prints the cause.
    pub const LONGEST_AFTER_REFUSAL: Duration = Duration::from_secs(30);

    pub fn after_refusal(&mut self) -> Duration {
        let pause = self.0.max(Duration::from_millis(500));
        self.0 = (pause * 2).min(Self::LONGEST_AFTER_REFUSAL);
        pause
    }

    pub fn after(&mut self, run: Duration) -> Duration {
        let pause = if run >= Self::HEALTHY {
            Duration::ZERO
        } else {
            self.0.min(Self::LONGEST)
        };
        self.0 = (pause * 2).clamp(Duration::from_millis(100), Self::LONGEST);
        pause
    }
}
