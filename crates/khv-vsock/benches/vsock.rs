//! khv-vsock against vhost-device-vsock. One thread is both the guest's driver and the host program.

#[allow(dead_code)]
#[path = "../tests/host/common/driver.rs"]
mod driver;

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use driver::*;
use khv_rig::bench::{self, Bench, Meter, Sample};
use khv_rig::{Buffer, DEADLINE, Process};
use nix::sys::socket::{setsockopt, sockopt};
use tempfile::TempDir;
use xtask::command::{Run, tool};

const OURS: &str = "khv-vsock";
const PEER: &str = "vhost-device-vsock";
const BARE: &str = "bare socket";
const PEER_VERSION: &str = "0.3.0";
const WRITE: usize = 64 << 10;
const WARM_UP: Duration = Duration::from_millis(100);

fn install_peer() -> PathBuf {
    let root = xtask::cache::entry(PEER, PEER_VERSION, |root| {
        let install = [
            "install",
            PEER,
            "--locked",
            "--version",
            PEER_VERSION,
            "--root",
        ];
        let mut cargo = tool(env!("CARGO"));
        cargo.args(install).arg(root).capture().map(drop)
    });
    root.expect("the peer builds").join("bin").join(PEER)
}

/// A fresh daemon with one connection, whose guest side keeps credit as Linux does.
struct Client {
    driver: Driver,
    host: UnixStream,
    listener: UnixListener,
    header: Packet,
    sent: u32,
    read: u32,
    far: Packet,
    payload: u64,
}

fn start(command: &mut Command) -> (Process, Client, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    command
        .args(["vhost", "--uds-path", "v"])
        .current_dir(&folder);
    let mut daemon = Process::spawn(bench::on_daemon_cpu(command));
    let socket = folder.path().join("vhost");
    // Not by connecting, which the peer would take for its frontend.
    daemon.wait_for("its socket", |_| socket.exists().then_some(()));
    daemon.wait_until_idle();
    let client = Client::connect(&socket, &folder.path().join("v_80"));
    (daemon, client, folder)
}

impl Client {
    fn connect(socket: &Path, port_80: &Path) -> Self {
        let mut driver = Driver::bare(socket, 2, 0);
        driver.fill();
        let listener = UnixListener::bind(port_80).unwrap();
        let header = Packet {
            src_cid: 3,
            dst_cid: HOST,
            src_port: 1024,
            dst_port: 80,
            kind: STREAM,
            op: REQUEST,
            buf_alloc: WINDOW,
            ..Packet::default()
        };
        driver.send(header, &[]);
        let (far, _) = driver.receive(Some(DEADLINE)).expect("an answer");
        assert_eq!(far.op, RESPONSE);
        Self {
            payload: driver.frontend.memory.alloc_with(&vec![1; WINDOW as usize]),
            host: listener.accept().unwrap().0,
            listener,
            driver,
            header,
            sent: 0,
            read: 0,
            far,
        }
    }

    fn spin(&mut self) {
        self.host.set_nonblocking(true).unwrap();
        self.driver.frontend.rings[RX].disable_interrupts();
        self.driver.frontend.rings[TX].disable_interrupts();
    }

    fn credit(&self) -> u32 {
        self.far.buf_alloc.min(WINDOW) - self.sent.wrapping_sub(self.far.fwd_cnt)
    }

    fn send(&mut self, op: u16, len: u32) {
        let buffer = Buffer::readable(self.payload + u64::from(self.sent % (WINDOW - len)), len);
        (self.header.op, self.header.len, self.header.fwd_cnt) = (op, len, self.read);
        self.driver
            .send(self.header, &[buffer][..usize::from(len != 0)]);
        self.sent = self.sent.wrapping_add(len);
    }

    /// Takes the packets that have come, after waiting for one if there is a `timeout`.
    /// Returns how many bytes they held.
    fn receive(&mut self, mut timeout: Option<Duration>) -> usize {
        let (before, mut any) = (self.read, false);
        while let Some((packet, _)) = self.driver.receive(timeout.take()) {
            assert!(packet.op >= RW, "{packet:?}");
            (self.far, self.read, any) = (packet, self.read.wrapping_add(packet.len), true);
            if packet.op == CREDIT_REQUEST {
                self.send(CREDIT_UPDATE, 0);
            }
        }
        if any {
            self.driver.frontend.rings[RX].kick();
        }
        self.read.wrapping_sub(before) as usize
    }
}

fn or_zero(result: std::io::Result<usize>) -> usize {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        result => result.unwrap(),
    }
}

/// Repeats `step`, which says how much it got done, and counts that in units of `unit`.
fn measure(
    daemon: &Process,
    time: Duration,
    unit: usize,
    mut step: impl FnMut() -> usize,
) -> Sample {
    let mut run = |time| {
        let (start, mut done) = (Instant::now(), 0);
        while start.elapsed() < time {
            done += step();
        }
        done / unit
    };
    run(WARM_UP);
    let meter = Meter::start(daemon);
    meter.finish(run(time) as u64)
}

const WRITES_TO_GIB: f64 = WRITE as f64 / (1 << 30) as f64;

fn guest_to_host(daemon: &Process, client: &mut Client, time: Duration) -> Sample {
    client.spin();
    let mut buffer = vec![0; WRITE];
    let step = || {
        client.receive(None);
        while client.credit() != 0 {
            client.send(RW, client.credit().min(WRITE as u32));
        }
        or_zero(client.host.read(&mut buffer))
    };
    measure(daemon, time, WRITE, step).scaled(WRITES_TO_GIB)
}

fn host_to_guest(daemon: &Process, client: &mut Client, time: Duration) -> Sample {
    client.spin();
    let buffer = vec![1; WRITE];
    let step = || {
        or_zero(client.host.write(&buffer));
        let len = client.receive(None);
        if len != 0 {
            client.send(CREDIT_UPDATE, 0);
        }
        len
    };
    measure(daemon, time, WRITE, step).scaled(WRITES_TO_GIB)
}

fn round_trips<const SPIN: bool>(daemon: &Process, client: &mut Client, time: Duration) -> Sample {
    if SPIN {
        client.spin();
    }
    let step = || {
        client.send(RW, 1);
        while or_zero(client.host.read(&mut [0])) == 0 {}
        client.host.write_all(&[1]).unwrap();
        while client.receive((!SPIN).then_some(DEADLINE)) == 0 {}
        1
    };
    measure(daemon, time, 1, step)
}

fn among<const COUNT: u32>(daemon: &Process, client: &mut Client, time: Duration) -> Sample {
    let open = |index| {
        let (src_port, op) = (2000 + index, REQUEST);
        client.driver.send(
            Packet {
                src_port,
                op,
                ..client.header
            },
            &[],
        );
        let (answer, _) = client.driver.receive(Some(DEADLINE)).expect("an answer");
        assert_eq!(answer.op, RESPONSE);
        client.listener.accept().unwrap().0
    };
    let _others = Vec::from_iter((1..COUNT).map(open));
    round_trips::<true>(daemon, client, time)
}

/// The ceiling for whatever copies through a Unix socket: a bare loop in the daemon's place.
fn bare_socket(to_host: bool, time: Duration) -> Sample {
    let (host, bare) = UnixStream::pair().unwrap();
    host.set_nonblocking(true).unwrap();
    bare.set_nonblocking(true).unwrap();
    setsockopt(&bare, sockopt::SndBuf, &(WINDOW as usize)).unwrap();
    let start = Instant::now();
    let pump = |mut socket: &UnixStream, writes: bool| {
        let (mut buffer, mut moved) = (vec![1; WRITE], 0);
        while start.elapsed() < time {
            moved += or_zero(match writes {
                true => socket.write(&buffer),
                false => socket.read(&mut buffer),
            });
        }
        moved
    };
    let moved = std::thread::scope(|scope| {
        scope.spawn(|| {
            bench::pin_daemon();
            pump(&bare, to_host)
        });
        pump(&host, !to_host)
    });
    Sample::new((moved / WRITE) as f64 / time.as_secs_f64()).scaled(WRITES_TO_GIB)
}

/// The share of a CPU that the daemon uses while its connection is silent, in percent.
fn idle(daemon: &Process, _: &mut Client, time: Duration) -> Sample {
    std::thread::sleep(WARM_UP);
    let before = daemon.cpu_time();
    std::thread::sleep(time);
    Sample::new((daemon.cpu_time() - before).div_duration_f64(time) * 100.0)
}

fn memory(daemon: &Process, client: &mut Client, _: Duration) -> Sample {
    guest_to_host(daemon, client, WARM_UP);
    Sample::new(daemon.memory().own as f64 / f64::from(1 << 20))
}

enum Goal {
    Throughput { to_host: bool },
    NoWorse,
    AtMost(f64),
}

type Workload = fn(&Process, &mut Client, Duration) -> Sample;

fn main() {
    let peer = install_peer();
    let run = |program: &Path, flags: &[&str], workload: Workload, time| {
        let (daemon, mut client, _folder) = start(Command::new(program).args(flags));
        workload(&daemon, &mut client, time)
    };
    let ours = || bench::program(env!("CARGO_BIN_EXE_khv-vsock"));
    // The peer's default is 64 KiB. This is its fastest: a Linux guest uses no more.
    let peer_flags = ["--tx-buffer-size", "262144", "--socket"];

    bench::pin_client();
    let mut bench = Bench::new("vsock");
    let cases: [(&str, &str, Workload, Goal); 6] = [
        (
            "guest to host, 64 KiB writes",
            "GiB/s",
            guest_to_host,
            Goal::Throughput { to_host: true },
        ),
        (
            "host to guest, 64 KiB writes",
            "GiB/s",
            host_to_guest,
            Goal::Throughput { to_host: false },
        ),
        (
            "1-byte round trips, sleeping",
            "trips/s",
            round_trips::<false>,
            Goal::NoWorse,
        ),
        (
            "1-byte round trips, spinning",
            "trips/s",
            round_trips::<true>,
            Goal::NoWorse,
        ),
        ("idle CPU", "%", idle, Goal::AtMost(0.01)),
        ("own memory", "MiB", memory, Goal::AtMost(4.0)),
    ];
    for (name, unit, workload, goal) in cases {
        let case = bench
            .case(name, unit)
            .contender(OURS, |time| {
                run(&ours(), &["--socket-path"], workload, time)
            })
            .contender(PEER, |time| run(&peer, &peer_flags, workload, time));
        match goal {
            Goal::Throughput { to_host } => case
                .contender(BARE, |time| bare_socket(to_host, time))
                .at_least(2.0, OURS, PEER)
                .compare(OURS, BARE)
                .run(),
            Goal::NoWorse => case.at_least(1.0, OURS, PEER).run(),
            Goal::AtMost(limit) => case.limit(limit, OURS).run(),
        }
    }
    bench
        .case("round trips among idle connections", "trips/s")
        .contender("100", |time| {
            run(&ours(), &["--socket-path"], among::<100>, time)
        })
        .contender("1000", |time| {
            run(&ours(), &["--socket-path"], among::<1000>, time)
        })
        .at_least(0.9, "1000", "100")
        .run();
    bench.finish();
}
