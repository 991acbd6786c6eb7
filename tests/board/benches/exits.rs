//! What a VM guest costs in exits to the hypervisor, and in its memory. See `docs/performance.md`.

use khv_board_tests::{Board, Kind};
use khv_rig::bench::{Bench, Sample};

const READ: &str = "fio --name=read --filename=/dev/vda --readonly --direct=1 --rw=randread \
    --bs=4k --size=4m --time_based --runtime=1h --output=/dev/null";

/// The growth of the exits and of the disk's requests, over two seconds.
fn growth(board: &Board) -> (f64, f64) {
    let snapshot = |script| {
        let stats = board.json(script);
        let requests = &stats["slots"][0]["daemon"]["queues"][0]["requests"];
        (
            stats["exits"].as_f64().unwrap(),
            requests.as_f64().unwrap_or(0.0),
        )
    };
    let before = snapshot("khv stats 1 --json");
    let after = snapshot("sleep 2; khv stats 1 --json");
    (after.0 - before.0, after.1 - before.1)
}

fn main() {
    let board = Board::builder().boot().with_guests(Kind::Vm, "512M");
    let start = |script: &str| {
        let guest = board.guest(1).append("root=/dev/vda ro");
        let guest = guest.daemon("khv-blk --disk /usr/share/khv/rootfs.img --read-only");
        guest.start(script)
    };
    let mut bench = Bench::new("exits");

    let guest = start("echo computing; while :; do :; done");
    guest.wait_for_log("computing");
    let case = bench.case("no I/O: exits", "in 2 s");
    let case = case.contender("computing", |_| Sample::new(growth(&board).0));
    case.limit(0.0, "computing").run();
    guest.destroy();

    let guest = start(READ);
    guest.wait_for_log("khv.run: start");
    // Until fio has been loaded, and reads in earnest.
    khv_rig::wait_until("fio to start", || growth(&board).1 > 300.0);
    let case = bench.case("disk: exits", "a request");
    case.contender("depth 1", |_| {
        let (exits, requests) = growth(&board);
        Sample::new(exits / requests)
    })
    .run();

    let cluster = &board.json("khv cluster list --json")[0];
    let [share, all] = ["hypervisor", "memory"].map(|name| cluster[name].as_f64().unwrap());
    let case = bench.case("the hypervisor's memory", "% of the cluster");
    let case = case.contender("512 MiB", |_| Sample::new(100.0 * share / all));
    case.limit(1.0, "512 MiB").run();
    bench.finish();
}
