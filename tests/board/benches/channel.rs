//! What a channel costs in instructions, beside khv-vsock. See `docs/performance.md`.

use khv_board_tests::{Board, Counter, Counts};
use khv_rig::bench::{Bench, median};

const TRIPS: usize = 200;
const ROUNDS: usize = 3;
/// Sleeps for two seconds, so that the root's own commands are not counted.
const SETTLE: &str = "pet,200";

fn values(counts: &[Counts], pick: fn(&Counts) -> u64) -> Vec<f64> {
    assert_eq!(counts.len(), TRIPS);
    Vec::from_iter(counts.iter().map(|it| pick(it) as f64))
}

fn round_trip(board: &Board, counter: &Counter, by_vsock: bool) -> f64 {
    if by_vsock {
        board.create_probe(1, "", &format!("{SETTLE} vsock-ping,{TRIPS}"));
        board.create_probe(2, "", "vsock-pong");
        board.serve(
            1,
            "khv-vsock --poll off --uds-path ping --guest-cid 3 --peer 4=pong",
        );
        board.serve(
            2,
            "khv-vsock --poll off --uds-path pong --guest-cid 4 --peer 3=ping",
        );
    } else {
        board.create_probe(1, "--channel link", &format!("{SETTLE} ping,{TRIPS}"));
        board.create_probe(2, "--channel link", &format!("pong,{TRIPS}"));
    }
    board.sh("khv start 2");
    board.wait_for_log(2, "listening");
    board.finish_probe(1);
    board.sh("khv destroy 2");
    median(values(&counter.take(), |it| it.instructions))
}

/// Each side is counted on its own hart, in a run of its own.
fn doorbell(bench: &mut Bench, board: &Board, counter: &Counter) {
    let own = || median(values(&counter.take(), |it| it.own));
    board.create_probe(1, "--channel link", "pong,1000000");
    board.create_probe(2, "--channel link", &format!("pace,{TRIPS}"));
    board.sh("khv start 1; khv start 2");
    board.wait_for_log(2, "marked");
    let ringing = own();
    board.sh("khv destroy 1");
    let [pending, handler] = ["late-pending", "late-channel"].map(|scenario| {
        board.probe("--channel link", &format!("{scenario},{TRIPS}"));
        ringing + own()
    });
    (bench.case("a doorbell", "instructions"))
        .measured("the ring, with its return", &[ringing])
        .measured("to the peer's trap", &[pending])
        .measured("to its handler, with the claim", &[handler])
        .limit(1200.0, "to its handler, with the claim")
        .run();
}

fn main() {
    let counter = Counter::new();
    let board = counter.watch(Board::builder().harts(3)).boot();
    board.sh("khv channel create link --size 64K");
    let mut medians = [Vec::new(), Vec::new()];
    for turn in 0..2 * ROUNDS {
        medians[turn % 2].push(round_trip(&board, &counter, turn % 2 == 1));
    }
    let mut bench = Bench::new("channel");
    (bench.case("a round trip of 64 bytes", "instructions"))
        .measured("khv-vsock", &medians[1])
        .measured("channel", &medians[0])
        .limit(median(medians[1].clone()) / 20.0, "channel")
        .run();
    doorbell(&mut bench, &board, &counter);
    bench.finish();
}
