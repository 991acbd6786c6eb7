//! vsock between the root and Linux guests, and between guests.

use std::time::Duration;

use khv_board_tests::{Board, GuestBuilder};

/// Defines `stream COUNT`, which prints that many blocks of 1 MiB and a byte.
const STREAM: &str = r#"
    block=$(mktemp); seq 200000 | head -c 1048577 >"$block"
    stream() { yes "$block" | head -n "$1" | xargs cat; }
"#;

/// A guest that has socat, and whose vsock daemon is its second, at `/work/vID`.
fn guest<'a>(board: &'a Board, id: u32, flags: &str) -> GuestBuilder<'a> {
    board.sh(&format!("copy-rootfs disk{id}.img"));
    board
        .guest(id)
        .append("root=/dev/vda")
        .daemon(&format!("khv-blk --disk disk{id}.img"))
        .daemon(&format!("khv-vsock --uds-path v{id} {flags}"))
}

/// The rest of the line of `text` that starts with `label`.
#[track_caller]
fn field<'a>(text: &'a str, label: &str) -> &'a str {
    let found = text.lines().find_map(|line| line.strip_prefix(label));
    found.unwrap_or_else(|| panic!("no {label:?} in:\n{text}"))
}

fn send_each_way(blocks: u32) {
    // Worked out here, where that is quick.
    let expected = khv_rig::sh(&format!("{STREAM} stream {blocks} | md5sum; rm \"$block\""));
    let board = Board::shared();
    board.set_deadline(Duration::from_secs(900));
    board.sh("socat UNIX-LISTEN:v1_80 EXEC:md5sum,nofork & await test -S v1_80");
    let guest = guest(&board, 1, "").start(&format!(
        r#"{STREAM}
        echo "the root got $(stream {blocks} | socat -b 65536 -t 600 - VSOCK-CONNECT:2:80)"
        socat -d -d VSOCK-LISTEN:80 EXEC:md5sum,nofork"#
    ));
    board.sh("await -t 800 'sleep 1; khv logs 1 | grep -q \"listening on\"'");
    let answer = board.sh(&format!(
        "{STREAM} (echo CONNECT 80; stream {blocks}) | socat -b 65536 -t 600 - UNIX-CONNECT:v1"
    ));

    assert!(
        answer.starts_with("OK ") && answer.ends_with(&expected),
        "{answer}"
    );
    assert_eq!(field(&guest.finish(), "the root got "), expected.trim());
    board.assert_no_kernel_warning();
}

#[test]
fn four_mebibytes_go_each_way_with_matching_checksums() {
    send_each_way(4);
}

#[test]
#[ignore = "a soak"]
fn soak_a_quarter_gibibyte_goes_each_way_with_matching_checksums() {
    send_each_way(256);
}

#[test]
fn peers_talk_and_a_killed_daemon_resets_connections_and_comes_back() {
    let board = Board::shared();
    let server = guest(&board, 1, "--peer 4=v2").start(
        "socat -d -d -t 60 VSOCK-LISTEN:7,fork EXEC:md5sum 2>&1 &
         socat -u VSOCK-LISTEN:8 STDOUT
         echo the idle connection ended
         socat -u VSOCK-LISTEN:9 STDOUT",
    );
    server.wait_for_log("listening on");
    let client = guest(&board, 2, "--peer 3=v1").run(&format!(
        r#"{STREAM}
        echo "sent $(stream 4 | md5sum)"
        echo "got $(stream 4 | socat -t 60 - VSOCK-CONNECT:3:7)""#
    ));
    assert_eq!(field(&client, "got "), field(&client, "sent "));
    server.wait_for_log("connection from AF=40 cid:4");

    // One connection is idle, so only the event can end it. Another is busy.
    board.sh(
        "(echo CONNECT 8; echo idling; sleep 600) | socat - UNIX-CONNECT:v1 >/dev/null 2>&1 &
              (echo CONNECT 7; cat /dev/zero) | socat - UNIX-CONNECT:v1 >busy 2>&1 &
              await grep -q OK busy",
    );
    server.wait_for_log("idling");
    board.sh("kill -9 $(cat daemon-1-1.pid); khv-vsock --guest 1 --uds-path v1 &");
    server.wait_for_log("the idle connection ended");

    let answer = board.sh("printf 'CONNECT 7\\nagain' | socat -t 60 - UNIX-CONNECT:v1");
    assert!(answer.starts_with("OK "), "{answer}");
    assert!(
        answer.ends_with(&board.sh("printf again | md5sum")),
        "{answer}"
    );
    board.wait_until("echo CONNECT 9 | socat -t 60 - UNIX-CONNECT:v1 | grep -q OK");
    server.finish();
    board.assert_no_kernel_warning();
}
