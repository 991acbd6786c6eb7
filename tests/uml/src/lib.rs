//! Debian's User-Mode Linux, whose `virtio_uml` is a vhost-user frontend that shares no code with
//! QEMU's. It runs as an ordinary x86-64 process, and needs only `ptrace`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use khv_rig::{Daemon, Process, in_network_namespace};
use tempfile::TempDir;
use xtask::apt::Archive;
use xtask::{cache, files, image, workspace};

/// Debian 12's packages run on Debian 13 too.
const ARCHIVE: Archive = Archive {
    suite: "bookworm",
    architecture: "amd64",
};
const INIT: &str = include_str!("init.sh");
const MODULES: [&str; 4] = [
    "failover.ko",
    "net_failover.ko",
    "virtio_net.ko",
    "virtio_blk.ko",
];

/// The programs that a test runs.
pub struct Site {
    linux: PathBuf,
    programs: Vec<PathBuf>,
}

/// Runs a test in a network namespace of its own. Make this the whole of a `#[test]`.
pub fn isolated(test: impl FnOnce(&Site)) {
    // First, as both may need the network.
    let site = Site {
        linux: cache::entry("uml", (ARCHIVE, INIT, MODULES), unpack).expect("User-Mode Linux"),
        programs: workspace::programs_of_tests(&["host"]).expect("the daemons"),
    };
    in_network_namespace(|| test(&site));
}

/// Puts the kernel and its initial RAM disk into `entry`.
fn unpack(entry: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(entry)?;
    let [debian, tree] = ["debian", "tree"].map(|name| scratch.path().join(name));
    (ARCHIVE.open()?).unpack(&["user-mode-linux", "busybox-static"], &debian)?;
    files::copy(&debian.join("usr/bin/linux.uml"), &entry.join("linux"))?;

    let unpacked = files::walk(&debian)?;
    for name in MODULES {
        let module = unpacked.iter().find(|path| path.ends_with(name));
        let module = module.with_context(|| format!("user-mode-linux has no {name}"))?;
        files::copy(&debian.join(module), &tree.join("modules").join(name))?;
    }
    let (busybox, init) = (tree.join("bin/busybox"), tree.join("init"));
    files::copy(&debian.join("bin/busybox"), &busybox)?;
    files::write(&init, INIT)?;
    fs::set_permissions(init, busybox.metadata()?.permissions())?;
    files::write(&entry.join("initrd"), image::cpio(&tree)?)
}

impl Site {
    /// Starts one of KHV's daemons, and waits until it listens.
    pub fn daemon(&self, name: &str, flags: &[&str]) -> Daemon {
        let program = self.programs.iter().find(|path| path.ends_with(name));
        let program = program.and_then(|path| path.to_str()).expect("the daemon");
        Daemon::start(program, flags)
    }

    /// Boots with `daemon` as the virtio device of this `id`, runs `script` with `sh -e`, and powers
    /// off. The drivers are in /modules, for the script to load.
    pub fn boot(&self, daemon: &Daemon, id: u32, script: &str) -> Linux {
        let folder = tempfile::tempdir().expect("a temporary folder");
        self.write_initrd(folder.path(), script).expect("an initrd");
        let process = Process::spawn(
            // Its helpers are processes too. They end with the namespace, however the test ends.
            Command::new("unshare")
                .args(["--pid", "--kill-child", "timeout", "600"])
                .arg(self.linux.join("linux"))
                .args(["mem=128M", "initrd=initrd", "uml_dir=.", "quiet"])
                .args(["con=null", "con0=null,fd:1", "ssl=null"])
                .arg(format!(
                    "virtio_uml.device={}:{id}",
                    daemon.socket.display()
                ))
                // Its memory is a file there, which it must be allowed to execute.
                .env("TMPDIR", folder.path())
                .current_dir(&folder)
                .stdin(Stdio::null()),
        );
        Linux {
            process,
            _folder: folder,
        }
    }

    fn write_initrd(&self, folder: &Path, script: &str) -> Result<()> {
        let tree = folder.join("tree");
        files::write(&tree.join("script"), script)?;
        // Linux unpacks one archive after another.
        let base = files::read(&self.linux.join("initrd"))?;
        files::write(&folder.join("initrd"), [base, image::cpio(&tree)?].concat())
    }
}

/// A running guest. Dropping it kills it.
pub struct Linux {
    /// The kernel. Its output is the guest's console.
    pub process: Process,
    _folder: TempDir,
}

impl Linux {
    /// Waits for the power-off. The script must have succeeded, with no complaint from the kernel.
    #[track_caller]
    pub fn finish(mut self) {
        let status = self.process.wait();
        let console = self.process.output();
        assert!(console.contains("exit status 0"), "the script has failed");
        for complaint in ["WARNING", "virtio-uml", "error"] {
            assert!(!console.contains(complaint), "the kernel said {complaint}");
        }
        assert!(status.success(), "the kernel ended with {status}");
    }
}
