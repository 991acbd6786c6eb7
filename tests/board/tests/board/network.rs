//! How khv-net follows the settings of the root's own network.

use khv_board_tests::Board;

#[test]
fn a_guest_has_its_bridges_mtu_and_a_link_that_was_set_down_stays_down_over_kill_9() {
    const DAEMON: &str = "khv-net --tap tap0 --bridge br0";
    let board = Board::shared();
    board.sh(
        "modprobe bridge; ip link add br0 up type bridge; ip link set br0 mtu 1400
         ip address add 192.0.2.1/24 dev br0",
    );
    let guest = board.guest(1).memory("128M").daemon(DAEMON).start(
        "set -e; cd /sys/class/net/eth0; ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up
         for carrier in 1 0 1; do
             until [ $(cat carrier) = $carrier ]; do sleep 0.2; done
             echo carrier $carrier
         done
         until ping -c 1 -W 5 -s 1372 192.0.2.1 >/dev/null; do :; done
         echo mtu $(cat mtu)",
    );
    guest.wait_for_log("carrier 1");
    board.sh("khv set 1 net link=down tx-rate=1M");
    guest.wait_for_log("carrier 0");
    board.sh("kill -KILL $(cat daemon-1-0.pid)");
    board.serve(1, DAEMON);

    let stats = || {
        let request = r#"echo '{"command":"stats"}' | socat -t 60 - UNIX:/run/khv/1/0.sock"#;
        board.json(request)["ok"]["device"].take()
    };
    let is_dropped = |_| {
        board.sh("! ping -c 1 -W 1 192.0.2.2");
        stats()["rx"]["dropped"] != 0
    };
    assert!((0..60).any(is_dropped));
    let after = stats();
    assert_eq!(after["link"], "down");
    assert_eq!(after["tx"]["rate"], 1 << 20);
    assert_eq!([&after["rx"]["frames"], &after["tx"]["frames"]], [0, 0]);

    board.sh("khv set 1 net link=up");
    let log = guest.finish();
    assert!(log.contains("mtu 1400"), "{log}");
}
