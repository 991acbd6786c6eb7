//! What each basic step costs in the firmware, counted around the probe's own marks.

use khv_board_tests::{Board, Counter, Counts};
use khv_rig::bench::Bench;

const REPEATS: usize = 200;

/// In the order of `tests/guests/src/cost.rs`. The flag says that only the guest's own hart counts.
const STEPS: [(&str, bool); 7] = [
    ("SBI call", true),
    ("notify, by store", true),
    ("notify, by call", true),
    ("device interrupt to handler", true),
    ("acknowledgement: claim, status, ACK, completion", true),
    ("daemon's interrupt: injection and delivery", false),
    ("IPI: sending and delivery", false),
];

pub fn run(bench: &mut Bench) {
    let counter = Counter::new();
    let board = counter.watch(Board::builder().harts(3)).boot();
    board.create_probe(
        1,
        "--harts 2 --device /soc/rtc@101000",
        &format!("cost,{REPEATS}"),
    );
    board.serve(1, "khv-rng --poll off");
    board.finish_probe(1);
    let counts = counter.take();
    assert_eq!(counts.len(), (STEPS.len() + 1) * REPEATS);
    let mut steps = counts.chunks(REPEATS);
    let mut values = |pick: &dyn Fn(&Counts) -> u64| {
        Vec::from_iter(steps.next().unwrap().iter().map(|it| pick(it) as f64))
    };

    let mut case = bench.case("steps: in the firmware", "instructions");
    for (name, own) in STEPS {
        case = case.measured(
            name,
            &values(&|it| if own { it.own_firmware } else { it.firmware }),
        );
    }
    case.limit(500.0, STEPS[1].0).limit(500.0, STEPS[3].0).run();
    // The guest's hart spins in the firmware meanwhile, for as long as the root takes.
    let in_root = values(&|it| it.instructions - it.own_firmware);
    let case = bench.case("steps: in the root", "instructions");
    case.measured("synchronous access", &in_root).run();
}
