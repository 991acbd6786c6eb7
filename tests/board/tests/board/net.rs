//! khv-net between the root and its guests.

use khv_board_tests::{Board, quote};
use serde_json::Value;

/// Runs a script in the guest at 192.0.2.2, over the network under test.
fn remote(board: &Board, script: &str) -> String {
    board.sh(&format!(
        "echo {} | socat -t 300 - TCP:192.0.2.2:23",
        quote(script)
    ))
}

/// The figures of the daemon in guest 1's second slot.
fn stats(board: &Board) -> Value {
    board.json(r#"echo '{"command":"stats"}' | socat -t 60 - UNIX:/run/khv/1/1.sock"#)["ok"]["device"].take()
}

/// iperf3 sends `mebibytes` each way, with any other `flags`.
fn iperf3_and_kills(mebibytes: u64, flags: &str) {
    const DAEMON: &str = "khv-net --tap tap0 --queues 2 --mtu 4000";
    let board = Board::shared();
    board.sh("copy-rootfs net.img");
    let guest = board
        .guest(1)
        .harts(2)
        .append("root=/dev/vda")
        .daemon("khv-blk --disk net.img")
        .daemon(DAEMON)
        .start(
            "set -e; ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up
             iperf3 --server >/dev/null &
             socat -t 300 TCP-LISTEN:7,fork,reuseaddr EXEC:cat &
             socat -t 300 TCP-LISTEN:23,fork,reuseaddr EXEC:sh,stderr &
             until [ $(netstat -ltn | grep -c LISTEN) = 3 ]; do sleep 0.2; done; echo listening
             for carrier in 0 1; do
                 until [ $(cat /sys/class/net/eth0/carrier) = $carrier ]; do sleep 0.2; done
                 echo carrier $carrier
             done
             until [ -e /tmp/done ]; do sleep 0.2; done",
        );
    board.sh("ip address add 192.0.2.1/24 dev tap0");
    guest.wait_for_log("listening");
    let mac = stats(&board)["mac"].as_str().unwrap().to_owned();
    assert_eq!(
        remote(&board, "cd /sys/class/net/eth0; cat address mtu"),
        format!("{mac}\n4000\n")
    );

    for (flag, way) in [("", "rx"), ("--reverse", "tx")] {
        let before = stats(&board);
        board.wait_until(&format!(
            "iperf3 --client 192.0.2.2 --bytes {mebibytes}M --parallel 2 --json {flags} {flag} >iperf.json"
        ));
        let received = &board.json("cat iperf.json")["end"]["sum_received"];
        println!("{way}: {received}");
        // iperf3 does not count what is still in a socket's buffer at the end.
        assert!(
            received["bytes"].as_u64() > Some(mebibytes << 19),
            "{received}"
        );
        let after = stats(&board);
        let [bytes, frames] = ["bytes", "frames"]
            .map(|it| after[way][it].as_u64().unwrap() - before[way][it].as_u64().unwrap());
        assert!(bytes / frames > 4014, "{way} was not offloaded: {after}");
    }

    // One connection carries numbered lines through every crash, and must return them all.
    let lines = mebibytes * 3125;
    board.sh(&format!(
        "seq {lines} >block
         (until [ -e enough ]; do cat block; done | tee sent | socat -t 300 - TCP:192.0.2.2:7 >echoed; : >ended) &
         progress() {{
             size=$(stat -c %s echoed)
             await -t 120 \"[ \\$(stat -c %s echoed) -gt $((size + 5 * {lines})) ]\"
         }}
         await '[ -s echoed ]'
         daemon=$(cat daemon-1-1.pid)
         for round in 1 2 3; do
             progress
             kill -9 $daemon
             await \"! grep -qs 'State:.[^Z]' /proc/$daemon/task/*/status\"
             {DAEMON} --guest 1 &
             daemon=$!
         done
         progress
         : >enough
         await -t 120 '[ -e ended ]'
         cmp sent echoed
         rm sent echoed"
    ));
    // The guest asked the first daemon for its second pair, and has not asked again.
    assert_eq!(stats(&board)["active_pairs"], 2);

    for (state, carrier) in [("down", 0), ("up", 1)] {
        board.sh(&format!("ip link set tap0 {state}"));
        guest.wait_for_log(&format!("carrier {carrier}"));
    }
    board.sh("echo 'touch /tmp/done' | socat -u - TCP:192.0.2.2:23");
    guest.finish();
    guest.destroy();
    board.assert_no_kernel_warning();
}

#[test]
fn root_and_guest_run_iperf3_both_ways_and_carry_on_after_kill_9() {
    // A small window keeps the sockets' buffers from holding most of so little.
    iperf3_and_kills(4, "--window 128K");
}

#[test]
#[ignore = "a soak"]
fn soak_root_and_guest_run_iperf3_with_32_mib_each_way_and_carry_on_after_kill_9() {
    iperf3_and_kills(32, "");
}

#[test]
fn two_guests_talk_across_a_bridge() {
    let board = Board::shared();
    board.sh("modprobe bridge; ip link add br0 up type bridge");
    let start =
        |id, script: &str| {
            board.guest(id).memory("128M").daemon("khv-net --bridge br0").start(&format!(
            "set -e; ip address add 198.51.100.{id}/24 dev eth0; ip link set eth0 up; {script}"
        ))
        };
    let server = start(2, "nc -l -p 4000 -e sh -c 'head -c 1048576 | md5sum'");
    let client = start(
        3,
        "head -c 1048576 /dev/urandom >/tmp/data; md5sum </tmp/data
         until nc 198.51.100.2 4000 </tmp/data 2>/dev/null; do sleep 0.5; done",
    );
    let sums = client.finish();
    let sums: Vec<_> = sums.lines().collect();
    assert!(sums.len() == 2 && sums[0] == sums[1], "{sums:?}");
    server.finish();

    server.destroy();
    client.destroy();
    board.wait_until("[ -z \"$(ls /sys/class/net/br0/brif)\" ]");
    board.assert_no_kernel_warning();
}
