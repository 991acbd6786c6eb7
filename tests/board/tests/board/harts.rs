//! Harts on their way between the root, the pool and guests.

use khv_board_tests::{Board, Kind, test_both_kinds};

test_both_kinds! {
    a_guest_takes_spare_harts_first_and_each_returns_to_where_it_came_from,
    a_guest_always_gets_its_minimum_and_never_more_than_its_maximum,
    the_legacy_calls_work_and_a_suspended_hart_is_reported,
}

const CREATE: &str = "khv create 2 --memory 2M --kernel /usr/share/khv/tests/probe";

/// How many harts are in each of these places.
fn count<const N: usize>(board: &Board, places: [&str; N]) -> [usize; N] {
    let harts = board.json("khv harts --json");
    places.map(|place| {
        harts
            .as_array()
            .unwrap()
            .iter()
            .filter(|hart| hart["place"] == place)
            .count()
    })
}

fn a_guest_takes_spare_harts_first_and_each_returns_to_where_it_came_from(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    let places = ["root", "spare", "reserved"];
    for (command, expected) in [
        ("khv harts --pool 1", [3, 1, 0]),
        (&format!("{CREATE} {} --harts 2", kind.flags()), [2, 0, 2]),
        ("khv resize 2 --harts 3", [1, 0, 3]),
        ("khv destroy 2", [3, 1, 0]),
        ("khv harts --pool 3", [1, 3, 0]),
        ("khv harts --pool 0", [4, 0, 0]),
    ] {
        board.sh(command);
        assert_eq!(count(&board, places), expected, "after {command}");
        assert_eq!(board.sh("nproc").trim(), expected[0].to_string());
    }
    board.assert_refused("khv harts --pool 4", &["4 harts in the pool", "only 3"]);
}

#[test]
fn a_hart_that_the_root_is_owed_comes_back_from_the_guest_that_took_it_next() {
    let board = Board::shared();
    let empty = board.inventory();
    // Guest 2 either reserves the hart, or only borrows it.
    for flags in ["--hart-ids 2", "--hart-ids 0 --max-harts 2"] {
        board.create_probe(1, "--hart-ids 2,3", "spin");
        board.sh("khv start 1");
        board.wait_for_log(1, "spinning on 2");
        // The hart that it gives up is running, so it cannot go straight to the root.
        board.sh("khv resize 1 --harts 1; khv stop --force 1");
        board.create_probe(2, flags, "spin");
        board.sh("khv start 2");
        board.wait_for_log(2, "spinning");
        assert_eq!(count(&board, ["spare"]), [0]);

        board.sh("khv destroy 1; khv destroy 2");
        assert_eq!(board.inventory(), empty, "with {flags}");
    }
}

#[test]
fn an_owed_hart_comes_back_from_its_holder_while_a_bystander_lives_on() {
    let board = Board::shared();
    board.sh("khv harts --pool 1");
    board.create_probe(1, "", "idle");
    let before = board.inventory();
    board.create_probe(2, "--harts 2", "spin");
    board.sh("khv start 2");
    board.wait_for_log(2, "spinning on 2");
    board.sh("khv resize 2 --harts 1; khv stop --force 2");
    board.create_probe(3, "", "idle");
    assert_eq!(count(&board, ["spare"]), [0]);
    board.sh("khv destroy 2; khv destroy 3");
    assert_eq!(board.inventory(), before);
}

#[test]
fn a_hart_that_is_absent_in_use_or_the_roots_last_is_refused_by_its_id() {
    let board = Board::shared();
    board.create_probe(1, "--hart-ids 0,2 --name web", "idle");
    for (ids, cause) in [
        ("1,7", "hart 7 does not exist"),
        ("2", "hart 2 is in use by guest 1 (web)"),
        ("1,3", "is the root's last"),
    ] {
        board.assert_refused(&format!("{CREATE} --hart-ids {ids}"), &[cause]);
    }
}

fn the_legacy_calls_work_and_a_suspended_hart_is_reported(kind: Kind) {
    let board = Board::shared().with_guests(kind, "64M");
    assert_eq!(board.probe("--harts 2", "legacy"), "shutting down\n");
}

#[test]
fn a_hart_without_supervisor_mode_is_refused_by_its_id() {
    // A monitor core, as on the JH7110: its node has no MMU, and is disabled.
    let monitor = "&{/cpus/cpu@3} { /delete-property/ mmu-type; status = \"disabled\"; };";
    let board = Board::builder().device_tree(monitor).boot();
    board.assert_refused(&format!("{CREATE} --hart-ids 3"), &["hart 3", "S-mode"]);
    board.assert_refused(&format!("{CREATE} --harts 3"), &["only 2"]);
    board.probe("--harts 2", "signals,2");
}

#[test]
fn the_module_cannot_be_unloaded_nor_a_lent_hart_brought_online() {
    let board = Board::shared();
    let empty = board.inventory();
    board.create_probe(1, "", "idle");
    board.sh("khv harts --pool 1; khv start 1");
    let lent = board.inventory();
    assert_ne!(board.try_sh("rmmod khv").status, 0);
    let harts = board.json("khv harts --json");
    for hart in harts
        .as_array()
        .unwrap()
        .iter()
        .filter(|hart| hart["place"] != "root")
    {
        let online = format!("echo 1 >/sys/devices/system/cpu/cpu{}/online", hart["cpu"]);
        assert_ne!(board.try_sh(&online).status, 0, "{hart}");
    }
    assert_eq!(board.inventory(), lent);

    // With no guest left the module can go, and brings the spare hart home.
    board.sh("khv destroy 1; await 'rmmod khv'; insmod /opt/khv/khv.ko");
    assert_eq!(board.inventory(), empty);
    board.assert_no_kernel_warning();
}

fn lend_and_return(times: u32) {
    let board = Board::shared();
    let empty = board.inventory();
    for _ in 0..times / 20 {
        board.sh("for _ in $(seq 20); do khv harts --pool 1; khv harts --pool 0; done");
    }
    for hart in 0..4 {
        board.probe(&format!("--hart-ids {hart}"), "off");
    }
    assert_eq!(board.inventory(), empty);
    board.assert_no_kernel_warning();
}

#[test]
fn a_hart_is_lent_and_returned_twenty_times_and_any_hart_boots_a_guest() {
    lend_and_return(20);
}

#[test]
#[ignore = "a soak"]
fn soak_a_hart_is_lent_and_returned_two_hundred_times() {
    lend_and_return(200);
}

fn a_guest_always_gets_its_minimum_and_never_more_than_its_maximum(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    board.sh("khv harts --pool 3");
    let spins_on = |id: u32| {
        board.sh(&format!(
            "lines=$(khv logs {id} | grep -c spinning || :); khv start {id}
             await \"[ \\$(khv logs {id} | grep -c spinning) -gt $lines ]\"; khv logs {id} | tail -n 1"
        ))
    };
    board.create_probe(1, "--max-harts 2", "spin");
    assert_eq!(spins_on(1), "spinning on 2 harts\n");
    board.assert_refused("khv resize 1 --max-harts 1", &["runs 2 harts"]);
    board.sh("khv resize 1 --max-harts 3; khv stop --force 1");

    board.create_probe(2, "--harts 2", "spin");
    assert_eq!(spins_on(1), "spinning on 1 harts\n");
    assert_eq!(spins_on(2), "spinning on 2 harts\n");
    board.sh("khv destroy 2; khv stop --force 1");
    assert_eq!(spins_on(1), "spinning on 3 harts\n");
}

const LOAD: &str = "for _ in 1 2; do (while :; do :; done) & echo $! >>/run/load; done";
const UNLOAD: &str = "kill $(cat /run/load); rm /run/load";

fn a_spare_hart_follows_the_load(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    board.sh("khv harts --pool 3");
    let shell = "khv-hartd & while read -r line <&3; do eval \"$line\"; done 3<&0 </dev/null";
    let guests = [1, 2].map(|id| {
        let guest = board
            .guest(id)
            .memory("128M")
            .flags("--max-harts 2")
            .daemon("khv-console");
        guest.start(&format!("exec </dev/hvc0; echo listening; {shell}"))
    });
    guests
        .iter()
        .for_each(|guest| guest.wait_for_log("listening"));
    let tell =
        |id: u32, line: &str| board.sh(&format!("echo '{line}' | khv console {id} --linger 0"));
    let await_borrower =
        |id: u32| board.wait_until(&format!("khv harts | grep -q 'guest {id}, borrowed'"));
    let moves = || {
        guests
            .each_ref()
            .map(|guest| guest.log().matches("khv-hartd: ").count())
    };

    tell(1, LOAD);
    await_borrower(1);
    guests[0].wait_for_log("took a hart");
    let before = moves();
    tell(2, &format!("{LOAD}; echo loaded"));
    guests[1].wait_for_log("loaded");
    // Both want the hart now. Guest 2 looks for a spare one at most five times a second, and each
    // look is a trap. So sixty of them outlast the policy's longest delay, which is ten seconds.
    let traps = board.total(2, "traps");
    board.wait_until(&format!(
        "[ $(khv stats 2 --json | sed -n 's/.*\"traps\": *\\([0-9]*\\).*/\\1/p') -ge {} ]",
        traps + 60
    ));
    assert_eq!(moves(), before);
    assert!(
        !guests[1].log().contains("failed to start"),
        "the empty pool was not met quietly"
    );

    tell(1, UNLOAD);
    await_borrower(2);
    guests[1].wait_for_log("took a hart");
    tell(2, UNLOAD);
    board.wait_until("khv harts | grep -q spare");
}

#[test]
fn a_spare_hart_follows_the_load_between_two_guests_and_does_not_flap() {
    a_spare_hart_follows_the_load(Kind::BareMetal);
}

#[test]
#[ignore = "a soak"]
fn soak_a_spare_hart_follows_the_load_between_two_vm_guests_and_does_not_flap() {
    a_spare_hart_follows_the_load(Kind::Vm);
}

#[test]
fn an_idle_root_gives_its_harts_to_the_pool_and_a_busy_one_takes_them_back() {
    let board = Board::shared();
    board.sh("khv-hartd --min 2 & await '[ $(nproc) = 2 ]'");
    assert_eq!(count(&board, ["root", "spare"]), [2, 2]);
    board.sh(&format!(
        "{LOAD}; {LOAD}; await '[ $(nproc) = 4 ]'; {UNLOAD}; await '[ $(nproc) = 2 ]'"
    ));
    board.assert_no_kernel_warning();
}
