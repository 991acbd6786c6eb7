//! Consoles and vsock connections that lose nothing when a guest or a daemon stops.

use khv_board_tests::Board;

#[test]
fn a_named_port_outlasts_a_kill_and_its_guest_and_leaves_nothing_to_the_next() {
    let board = Board::shared();
    // More than the backlog and the ring hold, so the guest waits until the second daemon comes.
    let guest = board
        .guest(1)
        .daemon("khv-console --port data --port unread --backlog 4K --size 80x24")
        .start(
            "set -e
             until [ -e /dev/vport*p2 ]; do sleep 0.1; done
             set -- /dev/vport*p1 /dev/vport*p2
             seq 100000 >text
             echo secret >$2
             dd if=text of=$1 bs=4k 2>/dev/null
             stty size </dev/hvc0",
        );
    board.sh("seq 100000 >expected; khv set 1 console size=132x43");
    board.wait_until("test -s /run/khv/1/port-data.to-host");

    // The reader takes one byte, and the rest only once the guest is gone and another has its place.
    board.sh("kill -9 $(cat daemon-1-0.pid); mkfifo go
         await '! khv set 1 console log-level=info 2>/dev/null'
         khv-console --guest 1 --port data --port unread --backlog 1M --size 80x24 &
         await 'khv set 1 console log-level=info'
         { socat -u unix:/run/khv/1/port-data - | { dd bs=1 count=1 2>/dev/null; cat go -; } >got
           touch done; } &
         await 'test -s got'");
    assert_eq!(guest.finish(), "43 132\n");
    guest.destroy();

    let next = board.guest(1).daemon("khv-console --port unread");
    let next = next.create("true");
    board.sh(": >go; await 'test -e done'; cmp expected got");
    let stats = board.json("khv stats 1 --json");
    let port = &stats["slots"][0]["daemon"]["device"]["ports"][1];
    assert_eq!(port["backlog_bytes"], 0, "{stats}");
    next.destroy();
}
