//! What a running disk, and a guest that only computes, cost in KHV's traps. See `docs/performance.md`.
//!
//! These are counts, so they carry over from the emulated board better than times do.

use std::cell::RefCell;

use khv_board_tests::{Board, Guest};
use khv_rig::bench::{Bench, Sample};

const COUNTERS: [&str; 4] = ["traps", "doorbells", "interrupts", "sync_accesses"];
const WORKLOADS: [&str; 5] = [
    "depth 1",
    "depth 32",
    "depth 32, batched",
    "computing",
    "polled",
];
const COMPUTING: usize = 3;
/// Not Linux's, but that of a second guest, which uses khv-guest.
const POLLED: usize = 4;

/// The root picks each run's workload by making the disk grow, which the guest sees without I/O.
/// The guest then rests, so that the root counts from a standstill to a standstill.
const SCRIPT: &str = r#"
    reads() {
        fio --name=read --filename=/dev/vdb --direct=1 --ioengine=libaio --rw=randread --bs=4k \
            --size=4m --output=/dev/null "$@"
    }
    workload() {
        case $1 in
        0) reads --iodepth=1 ;;
        1) reads --iodepth=32 ;;
        2) reads --iodepth=32 --iodepth_batch_submit=32 --iodepth_batch_complete_min=32 ;;
        3) head -c 2097152 /dev/zero | sha256sum >/dev/null ;;
        esac
    }
    read -r done </sys/block/vdb/size
    workload 2; workload 3; sleep 0.1; echo warm
    while sleep 0.1; do
        read -r size </sys/block/vdb/size
        [ "$size" = "$done" ] && continue
        echo "start $size."; sleep 1
        workload $((size % 4))
        echo "end $size."; done=$size
    done"#;

struct Counting<'a> {
    board: &'a Board,
    guest: Guest<'a>,
    sectors: usize,
    /// For each workload and round, each counter's growth: per request, if there were any.
    runs: [Vec<[f64; 4]>; 5],
}

impl Counting<'_> {
    /// The counters, and the requests that the guest's disks have completed.
    fn snapshot(&self, guest: u32, disks: usize) -> ([f64; 4], f64) {
        let stats = self.board.json(&format!("khv stats {guest} --json"));
        let requests = |slot: usize| {
            stats["slots"][slot]["daemon"]["queues"][0]["requests"]
                .as_f64()
                .unwrap()
        };
        (
            COUNTERS.map(|name| stats[name].as_f64().unwrap()),
            (0..disks).map(requests).sum(),
        )
    }

    fn run(&mut self, workload: usize) -> [f64; 4] {
        self.sectors = (self.sectors + 1).next_multiple_of(4) + workload;
        self.board
            .sh(&format!("truncate -s {} data.img", self.sectors * 512));
        self.guest.wait_for_log(&format!("start {}.", self.sectors));
        let (before, requests_before) = self.snapshot(1, 2);
        self.guest.wait_for_log(&format!("end {}.", self.sectors));
        let (after, requests_after) = self.snapshot(1, 2);
        let requests = requests_after - requests_before;
        assert_eq!(
            requests == 0.0,
            workload == COMPUTING,
            "{requests} requests"
        );
        std::array::from_fn(|counter| (after[counter] - before[counter]) / requests.max(1.0))
    }

    fn run_polled(&self) -> [f64; 4] {
        self.board.sh("truncate -s 1M polled.img");
        self.board.create_probe(2, "", "polled,1000000,0");
        self.board
            .serve(2, "khv-blk --disk polled.img --poll always");
        self.board.sh("khv start 2");
        self.board.wait_for_log(2, "verified");
        let (before, requests_before) = self.snapshot(2, 1);
        let (after, requests_after) = khv_rig::wait_for("1024 requests", || {
            Some(self.snapshot(2, 1)).filter(|(_, requests)| requests - requests_before >= 1024.0)
        });
        self.board.sh("khv destroy 2");
        let requests = requests_after - requests_before;
        std::array::from_fn(|counter| (after[counter] - before[counter]) / requests)
    }

    /// One run gives every counter, so later cases reuse the runs of the first.
    fn sample(&mut self, workload: usize, round: usize, counter: usize) -> Sample {
        if self.runs[workload].len() == round {
            let run = match workload {
                POLLED => self.run_polled(),
                _ => self.run(workload),
            };
            self.runs[workload].push(run);
        }
        Sample::new(self.runs[workload][round][counter])
    }
}

fn main() {
    let board = Board::builder().boot();
    board.sh("copy-rootfs root.img; head -c 8388608 /dev/zero >data.img");
    let guest = (board.guest(1).append("root=/dev/vda ro"))
        .daemon("khv-blk --disk root.img --read-only")
        .daemon("khv-blk --disk data.img")
        .start(SCRIPT);
    guest.wait_for_log("warm");
    let counting = &RefCell::new(Counting {
        board: &board,
        guest,
        sectors: 16384,
        runs: Default::default(),
    });
    let contender = |workload, counter| {
        let mut rounds = 0..;
        move |_| {
            counting
                .borrow_mut()
                .sample(workload, rounds.next().unwrap(), counter)
        }
    };

    let mut bench = Bench::new("traps");
    for (counter, name) in COUNTERS.into_iter().enumerate() {
        let mut case = bench.case(&format!("disk: {name}"), "a request");
        for workload in (0..COMPUTING).chain([POLLED]) {
            let label = WORKLOADS[workload];
            case = case.contender(label, contender(workload, counter));
            case = match (name, workload) {
                ("traps", 0) => case.limit(4.0, label),
                ("traps", 2) => case.limit(0.5, label),
                ("sync_accesses", _) | (_, POLLED) => case.limit(0.0, label),
                _ => case,
            };
        }
        case.run();
    }
    let label = WORKLOADS[COMPUTING];
    bench
        .case("no I/O: traps", "in all")
        .contender(label, contender(COMPUTING, 0))
        .limit(0.0, label)
        .run();
    bench.finish();
}
