//! An image, and the daemons that serve it.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use khv_client::control;
use khv_daemon::Value;
use khv_rig::{Process, wait_until};
use nix::libc;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tempfile::TempDir;

use crate::driver::Driver;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_khv-blk");
pub const MIB: u64 = 1 << 20;
/// A site that has this file gives it to its daemons as the data file.
pub const DATA_FILE: &str = "data.img";

/// Each path that a request can take to storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Mmap,
    Uring,
    UringDirect,
    Sync,
    SyncDirect,
    Qcow2,
    Qcow2Direct,
    Qcow2Mmap,
}

impl Kind {
    pub const RAW: [Self; 5] = [
        Self::Mmap,
        Self::Uring,
        Self::UringDirect,
        Self::Sync,
        Self::SyncDirect,
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::RAW
            .into_iter()
            .chain([Self::Qcow2, Self::Qcow2Direct, Self::Qcow2Mmap])
    }

    pub fn is_qcow2(self) -> bool {
        !Self::RAW.contains(&self)
    }

    fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Mmap => &["--engine", "mmap"],
            Self::Uring => &["--engine", "io_uring"],
            Self::UringDirect => &["--engine", "io_uring", "--direct"],
            Self::Sync => &["--engine", "sync"],
            Self::SyncDirect => &["--engine", "sync", "--direct"],
            Self::Qcow2 => &["--format", "qcow2"],
            Self::Qcow2Direct => &["--format", "qcow2", "--direct"],
            Self::Qcow2Mmap => &["--format", "qcow2", "--engine", "mmap"],
        }
    }
}

/// A qcow2 image must pass `qemu-img check` when its site is dropped.
pub struct Site {
    pub kind: Kind,
    pub image: PathBuf,
    pub socket: PathBuf,
    pub folder: TempDir,
    _sockets: TempDir,
}

impl Site {
    /// A site whose image is yet to be made.
    pub fn bare(kind: Kind) -> Self {
        // Shown if the test fails.
        println!("{kind:?}");
        let parent = if matches!(kind, Kind::Mmap | Kind::Qcow2Mmap) {
            "/dev/shm"
        } else {
            env!("CARGO_TARGET_TMPDIR")
        };
        let (folder, sockets) = (TempDir::new_in(parent).unwrap(), TempDir::new().unwrap());
        Self {
            kind,
            image: folder.path().join("disk.img"),
            socket: sockets.path().join("blk.sock"),
            folder,
            _sockets: sockets,
        }
    }

    /// A disk of zeros, with no space allocated.
    pub fn empty(kind: Kind, size: u64) -> Self {
        let site = Self::bare(kind);
        match kind.is_qcow2() {
            true => site.run(&format!("qemu-img create -f qcow2 disk.img {size}")),
            false => File::create(&site.image).unwrap().set_len(size).unwrap(),
        }
        site
    }

    /// A disk that holds `bytes`. As qcow2, it is an empty overlay on them.
    pub fn holding(kind: Kind, bytes: &[u8]) -> Self {
        let site = Self::bare(kind);
        if kind.is_qcow2() {
            std::fs::write(site.path("base.img"), bytes).unwrap();
            site.run("qemu-img create -f qcow2 -b base.img -F raw disk.img");
        } else {
            std::fs::write(&site.image, bytes).unwrap();
        }
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs a shell script in the image's folder.
    pub fn try_run(&self, script: &str) -> Output {
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(&self.folder)
            .output()
            .unwrap()
    }

    pub fn run(&self, script: &str) {
        let output = self.try_run(script);
        assert!(output.status.success(), "{script}: {output:?}");
    }

    /// The disk's bytes, as QEMU reads them.
    pub fn contents(&self) -> Vec<u8> {
        if !self.kind.is_qcow2() {
            return std::fs::read(&self.image).unwrap();
        }
        self.run("qemu-img convert -U -f qcow2 -O raw disk.img flat.img");
        std::fs::read(self.path("flat.img")).unwrap()
    }

    /// Fails if `qemu-img check` finds an error, and returns whether it finds leaks. A killed
    /// daemon's io_uring keeps the image's lock for a moment.
    pub fn has_leaks(&self) -> bool {
        let mut last = None;
        wait_until("the image's lock", || {
            let output = last.insert(self.try_run("qemu-img check -f qcow2 disk.img"));
            !String::from_utf8_lossy(&output.stderr).contains("another process using")
        });
        let output = last.unwrap();
        assert!(matches!(output.status.code(), Some(0 | 3)), "{output:?}");
        !output.status.success()
    }

    /// Fails for errors, and for leaks that outlast the start of another daemon.
    pub fn check(&self) {
        if self.kind.is_qcow2() && self.has_leaks() {
            self.start(&[]).kill();
            assert!(!self.has_leaks());
        }
    }

    pub fn command(&self, flags: &[&str]) -> Command {
        self.command_at(&self.socket, flags)
    }

    pub fn command_at(&self, socket: &Path, flags: &[&str]) -> Command {
        let mut command = daemon(&self.image, socket);
        command.args(self.kind.flags()).args(flags);
        if self.kind.is_qcow2() {
            command.arg("--backing").arg(self.folder.path());
        }
        if self.path(DATA_FILE).exists() {
            command.arg("--data-file").arg(self.path(DATA_FILE));
        }
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Process {
        let mut daemon = Process::spawn(command);
        daemon.wait_for_socket(&self.socket);
        daemon
    }

    pub fn start(&self, flags: &[&str]) -> Process {
        self.spawn(&mut self.command(flags))
    }

    pub fn serve(&self, flags: &[&str]) -> (Process, Driver) {
        (self.start(flags), Driver::start(&self.socket))
    }

    /// One of the disk's own figures, from the control socket.
    pub fn stat(&self, name: &str) -> Value {
        control::stats(&self.socket).unwrap().device[name].take()
    }

    pub fn set(&self, name: &str, value: &str) -> Result<(), String> {
        control::set(&self.socket, &[(name, value)]).map_err(|error| error.to_string())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.image.exists() {
            self.check();
        }
    }
}

pub fn daemon(image: &Path, socket: &Path) -> Command {
    let mut command = Command::new(PROGRAM);
    command
        .arg("--disk")
        .arg(image)
        .arg("--socket-path")
        .arg(socket);
    command
}

/// Runs a daemon that must refuse to start, and checks that its message has all of `words`.
#[track_caller]
pub fn assert_refused(command: &mut Command, words: &[&str]) {
    let mut daemon = Process::spawn(command);
    assert_eq!(daemon.wait().code(), Some(1), "{}", daemon.output());
    assert_mentions(&daemon.output(), words);
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    assert!(
        words.iter().all(|word| text.contains(word)),
        "{words:?} are not all in: {text}"
    );
}

/// Makes the kernel fail one system call of the command.
pub fn failing(command: &mut Command, call: libc::c_long, errno: i32) -> &mut Command {
    let (rules, error) = (
        [(call, Vec::new())].into(),
        SeccompAction::Errno(errno as u32),
    );
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, error, architecture).unwrap();
    let program = BpfProgram::try_from(filter).unwrap();
    // SAFETY: this makes two system calls, and allocates only if they fail.
    unsafe {
        command.pre_exec(move || seccompiler::apply_filter(&program).map_err(std::io::Error::other))
    }
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
