//! khv-net against DPDK's vhost backend, and against a tap with no daemon. See docs/performance.md.

#[allow(dead_code, unused_imports)]
#[path = "../../tests/host/common/mod.rs"]
mod common;
mod guests;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use common::*;
use guests::WARM_UP;
use khv_rig::bench::{self, Bench, Meter, Sample};
use khv_rig::{Buffer, Process, sh};

const OURS: &str = "khv-net";
const DPDK: &str = "DPDK vhost to a tap";
const PLAIN: &str = "plain write loop";

/// How many large frames are in flight. The plain loop goes round as many, for the same cache use.
const DEPTH: usize = 16;

#[derive(Clone, Copy)]
enum Load {
    /// The client sends as fast as it can.
    Transmit,
    /// 128 frames go round, sent back by the tap and again by the client.
    Echo,
}

fn ours() -> Daemon {
    // A tap of an earlier run would bring its rules along.
    sh("ip link delete tap0 2>/dev/null || true");
    Daemon::start_with("--tap tap0", bench::on_daemon_cpu)
}

fn small_frames_ours(load: Load, duration: Duration) -> Sample {
    let daemon = ours();
    small_frames(&daemon.process, &daemon.socket, load, duration)
}

fn small_frames_dpdk(load: Load, duration: Duration) -> Sample {
    sh("ip link delete tap0 2>/dev/null || true");
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("dpdk.sock");
    let devices = [
        &format!("net_vhost0,iface={}", socket.display()),
        "net_tap0,iface=tap0",
    ];
    let mut peer = testpmd(
        folder.path(),
        bench::cpus()[1],
        &devices,
        "--forward-mode=io --no-flush-rx",
    );
    peer.wait_for("DPDK's socket", |_| UnixStream::connect(&socket).ok());
    peer.wait_for_output("Port statistics");
    small_frames(&peer, &socket, load, duration)
}

/// Drives a backend with DPDK's virtio-user, and counts frames at the tap.
fn small_frames(backend: &Process, socket: &Path, load: Load, duration: Duration) -> Sample {
    let arguments = match load {
        Load::Transmit => "--forward-mode=txonly",
        Load::Echo => {
            sh("tc qdisc replace dev tap0 ingress
                tc filter add dev tap0 ingress u32 match u32 0 0 action mirred egress redirect dev tap0");
            "--forward-mode=io --tx-first --burst=128"
        }
    };
    let device = format!("net_virtio_user0,path={}", socket.display());
    let folder = tempfile::tempdir().unwrap();
    let mut client = testpmd(folder.path(), bench::cpus()[0], &[&device], arguments);
    let frames = || {
        attribute("tap0", "statistics/rx_packets")
            .parse::<u64>()
            .unwrap()
    };
    client.wait_for("frames to flow", |_| (frames() > 1000).then_some(()));
    thread::sleep(WARM_UP);
    let (before, meter) = (frames(), Meter::start(backend));
    thread::sleep(duration);
    meter.finish(frames() - before)
}

/// A 64-byte UDP frame that needs no offload, like those of DPDK's client.
fn small_frame() -> Vec<u8> {
    let mut bytes = offloaded(false, 9, &[0; 22], VIRTIO_NET_HDR_GSO_NONE, 0);
    bytes[..HEADER].fill(0);
    bytes
}

/// The longest TCP segment. It is for nobody on the host, which drops it at once.
fn large_frame() -> Vec<u8> {
    offloaded(
        true,
        9,
        &pattern(0, 65535 - 40),
        VIRTIO_NET_HDR_GSO_TCPV4,
        1460,
    )
}

/// Repeats `send` for `duration`, and returns how many frames the tap took meanwhile.
fn repeat(duration: Duration, mut send: impl FnMut()) -> u64 {
    let frames = || {
        attribute("tap0", "statistics/rx_packets")
            .parse::<u64>()
            .unwrap()
    };
    let (before, start) = (frames(), Instant::now());
    while start.elapsed() < duration {
        send();
    }
    frames() - before
}

fn gigabits() -> f64 {
    (large_frame().len() - HEADER) as f64 * 8e-9
}

fn large_frames_ours(duration: Duration) -> Sample {
    let daemon = ours();
    let mut nic = Nic::start(&daemon, &[VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4]);
    let (frame, memory, ring) = (
        large_frame(),
        &nic.frontend.memory,
        &mut nic.frontend.rings[1],
    );
    let buffer = |_| Buffer::readable(memory.alloc_with(&frame), frame.len() as u32);
    let mut buffers = (0..DEPTH)
        .map(buffer)
        .collect::<Vec<_>>()
        .into_iter()
        .cycle();
    let mut send = || {
        if ring.outstanding() == DEPTH {
            ring.spin();
        }
        ring.add(&[buffers.next().unwrap()]);
        ring.kick();
    };
    repeat(WARM_UP, &mut send);
    let meter = Meter::start(&daemon.process);
    meter.finish(repeat(duration, send)).scaled(gigabits())
}

/// Frames a second with no daemon and no ring: what the tap itself allows.
fn plain(frame: Vec<u8>, duration: Duration) -> Sample {
    sh("ip link delete tap0 2>/dev/null || true");
    let mut tap = open_tap();
    sh("ip link set tap0 up");
    let frames = vec![frame; DEPTH];
    let mut send = || {
        frames
            .iter()
            .for_each(|frame| tap.write_all(frame).unwrap())
    };
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            bench::pin_daemon();
            repeat(WARM_UP, &mut send);
            let start = Instant::now();
            Sample::new(repeat(duration, send) as f64 / start.elapsed().as_secs_f64())
        });
        // The other contenders' clients keep this CPU busy too, and it may share the core.
        while !writer.is_finished() {}
        writer.join().unwrap()
    })
}

/// The share of a CPU that the daemon takes once traffic has stopped.
fn idle(duration: Duration) -> Sample {
    let daemon = ours();
    let (mut nic, host) = (
        Nic::start(&daemon, &[VIRTIO_NET_F_MRG_RXBUF]),
        Sniffer::on("tap0"),
    );
    nic.post(256, 1536);
    for seed in 0..128 {
        nic.send(&frame(seed, 1514));
        host.send(&host.receive());
        nic.receive();
    }
    thread::sleep(WARM_UP);
    let before = daemon.process.cpu_time();
    thread::sleep(duration);
    let share = (daemon.process.cpu_time() - before).div_duration_f64(duration);
    Sample {
        memory: Some(daemon.process.memory()),
        ..Sample::new(100.0 * share)
    }
}

fn main() {
    isolated(|| {
        bench::pin_client();
        let mut bench = Bench::new("net");
        bench
            .case("64-byte transmit", "frames/s")
            .contender(OURS, |duration| small_frames_ours(Load::Transmit, duration))
            .contender(DPDK, |duration| small_frames_dpdk(Load::Transmit, duration))
            .contender(PLAIN, |duration| plain(small_frame(), duration))
            .at_least(1.25, OURS, DPDK)
            .compare(OURS, PLAIN)
            .run();
        bench
            .case("64-byte echo", "frames/s")
            .contender(OURS, |duration| small_frames_ours(Load::Echo, duration))
            .contender(DPDK, |duration| small_frames_dpdk(Load::Echo, duration))
            .at_least(2.5, OURS, DPDK)
            .run();
        bench
            .case("64 KiB TSO frames", "Gbit/s")
            .contender(OURS, large_frames_ours)
            .contender(PLAIN, |duration| {
                plain(large_frame(), duration).scaled(gigabits())
            })
            .at_least(0.85, OURS, PLAIN)
            .run();
        bench
            .case("idle", "% of a CPU")
            .contender(OURS, idle)
            .limit(0.0, OURS)
            .run();
        guests::cases(&mut bench);
        bench.finish();
    });
}
