//! Comparing contenders on a machine whose speed drifts.
//!
//! Each case runs its contenders in turn for several short rounds, starting with another one each
//! round, and reports medians and their ratios. A contender starts a fresh daemon every time.
//!
//! | variable | meaning | default |
//! |---|---|---|
//! | `KHV_BENCH_ROUNDS` | rounds of each case | 5 |
//! | `KHV_BENCH_SECONDS` | length of one run | 1 |
//! | `KHV_BENCH_FILTER` | only cases whose name contains one of these, separated by commas | all |
//! | `KHV_BENCH_CONTENDERS` | the same for contenders | all |
//! | `KHV_BENCH_BASELINE` | a folder with another build's daemons, which then compete too | none |
//! | `KHV_BENCH_OUT` | the folder for `NAME.json` | no JSON |
//!
//! ```no_run
//! use khv_rig::Process;
//! use khv_rig::bench::{self, Bench, Meter};
//! # fn drive(_: std::time::Duration) -> u64 { 0 }
//!
//! let run = |program: &str, duration| {
//!     let daemon = Process::spawn(bench::on_daemon_cpu(&mut std::process::Command::new(program)));
//!     let meter = Meter::start(&daemon);
//!     let requests = drive(duration);
//!     meter.finish(requests)
//! };
//! bench::pin_client();
//! let mut bench = Bench::new("blk");
//! bench
//!     .case("4K read, depth 32", "requests/s")
//!     .contender("ours", |duration| run("ours", duration))
//!     .contender("peer", |duration| run("peer", duration))
//!     .at_least(2.0, "ours", "peer")
//!     .run();
//! bench.finish();
//! ```

mod cpu;
mod report;
mod sample;

use std::cell::Cell;
use std::env;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

pub use cpu::{cpus, on_client_cpu, on_daemon_cpu, pin_client, pin_daemon};
use report::{CaseReport, Summary, Target};
pub use sample::{Meter, Sample, median};

const BASELINE: &str = "KHV_BENCH_BASELINE";

thread_local! {
    static BASELINES_TURN: Cell<bool> = const { Cell::new(false) };
}

/// The daemon to start in place of this build's `path`: itself, except in the baseline's runs.
pub fn program(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    match env::var_os(BASELINE).filter(|_| BASELINES_TURN.get()) {
        Some(folder) => Path::new(&folder).join(path.file_name().expect("a program")),
        None => path.into(),
    }
}

/// The value of an environment variable, which must be above zero.
pub fn knob<T: FromStr + PartialOrd + Default>(name: &str, default: T) -> T {
    let Ok(text) = env::var(name) else {
        return default;
    };
    let value = text
        .trim()
        .parse()
        .ok()
        .filter(|value| *value > T::default());
    value.unwrap_or_else(|| panic!("{name} is {text:?}; give a number above zero"))
}

/// Whether an environment variable that lists parts of names is unset, or has a part of this one.
pub fn selected(variable: &str, name: &str) -> bool {
    env::var(variable).map_or(true, |words| {
        words.split(',').any(|word| name.contains(word))
    })
}

/// One benchmark program: a series of cases.
pub struct Bench {
    name: String,
    rounds: usize,
    duration: Duration,
    cases: Vec<CaseReport>,
}

impl Bench {
    /// Reads the environment's settings.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            rounds: knob("KHV_BENCH_ROUNDS", 5),
            duration: Duration::from_secs_f64(knob("KHV_BENCH_SECONDS", 1.0)),
            cases: Vec::new(),
        }
    }

    /// Whether the filter lets a case run: ask before any costly preparation.
    pub fn wants(&self, case: &str) -> bool {
        selected("KHV_BENCH_FILTER", case)
    }

    /// Begins a case whose figures are in `unit`.
    pub fn case<'a>(&'a mut self, name: &str, unit: &str) -> Case<'a> {
        let report = CaseReport {
            name: name.into(),
            unit: unit.into(),
            ..CaseReport::default()
        };
        Case {
            bench: self,
            report,
            runs: Vec::new(),
        }
    }

    /// Writes the JSON. A missed target is reported, and is no failure: machines differ.
    pub fn finish(self) {
        assert!(
            !self.cases.is_empty(),
            "KHV_BENCH_FILTER matches no case of {}",
            self.name
        );
        let Some(folder) = env::var_os("KHV_BENCH_OUT") else {
            return;
        };
        let json = serde_json::json!({
            "name": self.name,
            "rounds": self.rounds,
            "seconds": self.duration.as_secs_f64(),
            "cases": self.cases.iter().map(CaseReport::json).collect::<Vec<_>>(),
        });
        let path = Path::new(&folder).join(format!("{}.json", self.name));
        std::fs::create_dir_all(&folder)
            .and_then(|()| std::fs::write(&path, format!("{json:#}\n")))
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }
}

type Run<'a> = Box<dyn FnMut(Duration) -> Sample + 'a>;

/// One workload, and those who compete at it.
#[must_use = "a case does nothing until it is run"]
pub struct Case<'a> {
    bench: &'a mut Bench,
    report: CaseReport,
    /// Each with its contender's index.
    runs: Vec<(usize, Run<'a>)>,
}

impl<'a> Case<'a> {
    /// Adds a contender: a function that measures one run of the given length.
    pub fn contender(mut self, name: &str, run: impl FnMut(Duration) -> Sample + 'a) -> Self {
        if selected("KHV_BENCH_CONTENDERS", name) {
            self.runs
                .push((self.report.contenders.len(), Box::new(run)));
        }
        self.measured(name, &[])
    }

    /// Adds a contender whose runs the caller has made, and interleaved.
    pub fn measured(mut self, name: &str, values: &[f64]) -> Self {
        if selected("KHV_BENCH_CONTENDERS", name) {
            self.report.contenders.push(Summary {
                name: name.into(),
                samples: values.iter().copied().map(Sample::new).collect(),
            });
        }
        self
    }

    /// The median of `ours` should be at least `ratio` times that of `peer`.
    pub fn at_least(self, ratio: f64, ours: &str, peer: &str) -> Self {
        self.target(ours, Some(peer), Some(ratio), None)
    }

    /// The median of `ours` should be at most `ratio` times that of `peer`.
    pub fn at_most(self, ratio: f64, ours: &str, peer: &str) -> Self {
        self.target(ours, Some(peer), None, Some(ratio))
    }

    /// The median of `ours` should be at most `limit`, in the case's unit.
    pub fn limit(self, limit: f64, ours: &str) -> Self {
        self.target(ours, None, None, Some(limit))
    }

    /// Reports the ratio of `ours` to `peer`, with no target.
    pub fn compare(self, ours: &str, peer: &str) -> Self {
        self.target(ours, Some(peer), None, None)
    }

    fn target(
        mut self,
        ours: &str,
        peer: Option<&str>,
        min: Option<f64>,
        max: Option<f64>,
    ) -> Self {
        let same = |other: &Target| other.ours == ours && other.peer.as_deref() == peer;
        if !self.report.targets.iter().any(same)
            && [Some(ours), peer]
                .into_iter()
                .flatten()
                .all(|name| selected("KHV_BENCH_CONTENDERS", name))
        {
            self.report.targets.push(Target {
                ours: ours.into(),
                peer: peer.map(Into::into),
                min,
                max,
            });
        }
        self
    }

    /// Runs the rounds and prints the case's table.
    pub fn run(mut self) {
        if !self.runs.is_empty() && !self.bench.wants(&self.report.name) {
            return;
        }
        if self.report.contenders.is_empty() {
            return;
        }
        // Each turn is a run, the contender that it counts for, and whether that is the baseline.
        let turns = self.runs.iter().enumerate();
        let mut turns = Vec::from_iter(turns.map(|(run, (who, _))| (run, *who, false)));
        if env::var_os(BASELINE).is_some() && !turns.is_empty() {
            let contenders = &mut self.report.contenders;
            let (ours, peer) = (contenders[0].name.clone(), "baseline".to_owned());
            turns.push((0, contenders.len(), true));
            contenders.push(Summary {
                name: peer.clone(),
                samples: Vec::new(),
            });
            self.report.targets.push(Target {
                ours,
                peer: Some(peer),
                min: None,
                max: None,
            });
        }
        let count = turns.len();
        for round in 0..self.bench.rounds {
            for index in (round..round + count).map(|turn| turn % count) {
                let (run, contender, baseline) = turns[index];
                BASELINES_TURN.set(baseline);
                let sample = (self.runs[run].1)(self.bench.duration);
                self.report.contenders[contender].samples.push(sample);
            }
        }
        BASELINES_TURN.set(false);
        println!("{}: {}", self.bench.name, self.report);
        self.bench.cases.push(self.report);
    }
}
