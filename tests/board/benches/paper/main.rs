//! The paper's evaluation: the root, both kinds of guest and a KVM guest, on one board. See
//! `docs/performance.md`.

mod plot;
mod profile;
mod run;
mod steps;

use std::path::Path;

use khv_board_tests::Counts;
use khv_rig::bench::{Bench, Case, knob, median, selected};

use self::run::{Run, Settings, on_hardware, turn};

const CONTENDERS: [&str; 4] = ["native", "bare metal", "VM", "KVM"];
const NATIVE: &str = CONTENDERS[0];
const BARE: &str = CONTENDERS[1];
const VM: &str = CONTENDERS[2];
const KVM: &str = CONTENDERS[3];

/// Every run of each contender.
type Results = Vec<(&'static str, Vec<Run>)>;

/// Each contender's figure in every run.
type Figures = Vec<(&'static str, Vec<f64>)>;

struct Report {
    bench: Bench,
    /// The panels of the times, and of the instructions.
    plots: [Vec<plot::Panel>; 2],
}

/// Takes turns, each round starting with another contender.
fn compete(entries: &[(&'static str, &str, Settings)], rounds: usize) -> Results {
    let mut results = Vec::from_iter(entries.iter().map(|entry| (entry.0, Vec::new())));
    for round in 0..rounds {
        for index in (0..entries.len()).map(|index| (index + round) % entries.len()) {
            let (name, contender, settings) = &entries[index];
            if selected("KHV_BENCH_CONTENDERS", name) {
                eprintln!("paper: {name}: {}", settings.get("parts"));
                results[index].1.extend(turn(contender, settings));
            }
        }
    }
    results
}

/// One round. With `KHV_BENCH_PROFILE` set, it prints the profile of each of KHV's guests.
fn compete_or_profile<const N: usize>(mut entries: [(&'static str, &str, Settings); N]) -> Results {
    for (_, contender, settings) in &mut entries {
        if std::env::var_os("KHV_BENCH_PROFILE").is_some() && [BARE, VM].contains(contender) {
            *settings = settings.clone().with("parts", "single symbols");
        }
    }
    compete(&entries, 1)
}

fn figures(results: &Results, name: &str, figure: impl Fn(&Run) -> Option<f64>) -> Figures {
    let of = |runs: &[Run]| {
        Vec::from_iter(
            runs.iter()
                .filter(|run| run.name == name)
                .filter_map(&figure),
        )
    };
    let all = results
        .iter()
        .map(|(contender, runs)| (*contender, of(runs)));
    all.filter(|(_, values)| !values.is_empty()).collect()
}

fn counted(results: &Results, name: &str, pick: fn(Counts) -> u64) -> Figures {
    figures(results, name, |run| Some(pick(run.counts?) as f64))
}

fn variance(values: &[f64]) -> f64 {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    values.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (values.len() - 1) as f64
}

impl Report {
    /// Each contender is compared with the first, unless that has nothing.
    fn case(
        &mut self,
        (name, unit): (&str, &str),
        figures: Figures,
        targets: impl FnOnce(Case) -> Case,
    ) {
        let medians =
            (figures.iter()).map(|(name, values)| (*name, median(values.iter().copied())));
        let medians = Vec::from_iter(medians);
        let Some(&(first, base)) = medians.first() else {
            return;
        };
        let mut case = self.bench.case(name, unit);
        for (contender, values) in &figures {
            case = case.measured(contender, values);
        }
        let others = medians[1..].iter().filter(|_| base > 0.0);
        others
            .fold(targets(case), |case, other| case.compare(other.0, first))
            .run();
        if !name.contains("traps") {
            let plot = usize::from(name.contains("instructions"));
            self.plots[plot].push((format!("{name} ({unit})"), medians));
        }
    }

    /// A workload's own figure, and beside it the counts for each of a run's `units` of work.
    fn workload(
        &mut self,
        results: &Results,
        (name, unit): (&str, &str),
        each: &str,
        units: impl Fn(&Run) -> f64,
    ) {
        let own = figures(results, name, |run| Some(run.values[0]));
        self.case((name, unit), own, |case| case);
        let count = |pick: fn(Counts) -> u64| {
            figures(results, name, |run| {
                Some(pick(run.counts?) as f64 / units(run))
            })
        };
        let title = format!("{name}: instructions");
        self.case((&title, each), count(|it| it.instructions), |case| case);
        let title = format!("{name}: traps and exits");
        self.case((&title, each), count(|it| it.traps + it.exits), |case| case);
    }

    fn workloads(&mut self, results: &Results, settings: &Settings) {
        for name in ["hackbench", "ring", "cpu", "memory"] {
            self.workload(results, (name, "s"), "a run", |_| 1.0);
        }
        for name in ["hackbench", "ring"] {
            let mut times = figures(results, name, |run| Some(1000.0 * run.values[0]));
            (times.iter_mut()).for_each(|(_, values)| *values = vec![variance(values)]);
            let title = format!("{name}: variance");
            self.case((&title, "ms²"), times, |case| case.at_most(0.5, BARE, KVM));
        }
        self.workload(results, ("read", "s"), "a request", |_| {
            settings.number("reads")
        });
        for (disk, share) in [("ram", 1.0), ("throttled", 8.0)] {
            for pattern in ["read", "write", "randread", "randwrite"] {
                let name = format!("fio-{disk}-{pattern}");
                let requests = |_: &Run| settings.number("requests") / share;
                self.workload(results, (&name, "requests/s"), "a request", requests);
            }
        }
        for name in ["iperf3-send", "iperf3-receive"] {
            self.workload(results, (name, "MiB/s"), "a MiB", |run| run.values[1]);
        }
        for name in ["cyclictest-idle", "cyclictest-loaded"] {
            self.workload(results, (name, "mean µs"), "a wake-up", |_| {
                settings.number("loops")
            });
            let worst = figures(results, name, |run| Some(run.values[1]));
            self.case((&format!("{name}: worst"), "µs"), worst, |case| case);
        }
    }

    /// Tasks run first in, first out, and so in one order.
    fn exact(&mut self, settings: &Settings) {
        let exact = (settings.clone().quiet())
            .with("policy", "khv-work fifo")
            .with("hackbench", settings.get("counted_hackbench"));
        let usual = exact.with("parts", "switch").with("runs", 5);
        let results = compete(&CONTENDERS.map(|name| (name, name, usual.clone())), 1);
        for name in ["hackbench", "ring"] {
            let title = format!("exact, {name}: instructions");
            self.case(
                (&title, "a run"),
                counted(&results, name, |it| it.instructions),
                |case| case.at_most(1.005, BARE, NATIVE).at_most(1.02, VM, NATIVE),
            );
        }

        let small = settings.clone().single_reads().with("memory", "256M");
        let entries = [
            ("1 guest", BARE, small.clone()),
            ("8 guests", BARE, small.clone().with("guests", 8)),
            ("10 x disk", BARE, small.clone().with("disk_size", 320)),
            ("10 x memory", BARE, small.with("memory", "2560M")),
        ];
        let instructions = counted(&compete(&entries, 1), "read", |it| it.instructions);
        let title = ("exact, scaling: instructions", "a request");
        self.case(title, instructions, |case| case);
    }

    /// One read at depth 1, by each way that an interrupt can take.
    fn path(&mut self, settings: &Settings) {
        let wired = settings.clone().single_reads();
        let tuned = |it: &Settings| it.clone().with("priority", 1).with("scheduler", "none");
        let imsic = wired.clone().with("interrupts", "imsic");
        let results = compete_or_profile([
            ("bare metal with PLIC", BARE, wired.clone()),
            ("tuned with PLIC", BARE, tuned(&wired)),
            ("bare metal with IMSICs", BARE, imsic.clone()),
            ("tuned with IMSICs", BARE, tuned(&imsic)),
            ("VM with PLIC", VM, wired.clone()),
            ("VM with IMSICs", VM, imsic.clone()),
            ("KVM with PLIC", KVM, wired),
            ("KVM with IMSICs", KVM, imsic.clone()),
        ]);
        self.single_reads("path", &results, |case| case);

        let results = compete_or_profile([
            ("native NVMe", NATIVE, imsic.clone().on_nvme()),
            ("owned NVMe", BARE, imsic.clone().on_nvme()),
        ]);
        self.single_reads("path, NVMe", &results, |case| {
            case.at_most(1.02, "owned NVMe", "native NVMe")
        });

        // Its instructions would only say how long the daemon has spun. A rare trap shows in a mean.
        let polled = (imsic.with("khv_poll", "always").with("parts", "read")).with("sleepers", 0);
        let results = compete(&[("polling with IMSICs", BARE, polled)], 1);
        let traps = figures(&results, "read", |run| {
            Some(run.counts?.traps as f64 / settings.number("reads"))
        });
        self.case(("path, polling: traps", "a request"), traps, |case| {
            case.limit(0.1, "polling with IMSICs")
        });
    }

    fn single_reads(&mut self, name: &str, results: &Results, targets: impl FnOnce(Case) -> Case) {
        let instructions = counted(results, "read", |it| it.instructions);
        let title = format!("{name}: instructions");
        self.case((&title, "a request"), instructions, targets);
        let traps = counted(results, "read", |it| it.traps + it.exits);
        let title = format!("{name}: traps and exits");
        self.case((&title, "a request"), traps, |case| case);
    }
}

fn main() {
    let quick = std::env::args().any(|word| word == "--quick");
    let settings = Settings::new(quick).with("harts", knob("KHV_BENCH_HARTS", 1u32));
    let rounds = knob("KHV_BENCH_ROUNDS", if quick { 2 } else { 5 });
    let place = match on_hardware() {
        true => "On hardware",
        false => "Under emulation: times are not those of hardware",
    };
    println!("{place}. {rounds} boots of each contender, and in each:");
    for name in [
        "hackbench",
        "counted_hackbench",
        "runs",
        "laps",
        "steps",
        "mebibytes",
        "reads",
        "requests",
        "seconds",
        "loops",
    ] {
        println!("  {name} = {}", settings.get(name));
    }

    let mut report = Report {
        bench: Bench::new("paper"),
        plots: Default::default(),
    };
    if report.bench.wants("workloads") {
        let entries = CONTENDERS.map(|name| (name, name, settings.clone()));
        report.workloads(&compete(&entries, rounds), &settings);
    }
    // The rest only counts.
    run::forgo_preemption();
    if !on_hardware() && report.bench.wants("exact") {
        report.exact(&settings);
    }
    if !on_hardware() && report.bench.wants("path") {
        report.path(&settings);
    }
    if !on_hardware() && report.bench.wants("steps") {
        steps::run(&mut report.bench);
    }
    report.bench.finish();
    if let Some(out) = std::env::var_os("KHV_BENCH_OUT") {
        for (name, panels) in ["times", "instructions"].iter().zip(&report.plots) {
            if !panels.is_empty() {
                let path = Path::new(&out).join(format!("paper-{name}.svg"));
                plot::write(&path, place, panels).unwrap();
            }
        }
    }
}
