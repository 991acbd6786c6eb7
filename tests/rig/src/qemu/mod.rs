//! A real Linux guest in a real QEMU, emulated so that it runs anywhere.
//!
//! The guest is Debian's x86 cloud kernel with busybox and the virtio drivers. It takes shell
//! scripts on its second serial port; the first is the kernel's console, shown when a test fails.
//!
//! ```no_run
//! use khv_rig::Qemu;
//!
//! let mut guest = Qemu::new()
//!     .vhost_user("disk", "blk.sock")
//!     .device("vhost-user-blk-pci,chardev=disk")
//!     .program("fio")
//!     .boot();
//! assert_eq!(guest.run("cat /sys/block/vda/size"), "2048\n");
//! ```

mod image;

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use xtask::qmp::Qmp;

use crate::{DEADLINE, Process};

/// A boot or a script can take this long under emulation on a busy machine.
const PATIENCE: Duration = DEADLINE.saturating_mul(3);

/// A machine to boot: q35 with one CPU, 384 MiB of shared memory and no devices.
#[derive(Clone, Debug)]
pub struct Qemu {
    cpus: u32,
    args: Vec<OsString>,
    programs: Vec<PathBuf>,
}

impl Default for Qemu {
    fn default() -> Self {
        Self::new()
    }
}

/// A path as the value of a QEMU option, in which a comma is doubled.
fn option(path: &Path) -> String {
    path.to_str().expect("a path in UTF-8").replace(',', ",,")
}

impl Qemu {
    /// The bare machine.
    pub fn new() -> Self {
        Self {
            cpus: 1,
            args: Vec::new(),
            programs: Vec::new(),
        }
    }

    /// Downloads the guest, unless it is cached. A test that leaves the network calls this first.
    pub fn fetch() {
        image::fetch().expect("the guest image");
    }

    /// Sets the number of CPUs.
    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    /// Appends any arguments to QEMU's command line.
    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Adds `-device DEVICE`.
    pub fn device(self, device: &str) -> Self {
        self.args(["-device", device])
    }

    /// Adds the chardev `id`, which connects to `socket`, and again whenever the backend restarts.
    pub fn vhost_user(self, id: &str, socket: impl AsRef<Path>) -> Self {
        let path = option(socket.as_ref());
        self.args([
            "-chardev",
            &format!("socket,id={id},path={path},reconnect-ms=100"),
        ])
    }

    /// Puts one of the host's programs, such as `fio`, `socat` or a path, on the guest's PATH,
    /// with the libraries that it needs.
    pub fn program(mut self, program: impl Into<PathBuf>) -> Self {
        self.programs.push(program.into());
        self
    }

    /// Boots, and returns when the drivers are loaded.
    #[track_caller]
    pub fn boot(&self) -> Guest {
        let mut guest = self.launch(&[]);
        guest.wait_for_boot();
        guest
    }

    fn launch(&self, extra: &[&str]) -> Guest {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let (kernel, initrd) =
            image::prepare(folder.path(), &self.programs).expect("the guest image");
        let [shell, qmp] = ["shell", "qmp"].map(|name| folder.path().join(name));
        let mut process = Process::spawn(
            Command::new("qemu-system-x86_64")
                .args(["-nodefaults", "-no-user-config", "-display", "none"])
                .args([
                    "-accel",
                    "tcg,tb-size=128",
                    "-machine",
                    "q35,memory-backend=mem,sata=off",
                ])
                .args(["-object", "memory-backend-memfd,id=mem,size=384M,share=on"])
                .args(["-smp", &self.cpus.to_string()])
                .args([
                    OsStr::new("-kernel"),
                    kernel.as_ref(),
                    "-initrd".as_ref(),
                    initrd.as_ref(),
                ])
                .args(["-append", image::COMMAND_LINE])
                .args(["-serial", "stdio", "-serial", "chardev:shell"])
                .args([
                    "-chardev",
                    &format!("socket,id=shell,path={},server=on", option(&shell)),
                ])
                .args(["-qmp", &format!("unix:{},server=on,wait=off", option(&qmp))])
                .args(&self.args)
                .args(extra)
                .stdin(std::process::Stdio::null()),
        );
        let [shell, qmp] = [shell, qmp].map(|path| {
            let socket = process.wait_for("QEMU to listen", |_| UnixStream::connect(&path).ok());
            socket
                .set_read_timeout(Some(PATIENCE))
                .expect("set a time-out");
            socket
        });
        Guest {
            qmp: Qmp::new(qmp).expect("QEMU's monitor"),
            shell: BufReader::new(shell),
            process,
            folder,
        }
    }
}

/// A running guest. Dropping it kills its QEMU.
pub struct Guest {
    /// QEMU. Its output includes the guest kernel's warnings.
    pub process: Process,
    shell: BufReader<UnixStream>,
    qmp: Qmp,
    folder: TempDir,
}

impl Guest {
    #[track_caller]
    fn line(&mut self) -> String {
        let mut line = String::new();
        match self.shell.read_line(&mut line) {
            Ok(0) => panic!("QEMU has exited"),
            Ok(_) => line.trim().into(),
            Err(error) => panic!("the guest has not answered in {PATIENCE:?}: {error}"),
        }
    }

    #[track_caller]
    fn wait_for_boot(&mut self) {
        while !self.line().ends_with("ready") {}
    }

    /// Runs a script with `sh -e` and returns what it printed. Panics if it fails.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        let (status, output) = self.try_run(script);
        assert!(
            status == 0,
            "in the guest, `{script}` gave status {status}:\n{output}"
        );
        output
    }

    /// Runs a script, and returns its status and what it printed.
    ///
    /// What it starts with `&` goes on running, also through a migration.
    #[track_caller]
    pub fn try_run(&mut self, script: &str) -> (i32, String) {
        self.start(script);
        self.finish()
    }

    /// Starts a script, so that the test can act meanwhile. [`Guest::finish`] must follow.
    pub fn start(&mut self, script: &str) {
        let request = format!("{}\n{script}", script.len());
        self.shell
            .get_mut()
            .write_all(request.as_bytes())
            .expect("QEMU is running");
    }

    /// Waits for the started script, and returns its status and what it printed.
    #[track_caller]
    pub fn finish(&mut self) -> (i32, String) {
        let header = self.line();
        let parse = |(status, len): (&str, &str)| Some((status.parse().ok()?, len.parse().ok()?));
        let (status, len) = header
            .split_once(' ')
            .and_then(parse)
            .unwrap_or_else(|| panic!("the guest said {header:?}"));
        let mut output = vec![0; len];
        self.shell
            .read_exact(&mut output)
            .expect("the script's output");
        (status, String::from_utf8_lossy(&output).into_owned())
    }

    /// Runs a QMP command and returns its result. Panics if QEMU refuses it.
    #[track_caller]
    pub fn qmp(&mut self, command: &str, arguments: Value) -> Value {
        self.qmp
            .execute(command, arguments)
            .expect("QEMU's monitor")
    }

    /// Resets the machine with no warning to the guest, and waits until it has booted again.
    #[track_caller]
    pub fn reset(&mut self) {
        self.qmp("system_reset", json!({}));
        self.wait_for_boot();
    }

    /// Powers off from inside, and waits until QEMU has exited.
    #[track_caller]
    pub fn power_off(mut self) {
        self.start("poweroff -f");
        let status = self.process.wait();
        assert!(status.success(), "QEMU ended with {status}");
    }

    /// Migrates the live guest to a new QEMU with the same devices, and ends the old one.
    /// No script may be between [`Guest::start`] and [`Guest::finish`]: use `&`.
    #[track_caller]
    pub fn migrate(mut self, to: &Qemu) -> Self {
        let mut target = to.launch(&["-incoming", "defer"]);
        let uri = json!({ "uri": format!("unix:{}/migration", target.folder.path().display()) });
        target.qmp("migrate-incoming", uri.clone());
        self.qmp("migrate", uri);
        self.process.wait_for("the migration to complete", |_| {
            let progress = self.qmp.execute("query-migrate", json!({}));
            let progress = progress.expect("QEMU's monitor");
            assert!(
                progress["status"] != "failed",
                "the migration failed: {progress}"
            );
            (progress["status"] == "completed").then_some(())
        });
        drop(self);
        target.process.wait_for("the guest to resume", |_| {
            let status = target.qmp.execute("query-status", json!({}));
            (status.expect("QEMU's monitor")["running"] == true).then_some(())
        });
        target
    }
}
