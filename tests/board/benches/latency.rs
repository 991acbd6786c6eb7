//! The most instructions that a sealed guest's hart runs on the way to an interrupt's handler, alone
//! and beside the worst neighbours. See `docs/performance.md`.

use khv_board_tests::{Board, Counter};
use khv_rig::bench::Bench;
use xtask::kernel::Kernel;
use xtask::workspace::Workspace;

const INTERRUPTS: usize = 5000;
const SCENARIOS: [(&str, &str); 2] = [("timer", "late-timer"), ("channel", "late-channel")];
/// Guest 4 comes and goes. The root's harts take up each of its seals.
const CHURN: &str = "while :; do
        khv create 4 --memory 4M --sealed --channel link --kernel /usr/share/khv/tests/probe --append probe=off
        khv start 4; khv wait 4; khv destroy 4; echo >>lives
    done";

fn worst(board: &Board, counter: &Counter, scenario: &str) -> f64 {
    board.probe(
        "--sealed --channel link",
        &format!("{scenario},{INTERRUPTS}"),
    );
    let counts = counter.take();
    assert_eq!(counts.len(), INTERRUPTS);
    counts.iter().map(|it| it.own).max().unwrap() as f64
}

fn main() {
    let flooder = Kernel::riscv().unwrap().module(
        &Workspace::load().unwrap(),
        "tests/board/flooder",
        "flooder.ko",
    );
    let (flooder, mut bench) = (flooder.unwrap(), Bench::new("latency"));
    for (harts, cpu) in [("Sstc", "rv64"), ("no Sstc", "rv64,sstc=false")] {
        let counter = Counter::new();
        let board = counter.watch(Board::builder().harts(6).cpu(cpu)).boot();
        board.copy_in(&flooder);
        board.create_probe(2, "--channel link:4K", "pace,0");
        board.sh("khv harts --pool 4; khv start 2");
        let alone = SCENARIOS.map(|(_, scenario)| worst(&board, &counter, scenario));

        board.create_probe(3, "--harts 2 --channel link", "storm");
        board.sh(&format!("khv start 3; insmod flooder.ko; {CHURN} &"));
        for ((interrupt, scenario), alone) in SCENARIOS.into_iter().zip(alone) {
            board.sh(": >lives");
            let beside = worst(&board, &counter, scenario);
            assert_ne!(
                board.sh("cat lives"),
                "",
                "no neighbour was sealed meanwhile"
            );
            (bench.case(
                &format!("{interrupt} to handler, {harts}: worst case"),
                "instructions",
            ))
            .measured("alone", &[alone])
            .measured("beside floods", &[beside])
            .limit(2.0 * alone, "beside floods")
            .run();
        }
    }
    bench.finish();
}
