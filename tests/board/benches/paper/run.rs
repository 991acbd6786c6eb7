//! One contender's turn: a fresh boot, its workloads, and what they measured.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use khv_board_tests::{Board, Counter, Counts, quote};

use crate::profile;

/// A command that runs its standard input as a script in a real board's root, such as `ssh board sh`.
const ROOT: &str = "KHV_BENCH_ROOT";
/// A disk of that board, whose contents may be destroyed.
const DISK: &str = "KHV_BENCH_DISK";
/// About what a good SD card does.
const THROTTLED: &str = "if=none,id=slow,driver=null-co,read-zeroes=on,size=64M,\
                         throttling.iops-total=500,throttling.bps-total=20971520";
const NVME: [&str; 4] = [
    "-drive",
    "if=none,id=nvme,driver=null-co,read-zeroes=on,size=64M",
    "-device",
    "nvme,serial=1,drive=nvme,addr=9",
];

/// The variables of `root.sh` and `work.sh`.
#[derive(Clone)]
pub struct Settings(Vec<(&'static str, String)>);

impl Settings {
    pub fn new(quick: bool) -> Self {
        let both = [
            ("guests", "1", ""),
            // Below 512 MiB, Linux turns its huge pages off.
            ("memory", "640M", ""),
            ("slowed", "1", ""),
            ("disk_size", "32", ""),
            ("khv_poll", "100us", ""),
            ("kvm_poll", "", ""),
            ("policy", "", ""),
            ("nvme", "", ""),
            ("sleepers", "0", ""),
            ("priority", "", ""),
            ("scheduler", "", ""),
            ("interrupts", "wired", ""),
            ("parts", "switch compute read fio iperf3 cyclictest", ""),
            (
                "hackbench",
                "-s 512 -l 200 -g 15 -f 25 -p",
                "-s 512 -l 10 -g 1 -f 10 -p",
            ),
            // Long enough that starting the processes, which varies, hardly counts.
            (
                "counted_hackbench",
                "-s 512 -l 200 -g 15 -f 25 -p",
                "-s 512 -l 300 -g 1 -f 10 -p",
            ),
            ("runs", "10", "25"),
            ("laps", "5000", "100"),
            ("steps", "1000000000", "20000000"),
            ("mebibytes", "128", "32"),
            ("reads", "5000", "300"),
            ("requests", "8000", "1600"),
            ("seconds", "10", "2"),
            ("loops", "60000", "2000"),
        ];
        let pick = |(name, full, short): (_, &str, &str)| {
            (
                name,
                if quick && !short.is_empty() {
                    short
                } else {
                    full
                }
                .into(),
            )
        };
        Self(both.map(pick).into())
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.0.retain(|(other, _)| *other != name);
        self.0.push((name, value.to_string()));
        self
    }

    /// Timer ticks and polling add instructions as the emulator slows down. So here nobody polls,
    /// and the board is told that its clock is 16 times as fast as it is: ticks are then about as
    /// many instructions apart as on hardware.
    pub fn quiet(self) -> Self {
        (self.with("slowed", 16).with("khv_poll", "off")).with("kvm_poll", ",poll-max-ns=0")
    }

    /// Reads that are counted one by one. If the host holds a hart up, the other's answer may come
    /// before it has gone to sleep, which saves it thousands of instructions. So only those reads
    /// count in which the guest's hart and the root's both slept.
    pub fn single_reads(self) -> Self {
        self.quiet().with("parts", "single").with("sleepers", 2)
    }

    /// Has them go to an NVMe disk that the contender drives itself, with no other hart's help.
    /// Linux would give it a scheduler only in the guest, which has one CPU and so one queue.
    pub fn on_nvme(self) -> Self {
        (self.with("nvme", "0000:00:09.0").with("sleepers", 1)).with("scheduler", "none")
    }

    pub fn admits(&self, counts: &Counts) -> bool {
        counts.sleeps as f64 >= self.number("sleepers")
    }

    pub fn get(&self, name: &str) -> &str {
        &self.0.iter().find(|it| it.0 == name).expect(name).1
    }

    pub fn number(&self, name: &str) -> f64 {
        self.get(name).trim_end_matches('M').parse().expect(name)
    }

    fn before(&self, script: &str) -> String {
        let lines = self
            .0
            .iter()
            .map(|(name, value)| format!("{name}={}\n", quote(value)));
        lines.collect::<String>() + script
    }
}

/// One run of one workload. Only the emulated board has counts.
pub struct Run {
    pub name: String,
    pub values: Vec<f64>,
    pub counts: Option<Counts>,
}

/// Has the host, from now on, let a hart's thread run on when it wakes another on the same core.
pub fn forgo_preemption() {
    let priority = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call only reads the structure. The boards inherit the policy.
    let result = unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &priority) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

pub fn on_hardware() -> bool {
    std::env::var_os(ROOT).is_some()
}

fn script(contender: &str, settings: &Settings, slow_disk: &str) -> String {
    let work = quote(&settings.before(include_str!("work.sh")));
    let settings = (settings.clone().with("contender", contender)).with("slow_disk", slow_disk);
    let root = settings.before(include_str!("root.sh"));
    let enter = r#"folder=$(mktemp -d -p /var/tmp) && cd "$folder" || exit"#;
    format!("{enter}; printf %s {work} >work.sh\n{root}")
}

fn emulated(contender: &str, settings: &Settings) -> (String, Vec<Counts>) {
    let profiled = settings.get("parts").contains("symbols");
    let counter = match profiled {
        true => Counter::with_profile(),
        false => Counter::new(),
    };
    let harts = settings.number("harts") + settings.number("guests");
    let memory = settings.number("memory") as u64;
    // A root has half of a small board, but for the control region, and 1 GiB of a large one.
    let memory = match contender {
        "native" => 2 * (memory + 20),
        _ => 1024 + (memory + 256).max(1024),
    };
    let timebase = 10_000_000 * settings.number("slowed") as u32;
    let clock = format!("&{{/cpus}} {{ timebase-frequency = <{timebase}>; }};");
    let board = match settings.get("interrupts") {
        "imsic" => Board::builder().imsics(),
        _ => Board::builder(),
    };
    let board = match settings.get("nvme") {
        "" => board,
        _ => board.qemu_args(&NVME),
    };
    let board = (counter.watch(board.harts(harts as u32)))
        .memory(&format!("{memory}M"))
        // Without it KVM offers no counters, and its guest cannot read the time in user mode.
        .cpu("rv64,sscofpmf=true")
        .packages(&["qemu-system-riscv"])
        .device_tree(&clock)
        .qemu_args(&[
            "-drive",
            THROTTLED,
            "-device",
            "virtio-blk-pci,drive=slow,addr=8",
        ])
        .boot();
    board.set_deadline(Duration::from_secs(24 * 60 * 60));
    let output = board.sh(&script(contender, settings, "/dev/vdc"));
    let counts = counter.take();
    if profiled {
        let all = counter.blocks().into_iter().zip(&counts);
        let mut reads = Vec::from_iter(all.filter(|it| settings.admits(it.1)));
        // The fifth around the median, which leaves out the reads with a timer's tick.
        reads.sort_by_key(|it| it.1.instructions);
        let middle = reads.drain(reads.len() * 2 / 5..reads.len() * 3 / 5);
        let reads = Vec::from_iter(middle.map(|it| it.0));
        let [guest, root] = ["cat /tmp/guest-symbols", "cat /proc/kallsyms"].map(|it| board.sh(it));
        profile::print(&reads, &guest, &root);
    }
    (output, counts)
}

fn real(contender: &str, settings: &Settings) -> String {
    let variable = |name| std::env::var(name).unwrap_or_else(|_| panic!("set {ROOT} and {DISK}"));
    let mut shell = Command::new("sh");
    shell.args(["-c", &variable(ROOT)]);
    let mut shell = (shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()).unwrap();
    // As an argument, so that no command of the script reads the rest of it.
    let script = quote(&script(contender, settings, &variable(DISK)));
    writeln!(shell.stdin.take().unwrap(), "sh -c {script}").unwrap();
    String::from_utf8_lossy(&shell.wait_with_output().unwrap().stdout).into()
}

pub fn turn(contender: &str, settings: &Settings) -> Vec<Run> {
    let (output, counts) = match on_hardware() {
        true => (real(contender, settings), Vec::new()),
        false => emulated(contender, settings),
    };
    let finished = contender == "native" || output.contains("khv.run: exit status 0");
    let lines = output.lines().filter_map(|line| line.strip_prefix("run "));
    let mut runs = Vec::from_iter(lines.enumerate().map(|(index, line)| {
        let mut words = line.split_whitespace();
        Run {
            name: words.next().unwrap().into(),
            values: words.map(|word| word.parse().expect(line)).collect(),
            counts: counts.get(index).copied(),
        }
    }));
    let matched = on_hardware() || runs.len() == counts.len();
    assert!(
        finished && matched && !runs.is_empty(),
        "{} counts for:\n{output}",
        counts.len()
    );
    let all = runs.len();
    runs.retain(|run| run.counts.is_none_or(|it| settings.admits(&it)));
    let left = runs.len();
    assert!(
        2 * left > all,
        "the harts slept in only {left} of {all} runs: the host is too busy"
    );
    runs
}
