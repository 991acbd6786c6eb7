//! A board in the hands of one test.

use std::cell::{Cell, RefCell, RefMut};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use khv_abi::pages::{BLOCK_LOG, BLOCK_SIZE, LOG_SIZE};
use serde_json::Value;
use xtask::board::{Config, Layout, Machine, Stream};
use xtask::command::say;
use xtask::suite::withheld_daemons;

use crate::{Kind, QUICK_BOOT, Turn, must, pool, quote};

/// Generous, as emulation on a loaded machine is very slow.
const DEADLINE: Duration = Duration::from_secs(240);

/// What the lines of a kernel in trouble hold.
const WARNINGS: [&str; 6] = [
    "WARNING:",
    "BUG:",
    "Oops",
    "Call Trace:",
    "detected stall",
    "blocked for more than",
];

/// How a script ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// Its exit status, or 128 plus the signal that killed it.
    pub status: i32,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// A booted board. It belongs to one test, which holds only one at a time.
pub struct Board {
    machine: RefCell<Option<Machine>>,
    /// Set if later tests may have this board.
    shared_as: Option<Config>,
    deadline: Cell<Duration>,
    pub(crate) kind: Cell<Kind>,
    _turn: Turn,
}

impl Board {
    pub(crate) fn acquire(mut config: Config, shared: bool) -> Self {
        if config.debian.is_none() {
            config.append += &format!(" {QUICK_BOOT}");
        }
        let turn = Turn::take();
        let used = shared.then(|| pool::take(&config)).flatten();
        let machine = used.unwrap_or_else(|| must(config.boot()));
        let board = Self {
            machine: RefCell::new(Some(machine)),
            shared_as: shared.then_some(config),
            deadline: Cell::new(DEADLINE),
            kind: Cell::new(Kind::BareMetal),
            _turn: turn,
        };
        let withheld = withheld_daemons(&test_name()).join(" ");
        if !withheld.is_empty() {
            board.sh(&format!("cd /opt/khv/bin; chmod -x {withheld}"));
        }
        board
    }

    /// Does to a shared board what is done between two tests, and asserts that it is clean.
    #[track_caller]
    pub fn clean(&self) {
        let config = self.shared_as.as_ref().expect("the board is not shared");
        assert!(reset(&mut self.machine(), config));
        self.kind.set(Kind::BareMetal);
    }

    /// Makes this test's probes and sample guests of this kind. VM guests get a cluster of `memory`.
    #[track_caller]
    pub fn with_guests(self, kind: Kind, memory: &str) -> Self {
        if kind == Kind::Vm {
            self.sh(&format!("khv cluster create vms --memory {memory}"));
        }
        self.kind.set(kind);
        self
    }

    fn machine(&self) -> RefMut<'_, Machine> {
        RefMut::map(self.machine.borrow_mut(), |machine| {
            machine.as_mut().expect("taken only on drop")
        })
    }

    /// Sets how long each later script may take, instead of 240 seconds.
    pub fn set_deadline(&self, limit: Duration) {
        self.deadline.set(limit);
    }

    /// Runs a script in the root's `/work` under `set -e`, asserts that it succeeds, and returns
    /// its standard output. What it starts in the background runs until the test ends.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let Output {
            status,
            stdout,
            stderr,
        } = self.try_sh(&format!("set -e; {script}"));
        assert!(
            status == 0,
            "status {status} from:\n{script}\n--- stdout\n{stdout}--- stderr\n{stderr}"
        );
        stdout
    }

    /// Runs a script that may fail, without `set -e`. Panics only if it does not end.
    #[track_caller]
    pub fn try_sh(&self, script: &str) -> Output {
        must(run(&mut self.machine(), script, self.deadline.get()))
    }

    /// Like [`sh`](Self::sh), for a script that prints JSON.
    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        let text = self.sh(script);
        must(serde_json::from_str(&text).with_context(|| format!("not JSON: {text}")))
    }

    /// Waits until a piece of shell script succeeds. Scripts can call `await` themselves.
    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        self.sh(&format!("await {}", quote(condition)));
    }

    /// Starts a script and does not wait for it: for one that takes the root down.
    #[track_caller]
    pub fn spawn(&self, script: &str) {
        must(self.machine().spawn(script, &[]));
    }

    /// Replaces the root by kexec, and waits for the new one. The board needs `retain_initrd`.
    #[track_caller]
    pub fn kexec(&self) {
        self.spawn("kexec /usr/share/khv/Image");
        must(self.machine().await_new_root());
    }

    /// Runs a script that reboots the board, and waits until the root is back.
    #[track_caller]
    pub fn reboot(&self, script: &str) {
        self.monitor("set-action", serde_json::json!({ "reboot": "reset" }));
        self.spawn(script);
        must(self.machine().await_new_root());
    }

    /// Writes a file in the root. A relative path starts at `/work`.
    #[track_caller]
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        must(self.machine().write(path, contents.as_ref(), 0o644));
    }

    /// Copies a file or a folder of the host into `/work`.
    #[track_caller]
    pub fn copy_in(&self, path: impl AsRef<Path>) {
        must(self.machine().copy_in(path.as_ref()));
    }

    /// Where the control region and the pool are.
    pub fn layout(&self) -> Layout {
        self.machine().layout().clone()
    }

    /// Reads physical memory from outside, whatever state the root is in.
    #[track_caller]
    pub fn read_memory(&self, address: u64, length: usize) -> Vec<u8> {
        must(self.machine().read_memory(address, length))
    }

    /// A guest's log, read in that way. Once it is longer than its ring, its end comes first.
    pub fn read_log(&self, guest: u32) -> String {
        let block = self.layout().control.start + u64::from(guest - 1) * BLOCK_SIZE;
        let ring = self.read_memory(block + BLOCK_LOG, LOG_SIZE as usize);
        String::from_utf8_lossy(&ring).replace(['\0', '\r'], "")
    }

    /// Runs a command of QEMU's monitor (QMP), and returns its result.
    #[track_caller]
    pub fn monitor(&self, command: &str, arguments: Value) -> Value {
        must(self.machine().monitor(command, arguments))
    }

    /// What the firmware and the root's kernel have printed, down to warnings.
    pub fn serial_log(&self) -> String {
        self.machine().serial_log()
    }

    /// Asserts that the root's kernel has reported no warning, bug, oops or stall in this test.
    #[track_caller]
    pub fn assert_no_kernel_warning(&self) {
        let log = self.sh("dmesg");
        let warning = log
            .lines()
            .find(|line| WARNINGS.iter().any(|sign| line.contains(sign)));
        assert!(warning.is_none(), "the root's kernel logged {warning:?}");
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        let Some(mut machine) = self.machine.take() else {
            return;
        };
        if thread::panicking() {
            report(&mut machine);
        } else if let Some(config) = self.shared_as.take()
            // At once, as a guest that was left spinning would take a core from the other tests.
            && reset(&mut machine, &config)
        {
            pool::keep(config, machine);
        }
    }
}

/// The test harness names each thread after its test.
fn test_name() -> String {
    thread::current().name().unwrap_or_default().into()
}

fn run(machine: &mut Machine, script: &str, limit: Duration) -> Result<Output> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let status = machine.run(script, &[], Some(limit), |stream, text| match stream {
        Stream::Stdout => stdout.extend(text),
        Stream::Stderr => stderr.extend(text),
    });
    let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    let status = status.with_context(|| {
        format!("no status from:\n{script}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    })?;
    Ok(Output {
        status: status.into(),
        stdout,
        stderr,
    })
}

/// Undoes what a test did, and says whether the board is as good as new.
fn reset(machine: &mut Machine, config: &Config) -> bool {
    let (harts, warnings) = (config.harts, quote(&WARNINGS.join("|")));
    let script = format!(
        "harts={harts} warnings={warnings}\n{}",
        include_str!("reset.sh")
    );
    let outcome = run(machine, &script, Duration::from_secs(90));
    machine.take_background_output();
    let clean = matches!(outcome, Ok(Output { status: 0, .. }));
    if !clean {
        let test = test_name();
        say(&format!(
            "the shared board could not be cleaned after {test}: {outcome:?}"
        ));
    }
    clean
}

/// Prints what may explain a failure.
fn report(machine: &mut Machine) {
    let withheld = withheld_daemons(&test_name());
    if !withheld.is_empty() {
        eprintln!("--- this test may not run {withheld:?}: see xtask/src/suite/groups.rs");
    }
    if let Ok(output) = run(machine, include_str!("report.sh"), Duration::from_secs(20)) {
        eprintln!("{}", output.stdout);
    }
    eprintln!(
        "--- background processes\n{}",
        machine.take_background_output()
    );
    let log = machine.serial_log();
    // The firmware's banner ends with the boot hart's details.
    let after_banner = log
        .rsplit_once("\nBoot HART ")
        .and_then(|(_, rest)| rest.split_once('\n'));
    eprintln!(
        "--- serial log\n{}",
        after_banner.map_or(log.as_str(), |(_, rest)| rest)
    );
}
