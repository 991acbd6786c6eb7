//! The daemons, the images and the workloads that the cases share.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use khv_rig::Process;
use khv_rig::bench::{self, Meter, Sample};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tempfile::{NamedTempFile, TempDir};

use crate::client::{Client, Order, Workload};

pub const OURS: &str = "khv-blk";
pub const PEER: &str = "qemu-storage-daemon";

const IMAGE_MIB: usize = 1024;
pub const WARM_UP: Duration = Duration::from_millis(300);
pub const DISK: &str = env!("CARGO_TARGET_TMPDIR");

/// A fresh daemon on the daemon's CPU.
pub struct Server {
    pub process: Process,
    pub socket: PathBuf,
    _folder: TempDir,
}

impl Server {
    pub fn start(command: impl FnOnce(&str) -> Command) -> Self {
        let folder = TempDir::new().unwrap();
        let socket = folder.path().join("blk.sock");
        let mut process =
            Process::spawn(bench::on_daemon_cpu(&mut command(socket.to_str().unwrap())));
        process.wait_for_socket(&socket);
        Self {
            process,
            socket,
            _folder: folder,
        }
    }

    pub fn ours(image: &Path, flags: &[&str]) -> Self {
        Self::start(|socket| {
            let mut command = Command::new(bench::program(env!("CARGO_BIN_EXE_khv-blk")));
            command
                .arg("--disk")
                .arg(image)
                .args(["--socket-path", socket])
                .args(flags);
            command
        })
    }

    /// These settings are its fastest on tmpfs too.
    pub fn peer(image: &Path) -> Self {
        Self::peer_with(image, "driver=file,")
    }

    /// `driver` has the options of the disk's node, up to the prefix for those of its file.
    pub fn peer_with(image: &Path, driver: &str) -> Self {
        let file = driver.rsplit(',').next().unwrap();
        Self::start(|socket| {
            let image = image.to_str().unwrap().replace(',', ",,");
            let mut command = Command::new(PEER);
            command.args(["--object", "iothread,id=io", "--blockdev"]);
            command.arg(format!(
                "{driver}filename={image},{file}aio=native,{file}cache.direct=on,node-name=d"
            ));
            command.arg("--export").arg(format!(
                "type=vhost-user-blk,id=e,node-name=d,iothread=io,writable=on,addr.type=unix,addr.path={socket}"
            ));
            command
        })
    }

    pub fn measure(mut self, workload: Workload, duration: Duration) -> Sample {
        let mut client = Client::of_daemon(&self.socket, workload);
        if workload.order != Order::FreshClusters {
            client.run(WARM_UP);
        }
        let meter = Meter::start(&self.process);
        let sample = meter.finish(client.run(duration));
        drop(client);
        self.process.terminate();
        sample
    }

    /// Percent of a CPU, and MiB of its own memory, while a client that has done some I/O rests.
    pub fn idle(self, duration: Duration) -> [f64; 2] {
        let mut client = Client::of_daemon(&self.socket, workload(false, 4, 32, false));
        client.run(WARM_UP);
        self.process.wait_until_idle();
        let (start, before) = (Instant::now(), self.process.cpu_time());
        std::thread::sleep(duration);
        let busy = (self.process.cpu_time() - before).div_duration_f64(start.elapsed());
        [
            busy * 100.0,
            self.process.memory().own as f64 / f64::from(1 << 20),
        ]
    }
}

pub fn workload(write: bool, kib: usize, depth: usize, spin: bool) -> Workload {
    Workload {
        order: Order::Random,
        write,
        block: kib << 10,
        depth,
        spin,
    }
}

pub fn name(storage: &str, workload: Workload) -> String {
    let Workload {
        write,
        block,
        depth,
        spin,
        ..
    } = workload;
    let (verb, client) = (
        if write { "write" } else { "read" },
        if spin { "spinning" } else { "sleeping" },
    );
    format!(
        "{storage}: {}K {verb}, depth {depth}, {client} client",
        block >> 10
    )
}

/// An image with every block written.
pub fn filled_image(folder: &str) -> NamedTempFile {
    let mut image = NamedTempFile::new_in(folder).unwrap();
    let mut block = vec![0; 1 << 20];
    fastrand::fill(&mut block);
    (0..IMAGE_MIB).for_each(|_| image.write_all(&block).unwrap());
    image.as_file().sync_all().unwrap();
    posix_fadvise(&image, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    image
}
