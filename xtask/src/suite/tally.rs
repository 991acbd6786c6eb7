//! The result and the time of each test, read from what the test programs print.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use crate::command::say;

/// How many tests the summary names as the slowest.
const SLOWEST: usize = 20;

#[derive(Debug, PartialEq)]
struct Outcome {
    program: String,
    test: String,
    passed: bool,
    seconds: f64,
}

impl Outcome {
    /// Reads a line such as `test NAME ... ok <1.500s>`.
    fn parse(program: &str, line: &str) -> Option<Self> {
        let (test, rest) = line.strip_prefix("test ")?.split_once(" ... ")?;
        let (verdict, seconds) = rest.strip_suffix("s>")?.rsplit_once(" <")?;
        Some(Self {
            program: program.into(),
            test: test.trim_end_matches(" - should panic").into(),
            passed: verdict.ends_with("ok"),
            seconds: seconds.parse().ok()?,
        })
    }
}

/// The tests that have run so far. Several programs can add to it at once.
#[derive(Default)]
pub(crate) struct Tally(Mutex<Vec<Outcome>>);

impl Tally {
    fn outcomes(&self) -> MutexGuard<'_, Vec<Outcome>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a test program. Each result is printed as it comes, and all else at the program's end,
    /// so that another program's lines cannot break up the report of a failure.
    pub fn run(&self, program: &str, mut command: Command) -> Result<()> {
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {program}"))?;
        let output = BufReader::new(child.stdout.take().context("no pipe")?);
        let mut rest = String::new();
        for line in output.split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            if let Some(outcome) = Outcome::parse(program, &line) {
                let verdict = if outcome.passed { "ok" } else { "FAILED" };
                println!("{verdict:6} {}", row(&outcome));
                self.outcomes().push(outcome);
            } else if !line.starts_with("running ") {
                rest += &format!("{line}\n");
            }
        }
        let status = child.wait()?;
        println!("{program}: {}", rest.trim());
        ensure!(status.success(), "{program} failed ({status})");
        Ok(())
    }

    /// Whether this test has run and passed.
    pub fn passed(&self, program: &str, test: &str) -> bool {
        (self.outcomes().iter()).any(|it| it.passed && it.program == program && it.test == test)
    }

    /// Names the slowest tests and those that failed, and counts them all.
    pub fn summarize(&self, skipped: usize) {
        let mut outcomes = self.outcomes();
        outcomes.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));
        say("--- the slowest tests");
        outcomes.iter().take(SLOWEST).for_each(|it| say(&row(it)));
        let failed = Vec::from_iter(outcomes.iter().filter(|it| !it.passed));
        for outcome in &failed {
            say(&format!("FAILED {}", row(outcome)));
        }
        let (passed, failed) = (outcomes.len() - failed.len(), failed.len());
        println!("{passed} passed, {failed} failed, {skipped} skipped");
    }
}

fn row(outcome: &Outcome) -> String {
    format!(
        "{:6.1} s  {}: {}",
        outcome.seconds, outcome.program, outcome.test
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_test_that_its_program_calls_ok_has_passed() {
        let mut program = Command::new("sh");
        program.arg("-c").arg(
            "echo 'test a::good ... ok <1.500s>'; echo 'test bad ... FAILED <0.250s>'
             echo 'test panics - should panic ... ok <0.000s>'; printf 'test cut ... '; exit 1",
        );
        let tally = Tally::default();
        assert!(tally.run("sample", program).is_err());
        let passed = ["a::good", "bad", "panics", "cut"].map(|test| tally.passed("sample", test));
        assert_eq!(passed, [true, false, true, false]);
        assert!(!tally.passed("another", "a::good"));
        assert_eq!(tally.outcomes()[0].seconds, 1.5);
    }
}
