//! The cases on qcow2 images, all with qemu-img's default clusters of 64 KiB.

use std::cell::{Cell, LazyCell};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use khv_rig::bench::{Bench, Sample, median};
use tempfile::TempDir;

use crate::client::{CLUSTER, Client, Order, Workload};
use crate::setup::{DISK, OURS, PEER, Server, filled_image, name, workload};

const RAW: &str = "khv-blk, raw";

/// A folder of images.
struct Folder(TempDir);

impl Folder {
    fn new(parent: &str, script: &str) -> Self {
        let this = Self(TempDir::new_in(parent).unwrap());
        this.run(script);
        this
    }

    fn run(&self, script: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{script}\nsync -f .")]);
        let output = shell.current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

fn ours(image: &Path) -> Server {
    let folder = image.parent().unwrap().to_str().unwrap();
    let flags = ["--format", "qcow2", "--direct", "--backing", folder];
    Server::ours(image, &flags)
}

/// Its cache of tables covers 256 GiB.
fn peer(image: &Path) -> Server {
    let node = "driver=qcow2,l2-cache-size=33554432,cache.direct=on,file.driver=file,file.";
    Server::peer_with(image, node)
}

/// `raw` and `full` hold the same GiB of data.
fn filled(parent: &str) -> Folder {
    let folder = Folder::new(parent, "");
    filled_image(parent).persist(folder.path("raw")).unwrap();
    folder.run("qemu-img convert -t none -f raw -O qcow2 raw full");
    folder
}

fn allocated(bench: &mut Bench, storage: &str, folder: &dyn Fn(&str) -> PathBuf, target: f64) {
    for write in [false, true] {
        let load = workload(write, 4, 32, false);
        let case = bench
            .case(&name(&format!("qcow2 on {storage}"), load), "requests/s")
            .contender(OURS, |time| ours(&folder("full")).measure(load, time))
            .contender(PEER, |time| peer(&folder("full")).measure(load, time))
            .contender(RAW, |time| {
                Server::ours(&folder("raw"), &["--direct"]).measure(load, time)
            })
            .at_least(target, OURS, PEER);
        match storage {
            "tmpfs" => case.at_least(0.85, OURS, RAW).run(),
            _ => case.compare(OURS, RAW).run(),
        }
    }
}

fn first_writes(bench: &mut Bench, full: &dyn Fn() -> PathBuf) {
    let folder = LazyCell::new(|| Folder::new(DISK, ""));
    let load = Workload {
        order: Order::FreshClusters,
        ..workload(true, 4, 32, false)
    };
    for (kind, options) in [
        ("an empty image", "fresh 4G"),
        (
            "an overlay, a quarter over data",
            "-b full -F qcow2 fresh 4G",
        ),
        ("an overlay, all over data", "-b full -F qcow2 fresh"),
    ] {
        let fresh = || {
            if options.contains("full") && !folder.path("full").exists() {
                std::fs::hard_link(full(), folder.path("full")).unwrap();
            }
            folder.run(&format!("rm -f fresh; qemu-img create -f qcow2 {options}"));
            folder.path("fresh")
        };
        let mut case = bench
            .case(&format!("qcow2: first 4K writes to {kind}"), "requests/s")
            .contender(OURS, |time| ours(&fresh()).measure(load, time))
            .contender(PEER, |time| peer(&fresh()).measure(load, time))
            .at_least(2.0, OURS, PEER);
        if !options.contains("full") {
            let sparse = |time| {
                folder.run("rm -f fresh; truncate -s 4G fresh");
                Server::ours(&folder.path("fresh"), &["--direct"]).measure(load, time)
            };
            case = case.contender(RAW, sparse).compare(OURS, RAW);
        }
        case.run();
    }
}

/// The host's own programs and libraries stand in for those of a cloud image.
fn compressed(bench: &mut Bench) {
    let script = "find /usr/bin /usr/lib -type f -size -4M -readable | sort | xargs -d '\\n' cat |
                      head -c 128M >raw
                  truncate -s 128M raw
                  qemu-img convert -c -f raw -O qcow2 raw deflate
                  qemu-img convert -c -f raw -O qcow2 -o compression_type=zstd raw zstd";
    let folder = LazyCell::new(|| Folder::new(DISK, script));
    for method in ["zstd", "deflate"] {
        for (words, order, kib, depth) in [
            ("sequential", Order::Sequential, 16, 8),
            ("sequential", Order::Sequential, 128, 8),
            ("random", Order::Random, 4, 32),
        ] {
            let load = Workload {
                order,
                ..workload(false, kib, depth, false)
            };
            bench
                .case(
                    &name(&format!("qcow2, {method}, {words}"), load),
                    "requests/s",
                )
                .contender(OURS, |time| ours(&folder.path(method)).measure(load, time))
                .contender(PEER, |time| peer(&folder.path(method)).measure(load, time))
                .at_least(1.5, OURS, PEER)
                .run();
        }
    }
}

/// Each file is of 64 GiB and has all of its L2 tables, which come to 8 MiB.
fn long_chain(bench: &mut Bench) {
    let script = "qemu-img create -f qcow2 1 64G
                  seq -f 'write %gM 4k' 0 512 65535 | qemu-io -t unsafe 1
                  for n in $(seq 2 60); do
                      cp --sparse=always 1 $n; qemu-img rebase -u -b $((n - 1)) -F qcow2 $n
                  done";
    let folder = LazyCell::new(|| Folder::new(DISK, script));
    let own_memory = |server: Server| {
        let mut client = Client::of_daemon(&server.socket, workload(false, 4, 32, false));
        // That is several for each page of a table.
        let mut reads = 0;
        while reads < 8000 {
            reads += client.run(Duration::from_millis(50));
        }
        Sample::new(server.process.memory().own as f64 / f64::from(1 << 20))
    };
    bench
        .case("qcow2: own memory behind a chain of 60", "MiB")
        .contender(OURS, |_| own_memory(ours(&folder.path("60"))))
        .limit(64.0, OURS)
        .run();
}

/// The images are sparse, and have every cluster mapped but for the last GiB's.
fn after_a_discard(bench: &mut Bench) {
    // So few that the daemon takes no clusters in advance, and each write has to find one.
    const PAIRS: u64 = 11;
    let script = "for n in 100 1000; do
                      qemu-img create -f qcow2 -o preallocation=metadata $n ${n}G
                      qemu-img resize $n +1G
                  done";
    let folder = LazyCell::new(|| Folder::new(DISK, script));
    let used = Cell::new(0);
    let time = |gib: u64| {
        let mut server = ours(&folder.path(&gib.to_string()));
        let mut client = Client::of_daemon(&server.socket, workload(false, 4, 1, false));
        let first = used.replace(used.get() + PAIRS);
        let pair = |nth| client.write_after_discard(nth, (gib << 30) / CLUSTER + nth);
        let times = (first..first + PAIRS).map(pair);
        let times: Vec<_> = times.map(|it| it.as_secs_f64() * 1e3).collect();
        drop(client);
        server.process.terminate();
        Sample::new(median(times))
    };
    let [small, large] = [100, 1000].map(|gib| format!("{OURS}, {gib} GiB in use"));
    bench
        .case("qcow2: an allocation after a discard", "ms")
        .contender(&large, |_| time(1000))
        .contender(&small, |_| time(100))
        .at_most(1.2, &large, &small)
        .run();
}

pub fn all(bench: &mut Bench) {
    let in_memory = LazyCell::new(|| filled("/dev/shm"));
    allocated(bench, "tmpfs", &|name| in_memory.path(name), 4.0);
    drop(in_memory);
    let on_disk = LazyCell::new(|| filled(DISK));
    allocated(bench, "disk", &|name| on_disk.path(name), 1.5);
    first_writes(bench, &|| on_disk.path("full"));
    drop(on_disk);
    compressed(bench);
    long_chain(bench);
    after_a_discard(bench);
}
