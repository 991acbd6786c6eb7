//! khv-blk, sandboxed, against qemu-storage-daemon at its best. See `docs/performance.md`.

mod client;
mod qcow2;

use std::cell::LazyCell;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use client::{Client, Order, Workload};
use khv_rig::Process;
use khv_rig::bench::{self, Bench, Meter, Sample};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tempfile::{NamedTempFile, TempDir};

const OURS: &str = "khv-blk";
const PEER: &str = "qemu-storage-daemon";
const BARE: &str = "io_uring, no daemon";

const IMAGE_MIB: usize = 1024;
const WARM_UP: Duration = Duration::from_millis(300);
const DISK: &str = env!("CARGO_TARGET_TMPDIR");

/// A fresh daemon on the daemon's CPU.
struct Server {
    process: Process,
    socket: PathBuf,
    _folder: TempDir,
}

impl Server {
    fn start(command: impl FnOnce(&str) -> Command) -> Self {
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

    fn ours(image: &Path, flags: &[&str]) -> Self {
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
    fn peer(image: &Path) -> Self {
        Self::peer_with(image, "driver=file,")
    }

    /// `driver` has the options of the disk's node, up to the prefix for those of its file.
    fn peer_with(image: &Path, driver: &str) -> Self {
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

    fn measure(mut self, workload: Workload, duration: Duration) -> Sample {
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
    fn idle(self, duration: Duration) -> [f64; 2] {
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

fn workload(write: bool, kib: usize, depth: usize, spin: bool) -> Workload {
    Workload {
        order: Order::Random,
        write,
        block: kib << 10,
        depth,
        spin,
    }
}

fn name(storage: &str, workload: Workload) -> String {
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
fn filled_image(folder: &str) -> NamedTempFile {
    let mut image = NamedTempFile::new_in(folder).unwrap();
    let mut block = vec![0; 1 << 20];
    fastrand::fill(&mut block);
    (0..IMAGE_MIB).for_each(|_| image.write_all(&block).unwrap());
    image.as_file().sync_all().unwrap();
    posix_fadvise(&image, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    image
}

fn in_memory(bench: &mut Bench) {
    let image = LazyCell::new(|| filled_image("/dev/shm"));
    let cases = [
        (false, 4, 1, 3.5),
        (true, 4, 1, 3.5),
        (false, 4, 32, 2.0),
        (true, 4, 32, 2.0),
        (false, 128, 8, 1.0),
        (true, 128, 8, 1.0),
    ];
    for spin in [false, true] {
        for (write, kib, depth, target) in cases {
            let workload = workload(write, kib, depth, spin);
            bench
                .case(&name("tmpfs", workload), "requests/s")
                .contender(OURS, |time| {
                    Server::ours(image.path(), &[]).measure(workload, time)
                })
                .contender(PEER, |time| {
                    Server::peer(image.path()).measure(workload, time)
                })
                .at_least(target, OURS, PEER)
                .run();
        }
    }
}

fn on_disk(bench: &mut Bench) {
    let image = LazyCell::new(|| filled_image(DISK));
    let bare = |workload, time: Duration| {
        bench::pin_daemon();
        let mut client = Client::of_file(image.path(), workload);
        client.run(WARM_UP);
        let start = Instant::now();
        let sample = Sample::new(client.run(time) as f64 / start.elapsed().as_secs_f64());
        bench::pin_client();
        sample
    };
    let cases = [
        (false, 4, 1, Some(1.0), None),
        (false, 4, 32, Some(1.5), Some(0.9)),
        (true, 4, 32, None, None),
        (false, 128, 8, None, None),
    ];
    for (write, kib, depth, over_peer, over_bare) in cases {
        let workload = workload(write, kib, depth, false);
        let mut case = bench
            .case(&name("disk", workload), "requests/s")
            .contender(OURS, |time| {
                Server::ours(image.path(), &["--direct"]).measure(workload, time)
            })
            .contender(PEER, |time| {
                Server::peer(image.path()).measure(workload, time)
            })
            .contender(BARE, |time| bare(workload, time));
        for (other, target) in [(PEER, over_peer), (BARE, over_bare)] {
            case = match target {
                Some(ratio) => case.at_least(ratio, OURS, other),
                None => case.compare(OURS, other),
            };
        }
        case.run();
    }
}

/// With default flags. There is no peer, so the figures serve to compare one build with another.
fn in_page_cache(bench: &mut Bench) {
    let image = LazyCell::new(|| {
        let image = filled_image(DISK);
        std::io::copy(&mut image.reopen().unwrap(), &mut std::io::sink()).unwrap();
        image
    });
    for (write, depth) in [(false, 1), (false, 32), (true, 1), (true, 32)] {
        let workload = workload(write, 4, depth, false);
        bench
            .case(&name("page cache", workload), "requests/s")
            .contender(OURS, |time| {
                Server::ours(image.path(), &[]).measure(workload, time)
            })
            .run();
    }
}

fn at_rest(bench: &mut Bench) {
    let images = [("64 MiB", 64 << 20), ("8 TiB", 8 << 40)]
        .into_iter()
        .flat_map(|(label, size)| {
            [("tmpfs", "/dev/shm"), ("disk", DISK)].map(|(storage, folder)| {
                let image = NamedTempFile::new_in(folder).unwrap();
                image.as_file().set_len(size).unwrap();
                (format!("{OURS}, {label} on {storage}"), image)
            })
        });
    let images: Vec<_> = images.collect();
    for (figure, (name, unit, limit)) in
        [("idle: CPU", "%", 0.05), ("idle: own memory", "MiB", 4.0)]
            .into_iter()
            .enumerate()
    {
        let idle = |server: Server, time| {
            Sample::new(server.idle(if figure == 0 { time } else { Duration::ZERO })[figure])
        };
        let mut case = bench.case(name, unit);
        for (label, image) in &images {
            let run = move |time| idle(Server::ours(image.path(), &["--direct"]), time);
            case = case.contender(label, run).limit(limit, label);
        }
        case.contender(PEER, |time| idle(Server::peer(images[0].1.path()), time))
            .run();
    }
}

fn main() {
    bench::pin_client();
    let mut bench = Bench::new("blk");
    in_memory(&mut bench);
    on_disk(&mut bench);
    in_page_cache(&mut bench);
    at_rest(&mut bench);
    qcow2::all(&mut bench);
    bench.finish();
}
