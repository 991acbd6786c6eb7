//! A booted board: running scripts in its root, and looking at it from outside.

use std::io::BufReader;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use khv_board_agent::{Kind, Message, receive, send};
use serde_json::{Value, json};

use super::qemu::Qemu;
use super::{Config, Layout, Parts};
use crate::command::quote;
use crate::files;
use crate::qmp::Qmp;

const BOOT_TIME: Duration = Duration::from_secs(300);
const COPY_TIME: Duration = Duration::from_secs(600);
/// The last line that Linux prints when it panics.
const PANIC: &str = "---[ end Kernel panic";

/// Where a script wrote something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Its standard output.
    Stdout,
    /// Its standard error.
    Stderr,
}

/// A running board. Dropping it switches it off.
pub struct Machine {
    qemu: Qemu,
    layout: Layout,
    messages: Receiver<Message>,
    monitor: Option<Qmp>,
    jobs: u32,
    background: Vec<u8>,
}

impl Machine {
    pub(super) fn boot(config: &Config, layout: Layout, parts: &Parts) -> Result<Self> {
        // Removed once QEMU has read it, so that nothing is left however we end.
        let dir = tempfile::Builder::new().prefix("khv-board-").tempdir()?;
        let qemu = Qemu::start(config, &layout, parts, dir.path())?;
        qemu.agent.set_write_timeout(Some(BOOT_TIME))?;
        let mut port = BufReader::new(qemu.agent.try_clone()?);
        let (sender, messages) = mpsc::channel();
        thread::spawn(move || {
            while receive(&mut port).is_ok_and(|message| sender.send(message).is_ok()) {}
        });
        let machine = Self {
            qemu,
            layout,
            messages,
            monitor: None,
            jobs: 0,
            background: Vec::new(),
        };
        machine
            .next_message(Some(Instant::now() + BOOT_TIME))
            .context("the board did not boot")?;
        Ok(machine)
    }

    /// Where the control region and the pool are.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Starts a shell script in the root's `/work`, and does not wait for it.
    pub fn spawn(&mut self, script: &str, input: &[u8]) -> Result<()> {
        self.jobs += 1;
        let input = input.chunks(1 << 20).map(|part| (Kind::Input, part));
        for (kind, data) in input.chain([(Kind::Run, script.as_bytes())]) {
            send(&self.qemu.agent, kind, self.jobs, data).map_err(|error| {
                self.failure(&format!("the root takes no more commands ({error})"))
            })?;
        }
        Ok(())
    }

    /// Waits until a new root has booted on the same board, as after a kexec.
    pub fn await_new_root(&mut self) -> Result<()> {
        let deadline = Some(Instant::now() + BOOT_TIME);
        loop {
            let Message { kind, data, .. } = self.next_message(deadline)?;
            match kind {
                Kind::Ready => return Ok(()),
                Kind::Stdout | Kind::Stderr => self.background.extend(data),
                _ => {}
            }
        }
    }

    /// Runs a shell script in the root's `/work`, hands its output to `sink` as it comes, and
    /// returns its exit status. What it starts in the background goes on running.
    pub fn run(
        &mut self,
        script: &str,
        input: &[u8],
        limit: Option<Duration>,
        mut sink: impl FnMut(Stream, &[u8]),
    ) -> Result<u8> {
        self.spawn(script, input)?;
        let deadline = limit.map(|limit| Instant::now() + limit);
        loop {
            let Message { kind, job, data } = self.next_message(deadline)?;
            match kind {
                Kind::Exit if job == self.jobs => return Ok(data[0]),
                Kind::Stdout if job == self.jobs => sink(Stream::Stdout, &data),
                Kind::Stderr if job == self.jobs => sink(Stream::Stderr, &data),
                Kind::Stdout | Kind::Stderr => self.background.extend(data),
                _ => {}
            }
        }
    }

    /// Writes a file in the root, making its folder. A relative path starts at `/work`.
    pub fn write(&mut self, path: &str, contents: &[u8], mode: u32) -> Result<()> {
        let script = format!(
            r#"f={}; mkdir -p -- "$(dirname -- "$f")" && cat >"$f" && chmod {mode:o} -- "$f""#,
            quote(path)
        );
        let mut errors = Vec::new();
        let status = self.run(&script, contents, Some(COPY_TIME), |_, text| {
            errors.extend(text)
        })?;
        ensure!(
            status == 0,
            "cannot write {path} in the root: {}",
            String::from_utf8_lossy(&errors)
        );
        Ok(())
    }

    /// Copies a file or a folder of the host into the root's `/work`.
    pub fn copy_in(&mut self, path: &Path) -> Result<()> {
        let path = std::path::absolute(path)?;
        let parent = path.parent().unwrap_or(&path);
        let mut paths = vec![path.clone()];
        if path.is_dir() {
            paths.extend(files::walk(&path)?.iter().map(|inner| path.join(inner)));
        }
        for file in paths.iter().filter(|file| !file.is_dir()) {
            let name = file.strip_prefix(parent)?.to_string_lossy();
            self.write(&name, &files::read(file)?, files::mode(file)?)?;
        }
        Ok(())
    }

    /// What the firmware and the root's kernel have printed, and QEMU itself.
    pub fn serial_log(&self) -> String {
        let log = self.qemu.log().unwrap_or_default();
        String::from_utf8_lossy(&log).replace('\r', "")
    }

    /// Takes what background processes printed after their scripts had ended.
    pub fn take_background_output(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.background)).into_owned()
    }

    /// Runs a command of QEMU's monitor (QMP), and returns its result.
    pub fn monitor(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let monitor = match &mut self.monitor {
            Some(monitor) => monitor,
            unused => {
                self.qemu.monitor.set_read_timeout(Some(BOOT_TIME))?;
                unused.insert(Qmp::new(self.qemu.monitor.try_clone()?)?)
            }
        };
        monitor.execute(command, arguments)
    }

    /// Reads physical memory. This works whatever state the root is in.
    pub fn read_memory(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new()?;
        self.monitor(
            "pmemsave",
            json!({ "val": address, "size": length, "filename": file.path() }),
        )?;
        files::read(file.path())
    }

    fn next_message(&self, deadline: Option<Instant>) -> Result<Message> {
        loop {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return Err(self.failure("the root did not finish in time"));
            }
            match self.messages.recv_timeout(Duration::from_millis(500)) {
                Ok(message) => return Ok(message),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(self
                        .failure("QEMU ended: it failed, or the board was reset or switched off"));
                }
                Err(RecvTimeoutError::Timeout) if self.serial_log().contains(PANIC) => {
                    return Err(self.failure("the root's kernel panicked"));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    fn failure(&self, what: &str) -> anyhow::Error {
        let log = self.serial_log();
        let lines = Vec::from_iter(log.lines());
        let tail = lines[lines.len().saturating_sub(60)..].join("\n");
        anyhow!("{what}. The serial log ends:\n{tail}")
    }
}
