//! What a backup costs a guest that writes as fast as it can. See `docs/performance.md`.

#[expect(dead_code, reason = "the other benchmark uses the rest")]
#[path = "blk/client.rs"]
mod client;

use std::cell::RefCell;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use client::{Client, Order, Workload};
use khv_backup::{Backup, Export, Options};
use khv_rig::bench::{self, Bench, Meter, Sample};
use khv_rig::{Process, sh};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use tempfile::TempDir;

const NEVER: &str = "never backed up";
const BETWEEN: &str = "between backups";
const DURING: &str = "during a backup";

const IMAGE_MIB: usize = 256;
const WARM_UP: Duration = Duration::from_millis(500);
const DISK: &str = env!("CARGO_TARGET_TMPDIR");

const WRITES: Workload = Workload {
    order: Order::Random,
    write: true,
    block: 4096,
    depth: 32,
    spin: false,
};

/// An image with every block written, and how to serve it.
struct Image {
    folder: TempDir,
    flags: &'static [&'static str],
}

impl Image {
    fn new(parent: &str, flags: &'static [&'static str]) -> Self {
        let folder = TempDir::new_in(parent).unwrap();
        let path = folder.path().join("disk.img");
        let (mut file, mut block) = (std::fs::File::create(&path).unwrap(), vec![0; 1 << 20]);
        fastrand::fill(&mut block);
        (0..IMAGE_MIB).for_each(|_| file.write_all(&block).unwrap());
        let path = path.display();
        if flags.contains(&"qcow2") {
            sh(&format!(
                "qemu-img convert -f raw -O qcow2 {path} {path}.new; mv {path}.new {path}"
            ));
        }
        sh(&format!("sync {path}"));
        if flags.contains(&"--direct") {
            sh(&format!("dd if={path} iflag=nocache count=0"));
        }
        Self { folder, flags }
    }

    /// It is killed in the end, so that the next has no record of changes.
    fn serve(&self) -> (Process, PathBuf) {
        let socket = self.folder.path().join("s");
        let mut command = Command::new(bench::program(env!("CARGO_BIN_EXE_khv-blk")));
        command.current_dir(&self.folder).args(self.flags);
        command.args(["--disk", "disk.img", "--socket-path", "s"]);
        let mut daemon = Process::spawn(bench::on_daemon_cpu(&mut command));
        daemon.wait_for_socket(&socket);
        (daemon, socket)
    }

    fn write_for(&self, time: Duration, has_checkpoint: bool) -> Sample {
        let (daemon, socket) = self.serve();
        if has_checkpoint {
            let folder = self.folder.path();
            drop(Export::start(&[&socket], &folder.join("nbd"), folder).unwrap());
        }
        let mut client = Client::of_daemon(&socket, WRITES);
        client.run(WARM_UP);
        let meter = Meter::start(&daemon);
        meter.finish(client.run(time))
    }

    /// The rate of writes over a whole backup, and that backup's MiB/s.
    fn write_during_backup(&self) -> (Sample, f64) {
        let (daemon, socket) = self.serve();
        let mut client = Client::of_daemon(&socket, WRITES);
        client.run(WARM_UP);
        let to = TempDir::new_in(DISK).unwrap();
        let (meter, mut writes) = (Meter::start(&daemon), 0);
        thread::scope(|scope| {
            let backup = scope.spawn(|| back_up(&socket, to.path()));
            while !backup.is_finished() {
                writes += client.run(Duration::from_millis(10));
            }
            (meter.finish(writes), backup.join().unwrap())
        })
    }
}

/// Does what `khv backup` does, on either CPU as that would, and gives its MiB/s.
fn back_up(socket: &Path, to: &Path) -> f64 {
    let mut both = CpuSet::new();
    bench::cpus()
        .into_iter()
        .for_each(|cpu| both.set(cpu).unwrap());
    sched_setaffinity(Pid::from_raw(0), &both).unwrap();
    let start = Instant::now();
    let backup = Backup::start(&[socket], to, &Options::default()).unwrap();
    let report = backup.finish(|_, _| Ok(())).unwrap();
    assert_eq!(report.disks[0].bytes_read, (IMAGE_MIB as u64) << 20);
    IMAGE_MIB as f64 / start.elapsed().as_secs_f64()
}

fn main() {
    bench::pin_client();
    let mut bench = Bench::new("backup");
    let cases: [(_, _, &[_]); _] = [
        ("raw on tmpfs", "/dev/shm", &[]),
        ("raw in the page cache", DISK, &[]),
        ("raw on a disk", DISK, &["--direct"]),
        ("qcow2 on a disk", DISK, &["--direct", "--format", "qcow2"]),
    ];
    for (storage, parent, flags) in cases {
        let name = format!("{storage}: 4K write, depth 32");
        if !bench.wants(&name) {
            continue;
        }
        let (image, speeds) = (Image::new(parent, flags), RefCell::new(Vec::new()));
        bench
            .case(&name, "requests/s")
            .contender(NEVER, |time| image.write_for(time, false))
            .contender(BETWEEN, |time| image.write_for(time, true))
            .contender(DURING, |_| {
                let (sample, speed) = image.write_during_backup();
                speeds.borrow_mut().push(speed);
                sample
            })
            .at_least(0.6, DURING, NEVER)
            .compare(BETWEEN, NEVER)
            .run();

        let (_daemon, socket) = image.serve();
        let idle = [(); 3].map(|()| {
            let to = TempDir::new_in(DISK).unwrap();
            thread::scope(|scope| scope.spawn(|| back_up(&socket, to.path())).join().unwrap())
        });
        bench
            .case(&format!("{name}: the copy"), "MiB/s")
            .measured("with the guest writing", &speeds.borrow())
            .measured("with the guest idle", &idle)
            .run();
    }
    bench.finish();
}
