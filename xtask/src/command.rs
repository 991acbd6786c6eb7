//! Running programs, and saying what takes long.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// Ways to run a command that turn its failure into an error naming it.
pub trait Run {
    /// Runs it silently and returns its standard output. An error holds all that it printed.
    fn capture(&mut self) -> Result<String>;
    /// Runs it with its output visible.
    fn show(&mut self) -> Result<()>;
}

impl Run for Command {
    fn capture(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {:?}", self.get_program()))?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`{}` failed ({})\n{stdout}{stderr}",
            words(self),
            output.status
        );
        Ok(stdout)
    }

    fn show(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot run {:?}", self.get_program()))?;
        ensure!(status.success(), "`{}` failed ({status})", words(self));
        Ok(())
    }
}

fn words(command: &Command) -> String {
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args());
    words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ")
}

/// A command that is also looked for in `sbin`, which an ordinary user's `PATH` lacks.
pub fn tool(program: &str) -> Command {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    let mut command = Command::new(program);
    command.env("PATH", path).env("LC_ALL", "C");
    command
}

/// Quotes `text` as one word of a shell script.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Tells the user something, on standard error, even from inside a test.
pub fn say(message: &str) {
    // `eprintln!` would be captured by the test harness.
    let _ = writeln!(io::stderr(), "xtask: {message}");
}

/// Does `work`, and keeps saying `what` it is if it takes more than a moment.
pub fn step<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (running, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let start = Instant::now();
            let mut pause = Duration::from_secs(2);
            while finished.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                say(&format!("{what} ({} s)", start.elapsed().as_secs()));
                pause = Duration::from_secs(20);
            }
        });
        let _running = running;
        work().with_context(|| format!("{what} failed"))
    })
}
