//! What khv-rng and khv-console cost while their guest is connected and quiet.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use khv_rig::bench::{Bench, Sample};
use khv_rig::{Buffer, Frontend, Options, Process};
use serde_json::Value;

/// Cargo gives a benchmark only its own package's programs.
fn build(package: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "build",
        "--quiet",
        "--release",
        "--message-format=json-render-diagnostics",
    ]);
    cargo
        .args(["-p", "khv-rng", "-p", "khv-console"])
        .stderr(Stdio::inherit());
    let messages = cargo.output().expect("cargo runs").stdout;
    let messages = serde_json::Deserializer::from_slice(&messages).into_iter::<Value>();
    let mut programs =
        messages.filter_map(|message| Some(PathBuf::from(message.ok()?["executable"].as_str()?)));
    programs
        .find(|program| program.ends_with(package))
        .expect("the daemon builds")
}

/// Moves 1 MiB through a fresh daemon, then watches it. Gives its share of a CPU and its own MiB.
fn rest(program: &Path, duration: Duration) -> [Sample; 2] {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("s");
    let mut daemon = Process::spawn(
        Command::new(khv_rig::bench::program(program))
            .arg("--socket-path")
            .arg(&socket),
    );
    daemon.wait_for_socket(&socket);

    let console = program.ends_with("khv-console");
    let queue = usize::from(console);
    let mut guest = Frontend::start(
        &socket,
        Options {
            queues: queue + 1,
            ..Options::default()
        },
    );
    let _attached = console.then(|| UnixStream::connect(socket.with_extension("console")).unwrap());
    let buffer = Buffer {
        address: guest.memory.alloc(4096),
        len: 4096,
        writable: !console,
    };
    (0..256).for_each(|_| _ = guest.rings[queue].request(&[buffer]));

    // Long enough for the worker to stop polling.
    std::thread::sleep(Duration::from_millis(100));
    let before = daemon.cpu_time();
    std::thread::sleep(duration);
    let percent = 100.0 * (daemon.cpu_time() - before).div_duration_f64(duration);
    let memory = daemon.memory();
    [percent, memory.own as f64 / f64::from(1 << 20)].map(|value| Sample {
        memory: Some(memory),
        ..Sample::new(value)
    })
}

fn main() {
    let programs = ["khv-rng", "khv-console"].map(|name| (name, build(name)));
    let mut bench = Bench::new("idle");
    for (figure, (name, unit, limit)) in [("idle CPU", "%", 0.0), ("own memory", "MiB", 4.0)]
        .into_iter()
        .enumerate()
    {
        let mut case = bench.case(name, unit);
        for (name, program) in &programs {
            case = case
                .contender(name, move |duration| rest(program, duration)[figure])
                .limit(limit, name);
        }
        case.run();
    }
    bench.finish();
}
