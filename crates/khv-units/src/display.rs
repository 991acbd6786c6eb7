//! From numbers to text, in forms that the parsers accept.

use std::fmt;
use std::time::Duration;

/// Shows bytes as `100 B`, `512 MiB` or `1.5 GiB`, rounded down to two decimals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

/// Shows a duration as `50 us` or `1.5 s`, rounded down to two decimals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time(pub Duration);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(
            f,
            self.0.into(),
            1024,
            &["B", "KiB", "MiB", "GiB", "TiB", "PiB"],
        )
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(f, self.0.as_nanos(), 1000, &["ns", "us", "ms", "s"])
    }
}

fn show(f: &mut fmt::Formatter<'_>, value: u128, step: u128, units: &[&str]) -> fmt::Result {
    let power = value.max(1).ilog(step).min(units.len() as u32 - 1);
    let hundredths = value * 100 / step.pow(power);
    let number = format!("{}.{:02}", hundredths / 100, hundredths % 100);
    let number = number.trim_end_matches('0').trim_end_matches('.');
    f.pad(&format!("{number} {}", units[power as usize]))
}
