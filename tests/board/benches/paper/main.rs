//! The paper's evaluation: the root, both kinds of guest and a KVM guest, on one board. See
//! `docs/performance.md`.

mod plot;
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
                results[index].1.extend(turn(contender, settings));
            }
        }
    }
    results
}

fn figures(
    results: &Results,
    name: &str,
    figure: impl Fn(&Run) -> Option<f64>,
) -> Vec<(&'static str, Vec<f64>)> {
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

fn variance(values: &[f64]) -> f64 {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    values.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (values.len() - 1) as f64
}

impl Report {
    /// Each contender is compared with the first.
    fn case(
        &mut self,
        (name, unit, plot): (&str, &str, Option<usize>),
        figures: Vec<(&'static str, Vec<f64>)>,
        targets: impl FnOnce(Case) -> Case,
    ) {
        let Some(&(first, _)) = figures.first() else {
            return;
        };
        if let Some(plot) = plot {
            let bars =
                (figures.iter()).map(|(name, values)| (*name, median(values.iter().copied())));
            self.plots[plot].push((format!("{name} ({unit})"), bars.collect()));
        }
        let mut case = self.bench.case(name, unit);
        for (contender, values) in &figures {
            case = case.measured(contender, values);
        }
        case = targets(case);
        (figures[1..].iter())
            .fold(case, |case, other| case.compare(other.0, first))
            .run();
    }

    /// A workload's own figure, and beside it the counts for each of its `units` of work.
    fn workload(
        &mut self,
        results: &Results,
        (name, unit): (&str, &str),
        (each, units): (&str, f64),
        targets: impl FnOnce(Case) -> Case,
    ) {
        let own = figures(results, name, |run| Some(run.values[0]));
        self.case((name, unit, Some(0)), own, |case| case);
        let count = |pick: fn(Counts) -> u64| {
            figures(results, name, |run| Some(pick(run.counts?) as f64 / units))
        };
        let title = format!("{name}: instructions");
        self.case(
            (&title, each, Some(1)),
            count(|it| it.instructions),
            targets,
        );
        let title = format!("{name}: traps and exits");
        self.case(
            (&title, each, None),
            count(|it| it.traps + it.exits),
            |case| case,
        );
    }

    fn workloads(&mut self, results: &Results, settings: &Settings) {
        let run = ("a run", 1.0);
        for name in ["hackbench", "ring"] {
            self.workload(results, (name, "s"), run, |case| {
                case.at_most(1.005, BARE, NATIVE).at_most(1.02, VM, NATIVE)
            });
            let mut times = figures(results, name, |run| Some(1000.0 * run.values[0]));
            (times.iter_mut()).for_each(|(_, values)| *values = vec![variance(values)]);
            let title = format!("{name}: variance");
            self.case((&title, "ms²", Some(0)), times, |case| {
                case.at_most(0.5, BARE, KVM)
            });
        }
        for name in ["cpu", "memory"] {
            self.workload(results, (name, "s"), run, |case| case);
        }
        let reads = ("a request", settings.number("reads"));
        self.workload(results, ("read", "s"), reads, |case| {
            case.at_most(0.5, BARE, KVM)
        });
        for (disk, share) in [("ram", 1.0), ("throttled", 8.0)] {
            for pattern in ["read", "write", "randread", "randwrite"] {
                let name = format!("fio-{disk}-{pattern}");
                let each = ("a request", settings.number("requests") / share);
                self.workload(results, (&name, "requests/s"), each, |case| case);
            }
        }
        for name in ["iperf3-send", "iperf3-receive"] {
            let each = ("a MiB", settings.number("transfer"));
            self.workload(results, (name, "Mbit/s"), each, |case| case);
        }
        for name in ["cyclictest-idle", "cyclictest-loaded"] {
            let each = ("a wake-up", settings.number("loops"));
            self.workload(results, (name, "mean µs"), each, |case| case);
            let worst = figures(results, name, |run| Some(run.values[1]));
            self.case((&format!("{name}: worst"), "µs", Some(0)), worst, |case| {
                case
            });
        }
    }

    /// With no polling, whose instructions grow with the emulator's speed.
    fn scaling(&mut self, settings: &Settings) {
        let usual = (settings.clone().with("parts", "read")).with("khv_poll", "off");
        let entries = [
            ("1 guest", BARE, usual.clone()),
            ("8 guests", BARE, usual.clone().with("guests", 8)),
            ("10 x disk", BARE, usual.clone().with("disk_size", 320)),
            ("10 x memory", BARE, usual.clone().with("memory", "2560M")),
            (KVM, KVM, usual.with("kvm_poll", ",poll-max-ns=0")),
        ];
        let reads = settings.number("reads");
        let each = |run: &Run| Some(run.counts?.instructions as f64 / reads);
        let figures = figures(&compete(&entries, 1), "read", each);
        let title = ("read, no polling: instructions", "a request", None);
        self.case(title, figures, |case| case.at_most(0.5, "1 guest", KVM));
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
        "runs",
        "laps",
        "steps",
        "mebibytes",
        "reads",
        "requests",
        "transfer",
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
    if !on_hardware() && report.bench.wants("scaling") {
        report.scaling(&settings);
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
