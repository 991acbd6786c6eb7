//! Guests on a switch.

use khv_board_tests::Board;
use khv_metrics_tests::assert_promtool_passes;

const SWITCH: &str = "khv-net --switch lan & echo $! >switch.pid
    await 'khv stats /run/khv/switches/lan/socket'";

#[test]
fn two_linux_guests_talk_through_a_switch_and_survive_its_kill_9() {
    let board = Board::shared();
    board.sh("copy-rootfs server.img; copy-rootfs client.img");
    board.sh(SWITCH);
    let guest = |number, disk: &str| {
        let guest = board.guest(number).memory("192M").append("root=/dev/vda");
        guest
            .daemon(&format!("khv-blk --disk {disk}.img"))
            .daemon("khv-net --switch lan")
    };
    let server = guest(1, "server").start(
        "set -e; ip address add 192.0.2.1/24 dev eth0; ip link set eth0 up
         socat -t 300 TCP-LISTEN:7,fork,reuseaddr EXEC:cat",
    );
    // One connection carries numbered lines, and its second half waits for the link to come back.
    let client = guest(2, "client").start(
        "set -e; ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up
         pulled() { until [ $(cat /sys/class/net/eth0/carrier) = $1 ]; do sleep 0.2; done; }
         { seq 50000; echo halfway >&2; pulled 0; echo unplugged >&2; pulled 1; seq 50001 100000; } |
             socat -t 300 - TCP:192.0.2.1:7,retry=300 >/tmp/echo
         seq 100000 | cmp - /tmp/echo; echo intact",
    );
    client.wait_for_log("halfway");
    board.sh("khv set 2 net link=down");
    client.wait_for_log("unplugged");
    board.sh("kill -KILL $(cat switch.pid); await 'khv show 2 --json | grep -q no-daemon'");
    board.sh(SWITCH);
    board.wait_until("khv stats 2 | grep -q 'link  *down' && khv stats 1 | grep -q 'link  *up'");

    let page = board.sh("khv metrics");
    assert_promtool_passes(&page);
    for line in [
        "khv_guest_running{guest=\"1\"} 1\n",
        "khv_net_link_up{guest=\"2\",slot=\"1\"} 0\n",
        "khv_switch_ports{socket=\"/run/khv/switches/lan/socket.ctl\"} 2\n",
    ] {
        assert!(page.contains(line), "{line}{page}");
    }

    board.sh("khv set 2 net link=up");
    assert!(client.finish().contains("intact"));
    client.destroy();
    server.destroy();
    let stats = board.json("khv stats /run/khv/switches/lan/socket --json");
    assert_eq!(stats["device"]["ports"], 0);
    board.sh("! grep /dev/khv /proc/$(cat switch.pid)/maps");
}

#[test]
fn khv_run_joins_a_switch_and_says_how_to_start_one_that_is_missing() {
    const RUN: &str =
        "khv run --kernel /usr/share/khv/tests/probe --memory 16M --append probe=off --switch lan";
    let board = Board::shared();
    let refusal = board.sh(&format!("! {RUN} 2>&1"));
    assert!(
        refusal.contains("start it with `khv-net --switch lan &`"),
        "{refusal}"
    );
    board.sh(SWITCH);
    board.sh(RUN);
}
