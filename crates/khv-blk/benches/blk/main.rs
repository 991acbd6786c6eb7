//! khv-blk, sandboxed, against qemu-storage-daemon at its best. See `docs/performance.md`.

mod client;
mod qcow2;
mod setup;

use std::cell::LazyCell;
use std::time::{Duration, Instant};

use client::Client;
use khv_rig::bench::{self, Bench, Sample};
use setup::{DISK, OURS, PEER, Server, WARM_UP, filled_image, name, workload};
use tempfile::NamedTempFile;

const BARE: &str = "io_uring, no daemon";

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
