//! The control socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use khv_client::control;
use khv_daemon_tests::{SOCKET, Site, draw};
use khv_rig::{DEADLINE, Process};
use serde_json::Value;

const PROBE: &str = env!("CARGO_BIN_EXE_probe");
const STATS: &str = "{\"command\":\"stats\"}";

fn connect(site: &Site) -> UnixStream {
    let stream = UnixStream::connect(site.path("vhost.sock.ctl")).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream
}

#[test]
fn stats_count_requests_across_frontends_and_give_percentiles() {
    let site = Site::new(PROBE);
    let daemon = site.start(&[]);
    for _ in 0..2 {
        let mut guest = site.frontend();
        (0..100).for_each(|_| _ = draw(&mut guest));
    }
    let stats = serde_json::json!(control::stats(&site.path(SOCKET)).unwrap());
    assert_eq!(
        (&stats["daemon"], &stats["pid"]),
        (&"probe".into(), &daemon.id().into())
    );
    let queue = &stats["queues"][0];
    assert_eq!(
        (&queue["requests"], &queue["bytes_to_guest"]),
        (&200.into(), &12_800.into())
    );
    let latencies = ["p50", "p90", "p99", "p99.9", "max"]
        .map(|name| queue["latency_ns"][name].as_u64().unwrap());
    assert!(latencies[0] > 0 && latencies.is_sorted(), "{queue}");
}

#[test]
fn each_line_gets_its_own_answer_however_it_was_saved_or_spoilt() {
    let site = Site::new(PROBE);
    let _daemon = site.start(&[]);
    let mut stream = connect(&site);
    let requests = [
        (&*format!("\u{feff}{STATS}\r\n\n"), None),
        ("stats\n", Some("not JSON")),
        ("[]\n", Some("missing field `command`")),
        ("{\"command\":\"halt\"}\n", Some("unknown variant `halt`")),
        (
            "{\"command\":\"set\",\"name\":\"colour\",\"value\":1}\n",
            Some("no setting \"colour\""),
        ),
        (
            "{\"command\":\"set\",\"name\":\"log-level\",\"value\":\"loud\"}\n",
            Some("\"loud\" is not a level"),
        ),
        (&format!("{}\n", "[".repeat(4000)), Some("the request is")),
        (STATS, None),
    ];
    requests
        .iter()
        .for_each(|(line, _)| stream.write_all(line.as_bytes()).unwrap());
    stream.shutdown(Shutdown::Write).unwrap();

    let replies: Vec<_> = BufReader::new(stream).lines().map(Result::unwrap).collect();
    assert_eq!(replies.len(), requests.len());
    for (reply, (_, error)) in replies.iter().zip(requests) {
        let reply: Value = serde_json::from_str(reply).unwrap();
        match error {
            Some(error) => assert!(reply["error"].as_str().unwrap().contains(error), "{reply}"),
            None => assert_eq!(reply["ok"]["daemon"], "probe"),
        }
    }
}

#[test]
fn an_endless_line_is_refused() {
    let site = Site::new(PROBE);
    let _daemon = site.start(&[]);
    let (mut stream, mut reply) = (connect(&site), String::new());
    stream.write_all(&[b' '; 4096]).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.contains("longer than 4096 bytes"), "{reply}");
}

#[test]
fn clients_that_stall_or_never_read_hold_up_nobody_and_cost_no_time() {
    let site = Site::new(PROBE);
    let daemon = site.start(&[]);
    let mut stalled: Vec<_> = (0..100).map(|_| connect(&site)).collect();
    stalled[99].write_all(b"{\"comm").unwrap();
    let mut deaf = connect(&site);
    deaf.write_all(format!("{STATS}\n").repeat(4000).as_bytes())
        .unwrap();

    daemon.wait_until_idle();
    control::stats(&site.path(SOCKET)).unwrap();
    draw(&mut site.frontend());
    assert_eq!(
        BufReader::new(deaf)
            .lines()
            .take(4000)
            .map(Result::unwrap)
            .count(),
        4000
    );
}

#[test]
fn the_socket_is_private_and_can_be_moved_or_left_out() {
    let site = Site::new(PROBE);
    for (control, files) in [("c", &["c", SOCKET][..]), ("off", &[SOCKET])] {
        let mut daemon =
            Process::spawn(&mut site.command(["--socket-path", SOCKET, "--control", control]));
        daemon.wait_for_socket(site.path(SOCKET));
        assert_eq!(site.files(), files);
        if control != "off" {
            assert_eq!(
                site.path(control).metadata().unwrap().permissions().mode() & 0o777,
                0o600
            );
            control::stats(&site.path(control)).unwrap();
        }
        let error = control::stats(&site.path(SOCKET)).unwrap_err().to_string();
        assert!(error.contains("control socket"), "{error}");
        assert!(daemon.terminate().success());
    }
    let error = control::stats(&site.path("c")).unwrap_err().to_string();
    assert!(error.contains("no daemon listens"), "{error}");
}

#[test]
fn a_default_path_that_is_taken_costs_only_the_control_socket() {
    let site = Site::new(PROBE);
    std::fs::write(site.path("vhost.sock.ctl"), "").unwrap();
    let mut daemon = Process::spawn(&mut site.command(["--socket-path", SOCKET]));
    daemon.wait_for_output("serving with no control socket");
    draw(&mut site.frontend());
}
