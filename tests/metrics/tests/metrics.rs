//! `khv metrics` beside daemons that serve frontends.

use std::io::{self, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use khv_metrics_tests::assert_promtool_passes;
use khv_rig::{Buffer, DEADLINE, Daemon, Frontend, Options, Process, wait_for};

fn program(name: &str) -> &'static str {
    static ALL: LazyLock<Vec<PathBuf>> =
        LazyLock::new(|| xtask::workspace::programs_of_tests(&["host", "config"]).unwrap());
    let found = ALL.iter().find(|path| path.ends_with(name));
    found.and_then(|path| path.to_str()).expect(name)
}

fn print(sockets: &[&PathBuf]) -> String {
    let mut khv = Command::new(program("khv"));
    let output = khv.arg("metrics").args(sockets).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A switch with one port.
fn switch(socket: &PathBuf) -> (Process, Daemon) {
    let switch = Process::spawn(Command::new(program("khv-net")).arg("--switch").arg(socket));
    let flags = ["--switch", socket.to_str().unwrap()];
    (switch, Daemon::start(program("khv-net"), flags))
}

#[test]
fn promtool_passes_the_figures_of_real_daemons_whatever_their_files_are_called() {
    let folder = tempfile::tempdir().unwrap();
    let [image, lan, dead] = ["a\"\\\n\x1b.img", "lan", "dead"].map(|it| folder.path().join(it));
    std::fs::write(&image, [0; 4096]).unwrap();
    let disk = Daemon::start(program("khv-blk"), ["--disk", image.to_str().unwrap()]);
    let (_switch, port) = switch(&lan);
    let options = Options {
        queues: 2,
        ..Options::default()
    };
    let mut guest = Frontend::start(&port.socket, options);
    let frame = guest.memory.alloc_with(&[&[0; 12][..], &[2; 60]].concat());
    guest.rings[1].request(&[Buffer::readable(frame, 72)]);

    let page = print(&[&disk.socket, &port.socket, &port.socket, &lan, &dead]);
    assert_promtool_passes(&page);
    for (name, socket, rest) in [
        ("disk_size_bytes", &disk.socket, "} 4096"),
        ("net_bytes_total", &port.socket, ",direction=\"tx\"} 60"),
        ("net_link_up", &port.socket, "} 1"),
        ("queue_requests_total", &port.socket, ",queue=\"1\"} 1"),
        ("device_figure", &port.socket, ",figure=\"rx.rate\"} 0"),
        ("switch_ports", &lan, "} 1"),
        ("daemon_up", &dead, "} 0"),
    ] {
        let line = format!("khv_{name}{{socket={socket:?}{rest}");
        let count = page.lines().filter(|it| *it == line).count();
        assert_eq!(count, 1, "{line}\n{page}");
    }
    assert!(page.contains("khv_queue_latency_seconds{") && !page.contains('\x1b'));
}

#[test]
fn the_server_answers_on_loopback_past_idle_clients_and_refuses_other_requests() {
    let folder = tempfile::tempdir().unwrap();
    let (_switch, mut port) = switch(&folder.path().join("lan"));
    let mut khv = Command::new(program("khv"));
    let mut server = Process::spawn(khv.args(["metrics", "--listen", "0"]).arg(&port.socket));
    server.wait_for_output("/metrics");
    let address = server.output().split('/').nth(2).unwrap().to_owned();
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    let connect = || TcpStream::connect(&address).unwrap();
    let ask = |request: &str| {
        let mut stream = connect();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        io::read_to_string(stream).unwrap()
    };
    let _idle = Vec::from_iter((0..100).map(|_| connect()));

    let scrape = |up| {
        let line = format!("khv_daemon_up{{socket={:?}}} {up}\n", port.socket);
        move || {
            Some(ask("GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")).filter(|it| it.contains(&line))
        }
    };
    let (while_up, while_down) = (scrape(1), scrape(0));
    let response = wait_for("the port to be up", while_up);
    let (head, page) = response.split_once("\r\n\r\n").unwrap();
    assert!(
        head.starts_with("HTTP/1.1 200 ") && head.contains(&format!("Length: {}\r", page.len()))
    );
    assert_promtool_passes(page);
    port.terminate();
    wait_for("the port to be down", while_down);

    for (request, status) in [
        ("GET / HTTP/1.1\r\n\r\n", "404"),
        ("POST /metrics HTTP/1.1\r\n\r\n", "405"),
        ("hello\n\n", "400"),
        (&"a".repeat(16 << 10), "400"),
    ] {
        assert_eq!(ask(request).split(' ').nth(1), Some(status));
    }
    assert!(server.terminate().success());
}
