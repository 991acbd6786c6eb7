//! A guest's start and a hart's move, beside the same steps under KVM on the same board.

use khv_board_tests::{Board, quote};
use khv_rig::bench::{Bench, Sample, median};

/// Prints `!` with the SBI debug console, and powers off.
const PAYLOAD: [u32; 12] = [
    0x4442_48b7, // lui a7, 0x44424
    0x34e8_8893, // addi a7, a7, 0x34e
    0x0020_0813, // li a6, 2
    0x0210_0513, // li a0, '!'
    0x0000_0073, // ecall
    0x5352_58b7, // lui a7, 0x53525
    0x3548_8893, // addi a7, a7, 0x354
    0x0000_0813, // li a6, 0
    0x0000_0513, // li a0, 0
    0x0000_0593, // li a1, 0
    0x0000_0073, // ecall
    0x0000_006f, // j .
];

const QEMU: &str = "qemu-system-riscv64 -accel kvm -M virt -m 256M -nodefaults -display none";
const BEGIN: &str = "began=$EPOCHREALTIME";
const END: &str = "echo took $began $EPOCHREALTIME";

fn main() {
    let mut bench = Bench::new("lifecycle");
    // Two harts for the root and for its KVM guest, one for each KHV guest, and one to move.
    let board = Board::builder()
        .harts(5)
        .packages(&["qemu-system-riscv"])
        .boot();
    board.sh("modprobe kvm; khv harts --pool 3");
    start(&mut bench, &board);
    moves(&mut bench, &board);
    bench.finish();
}

/// The milliseconds between the two times of a `took` line.
fn milliseconds(output: &str) -> f64 {
    let mut words = output
        .split_whitespace()
        .skip_while(|word| *word != "took")
        .skip(1);
    let mut time = || {
        words
            .next()
            .and_then(|word| word.parse::<f64>().ok())
            .expect(output)
    };
    -1000.0 * (time() - time())
}

/// KHV's clock runs on until `khv wait` has seen the guest power off; KVM's stops at its first byte.
fn start(bench: &mut Bench, board: &Board) {
    const CASE: &str = "start to first instruction";
    if !bench.wants(CASE) {
        return;
    }
    board.write("payload", PAYLOAD.map(u32::to_le_bytes).as_flattened());
    let create = "khv create 1 --memory 256M --kernel payload --flat";
    let run = format!("khv start 1; khv wait 1; {END}; khv destroy 1");
    let kvm = format!(
        "{BEGIN}; {QEMU} -kernel payload -serial stdio </dev/null | {{ read -rn 1; {END}; }}"
    );
    let time = |script: &str| Sample::new(milliseconds(&board.sh(script)));
    // Brings QEMU into the page cache.
    time(&kvm);
    bench
        .case(CASE, "ms")
        .contender("khv start", |_| time(&format!("{create}; {BEGIN}; {run}")))
        .contender("khv create and start", |_| {
            time(&format!("{BEGIN}; {create}; {run}"))
        })
        .contender("QEMU with KVM", |_| time(&kvm))
        .at_most(0.2, "khv start", "QEMU with KVM")
        .compare("khv create and start", "QEMU with KVM")
        .run();
}

/// The sample guest's shell, behind two FIFOs in the root.
struct Shell<'a>(&'a Board, &'a str);

impl<'a> Shell<'a> {
    /// `command` is to connect its standard streams to the guest's console.
    fn open(board: &'a Board, name: &'a str, command: &str) -> Self {
        board.sh(&format!(
            "mkfifo {name}.in {name}.out; {command} <>{name}.in 1<>{name}.out &"
        ));
        let shell = Self(board, name);
        shell.read_until("BusyBox*");
        shell
    }

    fn read_until(&self, pattern: &str) -> String {
        let Self(board, name) = self;
        board.sh(&format!("while read -r line; do case $line in {pattern}) break; esac; done <{name}.out; echo \"$line\""))
    }

    fn send(&self, script: &str) {
        self.0.sh(&format!("echo {} >{}.in", quote(script), self.1));
    }

    fn time(&self, script: &str) -> f64 {
        self.send(script);
        milliseconds(&self.read_until("took\\ [0-9]*"))
    }
}

fn moves(bench: &mut Bench, board: &Board) {
    const MOVE: &str = "hart move";
    const FOLLOW: &str = "hart follows the load";
    if !bench.wants(MOVE) && !bench.wants(FOLLOW) {
        return;
    }
    let [first, second] = ["1", "2"].map(|id| {
        board.sh(&format!(
            "cd /usr/share/khv; khv create {id} --max-harts 2 --kernel Image --initrd initrd.img --append quiet
             khv-console --guest {id} & khv start {id}"
        ));
        Shell::open(board, id, &format!("khv console {id}"))
    });

    if bench.wants(MOVE) {
        let boot = "-kernel /usr/share/khv/Image -initrd /usr/share/khv/initrd.img -append quiet";
        // Booted only if it is one of the contenders that were asked for.
        let kvm = std::cell::LazyCell::new(|| {
            Shell::open(
                board,
                "kvm",
                &format!("{QEMU} -smp 2 {boot} -serial stdio -pidfile kvm.pid"),
            )
        });
        let switch = |cpu: &str, to| {
            format!("{BEGIN}; echo {to} >/sys/devices/system/cpu/cpu{cpu}/online && {END}")
        };
        let [off, on] = [0, 1].map(|to| switch("1", to));
        // Reading the clock in user mode is an illegal instruction in this KVM guest.
        let [kvm_off, kvm_on] = [&off, &on].map(|script| {
            script.replace(
                "$EPOCHREALTIME",
                "$(read -r now _ </proc/uptime; echo $now)",
            )
        });
        let root_cpu =
            board.sh("grep -l 1 /sys/devices/system/cpu/cpu*/online | tail -n 1 | tr -dc 0-9");
        let native = |to| milliseconds(&board.sh(&switch(&root_cpu, to)));
        let typical = |once: &dyn Fn() -> f64| Sample::new(median([once(), once(), once()]));
        // A CPU's first time online is slower.
        for script in [&on, &off] {
            second.time(script);
        }
        first.time(&on);
        let there_and_back =
            || first.time(&off) + second.time(&on) + second.time(&off) + first.time(&on);
        bench
            .case(MOVE, "ms")
            .contender("between KHV guests", |_| {
                typical(&|| there_and_back() / 2.0)
            })
            .contender("native offline and online", |_| {
                typical(&|| native(0) + native(1))
            })
            .contender("the same in a KVM guest", |_| {
                typical(&|| kvm.time(&kvm_off) + kvm.time(&kvm_on))
            })
            .at_most(1.2, "between KHV guests", "native offline and online")
            .compare("between KHV guests", "the same in a KVM guest")
            .run();
        first.time(&off);
        board.sh("[ ! -e kvm.pid ] || kill $(cat kvm.pid)");
    }
    if bench.wants(FOLLOW) {
        follow(bench, FOLLOW, [&first, &second]);
    }
}

/// Ends the load in one guest, starts it in the other, and times that one until it has the hart.
fn follow(bench: &mut Bench, case: &str, mut guests: [&Shell<'_>; 2]) {
    let load = format!(
        "{BEGIN}; yes >/dev/null & one=$!; yes >/dev/null & two=$!; grep -q took </tmp/moves; {END}"
    );
    for guest in guests {
        guest.time(&format!(
            "mkfifo /tmp/moves; khv-hartd 2<>/tmp/moves & {BEGIN}; {END}"
        ));
    }
    guests[0].time(&load);
    bench
        .case(case, "ms")
        .contender("khv-hartd", |_| {
            guests[0].send("kill $one $two");
            guests.swap(0, 1);
            Sample::new(guests[0].time(&load))
        })
        .limit(2000.0, "khv-hartd")
        .run();
}
