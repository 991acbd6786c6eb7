//! A progress bar on standard error, if that is a terminal.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use khv_client::sys;
use khv_units::Size;

const REDRAW: Duration = Duration::from_millis(100);
const CELLS: u64 = 24;

/// It is erased when dropped.
pub struct Progress {
    began: Instant,
    drawn: Option<Instant>,
}

impl Progress {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            drawn: None,
        }
    }

    /// Both are counts of bytes.
    pub fn show(&mut self, done: u64, total: u64) {
        if self.drawn.is_some_and(|at| at.elapsed() < REDRAW) || !stderr().is_terminal() {
            return;
        }
        self.drawn = Some(Instant::now());
        let mut line = line(done, total, self.began.elapsed());
        // A line that wraps could not be drawn over.
        if let Ok(columns @ 1..) = sys::tcgetwinsize(stderr()).map(|it| it.ws_col) {
            line.truncate(usize::from(columns) - 1);
        }
        let _ = stderr().write_all(format!("\r{line}\x1b[K").as_bytes());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.drawn.is_some() {
            let _ = stderr().write_all(b"\r\x1b[K");
        }
    }
}

fn line(done: u64, total: u64, elapsed: Duration) -> String {
    let percent = (done * 100).checked_div(total).unwrap_or(100);
    let bar = "#".repeat((percent * CELLS / 100) as usize);
    let rate = Size((done as f64 / elapsed.as_secs_f64()) as u64);
    let (done, total, width) = (Size(done), Size(total), CELLS as usize);
    format!("[{bar:.<width$}] {percent:3}%  {done} of {total}  {rate}/s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_shows_the_share_and_the_rate_even_of_nothing() {
        assert_eq!(
            line(1 << 30, 4 << 30, Duration::from_secs(2)),
            "[######..................]  25%  1 GiB of 4 GiB  512 MiB/s"
        );
        assert!(line(0, 0, Duration::ZERO).ends_with("#] 100%  0 B of 0 B  0 B/s"));
    }
}
