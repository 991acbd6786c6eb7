//! Small frames between two guests, in both directions at once.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use khv_rig::bench::{self, Bench, Sample};
use khv_rig::{Process, sh};
use nix::libc::SIGINT;

use crate::common::*;

pub const WARM_UP: Duration = Duration::from_millis(100);

const SWITCH: &str = "khv-net --switch";
const BRIDGE: &str = "two khv-net on a bridge";
const DPDK: &str = "DPDK vhost to vhost";
const DPDK_PACKED: &str = "DPDK with packed rings";

const MACS: [&str; 2] = ["02:00:00:00:00:01", "02:00:00:00:00:02"];
const SPLIT: &str = "packed_vq=0";
const PACKED: &str = "packed_vq=1";

/// One DPDK process is both guests, and sends every frame that arrives round again. `rings` are
/// options of its two virtio-user devices. Frames are counted as they arrive.
fn circulate(
    backends: &[&Process],
    sockets: [&Path; 2],
    rings: &str,
    duration: Duration,
) -> Sample {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("script");
    // 512 frames in each direction, so that neither side waits for the other.
    std::fs::write(&script, "start tx_first 16\n").unwrap();
    let devices = [0, 1].map(|number| {
        let (path, mac) = (sockets[number].display(), MACS[number]);
        format!("net_virtio_user{number},path={path},mac={mac},queue_size=1024,{rings}")
    });
    let arguments = format!(
        "--forward-mode=io --rxd=1024 --txd=1024 --eth-peer=0,{} --eth-peer=1,{} --cmdline-file={}",
        MACS[1],
        MACS[0],
        script.display()
    );
    let devices = devices.each_ref().map(String::as_str);
    let mut client = testpmd(folder.path(), bench::cpus()[0], &devices, &arguments);
    client.wait_for_output("Port statistics");
    let cpu = || backends.iter().map(|it| it.cpu_time()).sum::<Duration>();
    let (start, before) = (Instant::now(), cpu());
    thread::sleep(duration);
    client.signal(SIGINT);
    let (elapsed, cpu) = (start.elapsed(), cpu() - before);
    client.wait();

    // Its last totals, less those that it printed as the clock started.
    let output = client.output();
    let (early, totals) = output
        .rsplit_once("Accumulated forward statistics")
        .expect(&output);
    let counts = |text: &str| -> Vec<f64> {
        let figures = text.split("RX-packets:").skip(1);
        Vec::from_iter(figures.map(|it| it.split_whitespace().next().unwrap().parse().unwrap()))
    };
    let frames = counts(totals)[0] - counts(early)[..2].iter().sum::<f64>();
    Sample {
        cpu_per_request: Some(cpu.as_secs_f64() / frames),
        ..Sample::new(frames / elapsed.as_secs_f64())
    }
}

fn switch_and_ports() -> (Switch, [Daemon; 2]) {
    let switch = Switch::start_with("", bench::on_daemon_cpu);
    let ports = [1, 2].map(|number| switch.numbered_port(number));
    (switch, ports)
}

fn switch(duration: Duration) -> Sample {
    let (switch, [one, two]) = switch_and_ports();
    let processes = [&switch.process, &one.process, &two.process];
    circulate(&processes, [&one.socket, &two.socket], SPLIT, duration)
}

fn bridge(duration: Duration) -> Sample {
    sh(
        "ip link delete br0 2>/dev/null || true; ip link add br0 up type bridge
        ! test -e /proc/sys/net/bridge || echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables",
    );
    let [one, two] = [(); 2].map(|()| Daemon::start_with("--bridge br0", bench::on_daemon_cpu));
    circulate(
        &[&one.process, &two.process],
        [&one.socket, &two.socket],
        SPLIT,
        duration,
    )
}

fn dpdk(rings: &str, duration: Duration) -> Sample {
    let folder = tempfile::tempdir().unwrap();
    let sockets = ["one", "two"].map(|name| folder.path().join(name));
    let devices =
        [0, 1].map(|number| format!("net_vhost{number},iface={}", sockets[number].display()));
    let mut peer = testpmd(
        folder.path(),
        bench::cpus()[1],
        &devices.each_ref().map(String::as_str),
        "--forward-mode=io --no-flush-rx",
    );
    peer.wait_for("DPDK's socket", |_| UnixStream::connect(&sockets[1]).ok());
    peer.wait_for_output("Port statistics");
    circulate(&[&peer], [&sockets[0], &sockets[1]], rings, duration)
}

/// The share of a CPU that the switch and its ports take once traffic has stopped.
fn idle(duration: Duration) -> Sample {
    let (switch, ports) = switch_and_ports();
    let [mut receiver, mut sender] = ports.each_ref().map(|port| Nic::start(port, &[]));
    receiver.post(256, 1536);
    for seed in 0..128 {
        sender.send(&frame(seed, 1514));
        receiver.receive();
    }
    thread::sleep(WARM_UP);
    let processes = [&switch.process, &ports[0].process, &ports[1].process];
    let cpu = || processes.iter().map(|it| it.cpu_time()).sum::<Duration>();
    let before = cpu();
    thread::sleep(duration);
    Sample {
        memory: Some(switch.process.memory()),
        ..Sample::new(100.0 * (cpu() - before).div_duration_f64(duration))
    }
}

pub fn cases(bench: &mut Bench) {
    bench
        .case("64-byte frames from guest to guest", "frames/s")
        .contender(SWITCH, switch)
        .contender(BRIDGE, bridge)
        .contender(DPDK, |duration| dpdk(SPLIT, duration))
        .contender(DPDK_PACKED, |duration| dpdk(PACKED, duration))
        .at_least(10.0, SWITCH, BRIDGE)
        .at_least(1.0, SWITCH, DPDK)
        .at_least(1.0, SWITCH, DPDK_PACKED)
        .compare(DPDK_PACKED, DPDK)
        .run();
    bench
        .case("idle switch", "% of a CPU")
        .contender(SWITCH, idle)
        .limit(0.0, SWITCH)
        .run();
}
