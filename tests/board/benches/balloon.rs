//! How fast memory moves between two Linux guests of a cluster. See `docs/performance.md`.

use std::time::Instant;

use khv_board_tests::Board;
use khv_rig::bench::{Bench, Sample};

const SMALL: u32 = 144;
const LARGE: u32 = 400;

fn main() {
    let board = Board::builder().boot();
    board.sh("khv cluster create c --memory 552M");
    for (id, size) in [(1, LARGE), (2, SMALL)] {
        (board.guest(id).memory("400M"))
            .flags("--cluster c --min-memory 144M")
            .daemon(&format!("khv-balloon --size {size}M"))
            .start("echo ready; sleep 100000")
            .wait_for_log("ready");
        board.sh(&format!("khv balloon {id} {size}M"));
    }

    // The cluster has no room for two large guests, so each page that one gets was the other's.
    let (mut from, mut to) = (1, 2);
    let swap = |_| {
        let start = Instant::now();
        board.sh(&format!(
            "khv balloon {from} {SMALL}M; khv balloon {to} {LARGE}M"
        ));
        (from, to) = (to, from);
        Sample::new(f64::from(LARGE - SMALL) / start.elapsed().as_secs_f64())
    };
    let mut bench = Bench::new("balloon");
    let case = bench.case("moved between guests", "MiB/s");
    case.contender("khv-balloon", swap).run();
    bench.finish();
}
