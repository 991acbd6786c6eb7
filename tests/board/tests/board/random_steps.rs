//! Random steps of guests' lives, after which everything must be back. `KHV_SEED` picks the steps.

use std::collections::BTreeSet;

use khv_board_tests::Board;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Create,
    Io,
    Panic,
    MoveHarts,
    CleanStop,
    ForcedStop,
    KillDaemon,
    KillCommand,
    Destroy,
}

/// What a guest does when it is started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// Checked I/O, then waits for the power button.
    Probe,
    /// Checked I/O, then takes what harts it can and spins with interrupts off.
    Spinner,
    /// Checked I/O, then a crash.
    Crasher,
    /// Checked I/O on a disk, without end.
    Linux,
}

const LINUX_SCRIPT: &str = "while head -c 4096 /dev/urandom >/tmp/a
    dd if=/tmp/a of=/dev/vda bs=4k oflag=direct 2>/dev/null &&
    dd if=/dev/vda bs=4k count=1 iflag=direct 2>/dev/null | cmp - /tmp/a
do echo ordered; sleep 0.5; done
echo c >/proc/sysrq-trigger";

struct Soak<'a> {
    board: &'a Board,
    random: u64,
    /// By guest number.
    kinds: [Kind; 4],
    taken: BTreeSet<Step>,
}

impl Soak<'_> {
    fn below(&mut self, limit: u64) -> u64 {
        self.random = self
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.random >> 33) % limit
    }

    fn step(&mut self) {
        let id = 1 + self.below(3) as usize;
        let guests = self.board.json("khv list --json");
        let guest = guests
            .as_array()
            .unwrap()
            .iter()
            .find(|guest| guest["guest"] == id);
        let running = guest.is_some_and(|guest| guest["state"] == "running");
        let step = match (self.below(10), guest, running) {
            (0, ..) => Step::MoveHarts,
            (1, ..) => Step::KillCommand,
            (_, None, _) => Step::Create,
            (2 | 3, ..) => Step::Destroy,
            (_, _, false) if self.kinds[id] == Kind::Crasher => Step::Panic,
            (_, _, false) => Step::Io,
            (4 | 5, ..) => Step::KillDaemon,
            (6..9, ..) if self.kinds[id] != Kind::Spinner => Step::CleanStop,
            _ => Step::ForcedStop,
        };
        println!("guest {id}: {step:?}");
        self.taken.insert(step);
        self.take(step, id, guest);
    }

    fn take(&mut self, step: Step, id: usize, guest: Option<&Value>) {
        let serve = self.serve(id, guest);
        let run = |script: &str| drop(self.board.sh(script));
        match step {
            Step::Create => {
                let create = self.create(id);
                self.unless_out_of_harts(&create);
            }
            Step::Io => self.start(id, &serve),
            Step::Panic => {
                self.start(id, &serve);
                assert_eq!(self.board.try_sh(&format!("khv wait {id}")).status, 4);
            }
            Step::MoveHarts => {
                let count = self.below(3);
                self.unless_out_of_harts(&match guest.filter(|_| count != 0) {
                    Some(_) => format!("khv resize {id} --harts {count}"),
                    None => format!("khv harts --pool {count}"),
                });
            }
            // A press that comes before the guest listens is held for it.
            Step::CleanStop => run(&format!("khv stop {id} --timeout 100; khv wait {id}")),
            Step::ForcedStop => {
                run(&format!("khv stop --force {id}"));
                assert_eq!(self.board.state(id), "forced");
            }
            Step::KillDaemon => {
                let pid = &guest.unwrap()["slots"][0]["pid"];
                run(&format!("kill -KILL {pid}; {}", self.kinds[id].daemon(id)));
                run(&format!(
                    "await \"khv show {id} | grep '^0 .*ready' | grep -qv ' {pid} '\""
                ));
                if self.kinds[id] == Kind::Linux {
                    self.await_io(id, "");
                }
            }
            Step::KillCommand => self.kill_command(id, guest),
            Step::Destroy => run(&format!("khv destroy {id}")),
        }
    }

    fn create(&mut self, id: usize) -> String {
        let kind = match self.below(16) {
            0 => Kind::Linux,
            1..4 => Kind::Spinner,
            4..8 => Kind::Crasher,
            _ => Kind::Probe,
        };
        self.kinds[id] = kind;
        let memory = 2 + 2 * self.below(20);
        let probe = |then| {
            format!(
                "--memory {memory}M --kernel tests/probe --append 'probe=ordered,5 probe={then}'"
            )
        };
        let boot = match kind {
            Kind::Probe => probe("idle"),
            Kind::Spinner => probe("spin"),
            Kind::Crasher => probe("crash"),
            Kind::Linux => "--memory 128M --kernel Image --initrd initrd.img \
                            --append \"quiet khv.run=$(base64 -w0 /work/linux)\""
                .into(),
        };
        format!("cd /usr/share/khv; khv create {id} --name g{id} --max-harts 2 {boot}")
    }

    /// What starts the guest's daemon, if it has none.
    fn serve(&self, id: usize, guest: Option<&Value>) -> String {
        match guest.is_some_and(|guest| guest["slots"][0]["pid"].is_null()) {
            true => self.kinds[id].daemon(id),
            false => String::new(),
        }
    }

    fn start(&self, id: usize, serve: &str) {
        self.await_io(id, &format!("{serve} khv start {id}"));
    }

    /// Runs a script, and waits until the guest has reported more I/O than before it.
    fn await_io(&self, id: usize, script: &str) {
        self.board.sh(&format!(
            "rounds() {{ khv logs {id} | grep -c ordered || true; }}
             before=$(rounds)
             {script}
             while [ $(rounds) = $before ]; do
                 khv list | grep -q '^{id} .* running' || [ $(rounds) != $before ]
                 sleep 0.1
             done"
        ));
    }

    fn kill_command(&mut self, id: usize, guest: Option<&Value>) {
        let command = match (guest, self.below(3)) {
            (None, _) => self.create(id),
            (_, 0) => format!("khv destroy {id}"),
            (_, 1) => format!("khv stop --force {id}"),
            _ => format!("khv harts --pool {}", self.below(2)),
        };
        let delay = self.below(250);
        self.board.sh(&format!(
            "{command} & sleep 0.{delay:03}; kill -KILL $! || true; wait $! || true"
        ));
        // A guest's name must lead to it, whatever was cut short.
        self.board.sh(&format!(
            "[ ! -e /dev/khv{id} ] || [ $(readlink /run/khv/names/g{id}) = {id} ]"
        ));
    }

    fn unless_out_of_harts(&self, script: &str) {
        let output = self.board.try_sh(script);
        assert!(
            output.status == 0 || output.stderr.contains("can be had"),
            "{script}: {output:?}"
        );
    }
}

impl Kind {
    fn daemon(self, id: usize) -> String {
        match self {
            Self::Linux => format!("khv-blk --guest g{id} --disk disk{id} &"),
            _ => format!("khv-rng --guest g{id} &"),
        }
    }
}

/// Gives the kinds of step that were taken. The board needs 5 harts.
fn soak(board: &Board, steps: u32) -> BTreeSet<Step> {
    let seed = std::env::var("KHV_SEED").map_or(1, |seed| seed.parse().unwrap());
    board.write("linux", LINUX_SCRIPT);
    board.sh("truncate -s 1M disk1 disk2 disk3");
    // Each open descriptor, mapping and guest holds a reference to the module.
    let state =
        "await '! pidof khv khv-rng khv-blk' >/dev/null; await 'grep -qx 0 /sys/module/khv/refcnt'
                 grep -c /run/khv /proc/net/unix || true";
    let before = (board.inventory(), board.sh(state));

    let mut soak = Soak {
        board,
        random: seed,
        kinds: [Kind::Probe; 4],
        taken: BTreeSet::new(),
    };
    (0..steps).for_each(|_| soak.step());

    board.sh(
        "for id in 1 2 3; do [ ! -e /dev/khv$id ] || khv destroy $id; done; khv harts --pool 0",
    );
    assert_eq!((board.inventory(), board.sh(state)), before);
    // The whole pool is one range again, and every hart can be lent.
    board.probe("--memory 1G --harts 4", "off");
    board.assert_no_kernel_warning();
    soak.taken
}

#[test]
fn fifty_random_steps_leave_every_hart_page_and_descriptor_back() {
    // The same kind of board as in `isolation.rs`, so that the two share it.
    let board = Board::builder().harts(5).cpu("rv64,v=true").shared();
    let taken = soak(&board, 50);
    assert!(taken.len() >= 8, "only {taken:?}");
}

#[test]
#[ignore = "takes many minutes"]
fn soak_a_thousand_random_steps_leave_every_hart_page_and_descriptor_back() {
    let board = Board::builder().harts(5).boot();
    assert_eq!(soak(&board, 1000).len(), 9);
}

#[test]
#[ignore = "builds a kernel, and takes minutes"]
fn soak_lockdep_and_kasan_find_nothing_in_the_root() {
    let board = Board::builder().harts(5).checked_kernel().boot();
    // What the random steps leave out: a seal, a device, a cluster and unloading.
    board.sh("khv cluster create vms --memory 64M");
    for kind in ["--sealed", "--cluster vms"] {
        let flags = format!("{kind} --device /soc/rtc@101000");
        board.create_probe(1, &flags, "ordered,5 alarms,2,5");
        board.serve(1, "khv-rng");
        board.finish_probe(1);
    }
    board.sh("khv cluster destroy vms; await 'rmmod khv'; insmod /opt/khv/khv.ko");
    board.assert_no_kernel_warning();

    let taken = soak(&board, 50);
    assert!(taken.len() >= 8, "only {taken:?}");
    // Lockdep switches itself off when it finds something, or runs out of room.
    board.sh(
        "grep -q 'debug_locks: *1$' /proc/lockdep_stats; grep -q ' kasan_report$' /proc/kallsyms",
    );
}
