//! `cargo xtask test`: the lints and the tests, or just the tests that a filter picks.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;

use anyhow::{Result, ensure};

use super::{Checks, lint};
use crate::board::Config;
use crate::command::{Run, say};
use crate::suite::{Group, Inputs, Program, Tally};
use crate::workspace::{self, Workspace, cargo};
use crate::{files, firmware, setup};

const FIRMWARE: &str = "firmware";

/// A test program, and those of its tests that are to run.
type Job<'a> = (&'a Program, Vec<String>);

/// `filter` is `firmware`, a test file's name, or parts of tests' names between commas. Without one, the groups
/// that have passed with the same inputs are passed over, unless `all` is set.
pub fn main(filter: Option<&str>, all: bool) -> Result<()> {
    let workspace = Workspace::load()?;
    setup::install(&workspace)?;
    match filter {
        Some(FIRMWARE) => firmware_tests(&workspace, &Tally::default()),
        Some(filter) => filtered(filter),
        None => everything(&workspace, all),
    }
}

fn filtered(filter: &str) -> Result<()> {
    let programs = Program::build_all()?;
    let is_file = programs.iter().any(|program| program.target == filter);
    let mut jobs = jobs(&programs)?;
    for (program, tests) in &mut jobs {
        tests.retain(|test| match is_file {
            true => program.target == filter,
            false => filter.split(',').any(|word| test.contains(word)),
        });
    }
    jobs.retain(|(_, tests)| !tests.is_empty());
    ensure!(!jobs.is_empty(), "no test matches `{filter}`");
    let tally = Tally::default();
    let outcome = run(jobs.iter(), 1, &tally);
    tally.summarize(0);
    outcome
}

fn everything(workspace: &Workspace, all: bool) -> Result<()> {
    let mut checks = Checks::default();
    lint::lint(workspace, &mut checks);
    let programs = checks.get("building the tests", Program::build_all);
    let inputs = checks.get("building for the board", || {
        Config::default().build()?;
        Inputs::read(workspace)
    });
    let (Some(programs), Some(inputs)) = (programs, inputs) else {
        return checks.finish();
    };

    let mut jobs = jobs(&programs)?;
    let (mut due, mut unchanged) = (groups(&jobs), BTreeMap::new());
    for group in Vec::from_iter(due.keys().copied()) {
        if !all && inputs.has_passed(group)? {
            unchanged.extend(due.remove_entry(&group));
        }
    }
    for (program, tests) in &mut jobs {
        tests.retain(|test| Group::of(&program.name, test).is_none_or(|it| due.contains_key(&it)));
    }

    let tally = Tally::default();
    let firmware_passed = due.contains_key(&Group::Firmware)
        && checks.run("the firmware's logic", || firmware_tests(workspace, &tally));
    let on_boards = |wanted| {
        jobs.iter()
            .filter(move |job| job.0.boots_boards() == wanted)
    };
    // Two programs at once, as many of these tests mostly wait.
    checks.run("tests on the host", || run(on_boards(false), 2, &tally));
    checks.run("the examples in the API's documentation", || {
        cargo(&["test", "--quiet", "--workspace", "--doc", "--no-fail-fast"]).show()
    });
    checks.run("tests on the board", || run(on_boards(true), 1, &tally));
    checks.run("recording what has passed", || {
        let after = Inputs::read(workspace)?;
        due.iter().try_for_each(|(&group, tests)| {
            let passed = match group {
                Group::Firmware => firmware_passed,
                _ => (tests.iter()).all(|(program, test)| tally.passed(program, test)),
            };
            inputs.record(group, passed, &after)
        })
    });

    if !unchanged.is_empty() {
        say("--- passed over, as they have passed with the same inputs (--all runs them)");
    }
    for (name, covered) in unchanged.keys().map(|group| group.describe()) {
        say(&format!("{name:13} no change in its tests or in {covered}"));
    }
    tally.summarize(unchanged.values().map(Vec::len).sum());
    checks.finish()
}

fn jobs(programs: &[Program]) -> Result<Vec<Job<'_>>> {
    let job = |program| Ok((program, Program::tests(program, false)?));
    programs.iter().map(job).collect()
}

/// Each group's tests, as their programs' names and their own.
fn groups(jobs: &[Job]) -> BTreeMap<Group, Vec<(String, String)>> {
    let mut groups = BTreeMap::from([(Group::Firmware, Vec::new())]);
    for (program, tests) in jobs {
        for test in tests {
            if let Some(group) = Group::of(&program.name, test) {
                let members = groups.entry(group).or_default();
                members.push((program.name.clone(), test.clone()));
            }
        }
    }
    groups
}

/// Runs `at_once` programs at a time, and fails at the end if any has.
fn run<'a>(
    jobs: impl Iterator<Item = &'a Job<'a>> + Send,
    at_once: usize,
    tally: &Tally,
) -> Result<()> {
    let jobs = Mutex::new(jobs.filter(|(_, tests)| !tests.is_empty()));
    let next = || jobs.lock().expect("no thread panics with it").next();
    let work = || {
        let outcomes = std::iter::from_fn(next).map(|(program, tests)| {
            let mut command = program.timed(tests);
            // With more threads than boards, a test's time would include its wait for one.
            command.args(program.boots_boards().then_some("--test-threads=2"));
            tally.run(&program.name, command)
        });
        Vec::from_iter(outcomes.filter_map(|outcome| Some(format!("{:#}", outcome.err()?))))
    };
    let failures = thread::scope(|scope| {
        let workers = Vec::from_iter((0..at_once).map(|_| scope.spawn(work)));
        let failures = workers.into_iter().map(|worker| worker.join());
        Vec::from_iter(failures.flat_map(|failures| failures.expect("a worker panicked")))
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn firmware_tests(workspace: &Workspace, tally: &Tally) -> Result<()> {
    let (objects, abi) = (
        workspace.work("firmware-tests"),
        firmware::abi_header(workspace)?,
    );
    // `make` cannot tell that an older header has come back, and the build takes a moment.
    files::remove_dir(&objects)?;
    files::make_dir(&objects)?;
    let mut make = firmware::make(&workspace::path("firmware/tests"));
    make.args([
        format!("O={}", objects.display()),
        format!("ABI={}", abi.display()),
    ]);
    tally.run("firmware/tests", make)
}
