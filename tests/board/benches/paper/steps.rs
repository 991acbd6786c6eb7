//! What each basic step costs in the firmware, counted around the probe's own marks.

use khv_board_tests::{Board, Counter, Counts, Interrupts, Kind};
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
    uart(bench, board, &counter);
    doorbells(bench);
    clock_without_csr(bench);
}

/// A byte through the UART after a look at its status, on all harts, so with the daemon's work.
fn uart(bench: &mut Bench, mut board: Board, counter: &Counter) {
    let mut case = bench.case("steps: a UART's byte", "instructions");
    for (kind, name) in [(Kind::BareMetal, "bare metal"), (Kind::Vm, "VM")] {
        board = board.with_guests(kind, "32M");
        board.create_probe(1, "", &["flood-cost,20000"; 5].join(" "));
        board.sh("khv-console --guest 1 --uart &");
        board.finish_probe(1);
        let each = Vec::from_iter(
            counter
                .take()
                .iter()
                .map(|it| it.instructions as f64 / 20_000.0),
        );
        case = case.measured(name, &each);
    }
    case.limit(1500.0, "bare metal").limit(1500.0, "VM").run();
}

/// A probe's disk read on all harts, with each kind of doorbell, in turns.
fn doorbells(bench: &mut Bench) {
    let kinds = [
        ("APLIC", Interrupts::Aplic),
        ("IPI, on a PLIC", Interrupts::Plic),
    ];
    let mut values = [Vec::new(), Vec::new()];
    for index in [0, 1, 1, 0] {
        let counter = Counter::new();
        let board = counter
            .watch(Board::builder().harts(2).interrupts(kinds[index].1))
            .boot();
        board.sh("truncate -s 1M /tmp/disk.img");
        board.create_probe(1, "", &format!("read-cost,{REPEATS}"));
        board.serve(1, "khv-blk --disk /tmp/disk.img --poll off");
        board.finish_probe(1);
        values[index].extend(counter.take().iter().map(|it| it.instructions as f64));
    }
    let case = bench.case("steps: a read, by doorbell", "instructions");
    case.measured(kinds[0].0, &values[0])
        .measured(kinds[1].0, &values[1])
        .run();
}

/// `rdtime` on harts that lack that CSR, as the U74 does, with and without the short path.
fn clock_without_csr(bench: &mut Bench) {
    let mut case = bench.case("steps: reading the time by a trap", "instructions");
    let sifive_u = || Board::builder().interrupts(Interrupts::SifiveU);
    let long_way =
        sifive_u().edit_firmware("lib/sbi/khv/park.c", "if (khv_time_register)", "if (false)");
    for (name, builder) in [("OpenSBI's way", long_way), ("short path", sifive_u())] {
        let counter = Counter::new();
        counter
            .watch(builder)
            .boot()
            .probe("", &format!("time-cost,{REPEATS}"));
        let counts = counter.take();
        case = case.measured(
            name,
            &Vec::from_iter(counts.iter().map(|it| it.own_firmware as f64)),
        );
    }
    case.run();
}
