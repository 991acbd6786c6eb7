//! Memory moving between the VM guests of a cluster, honest and lying.

use std::time::Duration;

use khv_board_tests::Board;
use serde_json::Value;

const MIB: u64 = 1 << 20;

/// 12 MiB in the middle of a probe's 20, as its scenarios name pages, and the first MiB of them.
const PAGES: &str = "0x80400,3072";
const FIRST_MIB: &str = "0x80400,256";

/// The figures of the balloon, which is in slot 0.
fn figures(board: &Board, guest: u32) -> Value {
    board.json(&format!("khv stats {guest} --json"))["slots"][0]["daemon"]["device"].take()
}

#[track_caller]
fn await_figures(board: &Board, guest: u32, condition: impl Fn(&Value) -> bool) -> Value {
    khv_rig::wait_for("the balloon's figures", || {
        Some(figures(board, guest)).filter(&condition)
    })
}

fn set_size(board: &Board, guest: u32, size: &str) {
    board.sh(&format!("khv set {guest} 0 size={size}"));
}

/// A cluster that can back one probe in full only while the other has given up [`PAGES`].
fn small_cluster() -> Board {
    let board = Board::shared();
    board.sh("khv cluster create c --memory 32M");
    board
}

fn create_probe(board: &Board, guest: u32, scenarios: &str) {
    board.create_probe(guest, "--cluster c --memory 20M --min-memory 6M", scenarios);
    board.serve(guest, "khv-balloon --size 20M");
}

/// Ends guest 1's balloon daemon politely, and starts another.
fn restart_daemon(board: &Board, flags: &str) {
    let pid = &board.json("khv stats 1 --json")["slots"][0]["daemon"]["pid"];
    board.sh(&format!("kill {pid}; await '! test -e /run/khv/1/0.sock'"));
    board.serve(1, &format!("khv-balloon {flags}"));
}

/// Waits until a probe waits for this cue, which is any new size.
#[track_caller]
fn await_cue(board: &Board, guest: u32, cue: u32) {
    board.wait_until(&format!(
        "khv logs {guest} | grep -qE 'waiting {cue}|panicked'"
    ));
    let log = board.sh(&format!("khv logs {guest}"));
    assert!(!log.contains("panicked"), "guest {guest}: {log}");
}

#[track_caller]
fn finish(board: &Board, guest: u32) {
    let ended = board.try_sh(&format!("khv wait {guest} || ! khv logs {guest}"));
    assert_eq!(ended.status, 0, "guest {guest}: {}", ended.stdout);
}

/// Gives guest 1 a disk as large as [`PAGES`], full of noise, on a loop device.
fn serve_disk(board: &Board) {
    board.sh("dd if=/dev/urandom of=disk.img bs=1M count=12
        losetup /dev/loop7 disk.img
        khv-blk --guest 1 --slot 1 --disk /dev/loop7 --direct &
        echo $! >blk.pid
        await 'test -e /run/khv/1/1.sock'
        # It goes when its daemon does.
        losetup -d /dev/loop7");
}

/// Starts guest 2 on frames that guest 1 had, and has it keep a secret there until its cue.
fn start_victim(board: &Board) {
    create_probe(
        board,
        2,
        &format!("page-fill,{PAGES},0x5ec2e7 cue,1 page-expect,{PAGES},0x5ec2e7"),
    );
    board.sh("khv start 2");
    await_cue(board, 2, 1);
}

#[test]
fn a_page_that_changes_owner_arrives_zeroed_and_not_before_it_is_free() {
    let board = small_cluster();
    let lend = format!("page-fill,{PAGES},7 page-inflate,{PAGES} cue,1");
    let back = format!("page-deflate,{PAGES} page-expect,{PAGES},0");
    create_probe(&board, 1, &format!("{lend} cue,2 {back}"));
    board.sh("khv start 1");
    await_cue(&board, 1, 1);
    set_size(&board, 1, "8M");

    let borrow =
        format!("page-expect,{PAGES},0 page-fill,{PAGES},9 cue,1 page-inflate,{PAGES} cue,2");
    create_probe(&board, 2, &borrow);
    board.sh("khv start 2");
    await_cue(&board, 2, 1);
    let refusal = board.try_sh("khv set 1 0 size=20M").stderr;
    assert!(
        refusal.contains("cannot back 20 MiB: it has 11.5 MiB"),
        "{refusal}"
    );
    let unchanged = figures(&board, 1);
    assert_eq!(
        [&unchanged["target"], &unchanged["allowance"]],
        [8 * MIB; 2]
    );

    // Guest 1 takes back far more than it is told to. Its daemon can be replaced meanwhile.
    await_cue(&board, 1, 2);
    set_size(&board, 1, "9M");
    await_figures(&board, 1, |balloon| balloon["waiting"] == true);
    restart_daemon(&board, "--size 20M");
    await_figures(&board, 1, |balloon| balloon["waiting"] == true);
    set_size(&board, 2, "8M");
    finish(&board, 1);
}

#[test]
fn a_guest_that_lies_about_its_pages_loses_them_once_and_reaches_them_no_more() {
    let board = small_cluster();
    let lies = [
        &format!("page-fill,{PAGES},7 page-inflate,{PAGES} page-gone,{PAGES} page-inflate,{PAGES}"),
        // Below its memory, above it, and pages that it never gave up.
        "page-inflate,0x7ff00,256 page-inflate,0x81400,256 page-deflate,0x81400,256",
        "page-fill,0x81000,16,7 page-deflate,0x81000,16 page-expect,0x81000,16,7",
        &format!("cue,1 cue,2 page-gone,{PAGES} page-write,{PAGES} page-read,{PAGES}"),
    ];
    create_probe(&board, 1, &lies.join(" "));
    serve_disk(&board);
    board.sh("khv start 1");
    await_cue(&board, 1, 1);
    set_size(&board, 1, "8M");
    let liar = figures(&board, 1);
    assert_eq!([&liar["held"], &liar["ignored"]], [8 * MIB, 2 * MIB]);
    assert_eq!(liar["unpromised"], 23 * MIB + MIB / 2);

    start_victim(&board);
    await_cue(&board, 1, 2);
    set_size(&board, 1, "7M");
    finish(&board, 1);
    // What it wrote from its holes is a dummy page's zeros.
    board.sh("head -c 12582912 /dev/zero | cmp - disk.img");
    set_size(&board, 2, "19M");
    finish(&board, 2);
    board.assert_no_kernel_warning();
}

#[test]
fn a_page_with_io_in_flight_changes_owner_only_when_that_has_ended() {
    let board = small_cluster();
    let scenarios = format!("page-start-read,{FIRST_MIB} cue,1 page-inflate,{PAGES} cue,2");
    create_probe(&board, 1, &scenarios);
    serve_disk(&board);
    // The throttle holds a direct read after its pages have been pinned.
    board.sh("mkdir /tmp/groups; mount -t cgroup2 none /tmp/groups
        echo +io >/tmp/groups/cgroup.subtree_control
        mkdir -p /tmp/groups/slow; cat blk.pid >/tmp/groups/slow/cgroup.procs
        echo '7:7 rbps=2' >/tmp/groups/slow/io.max
        pins() { awk '/^nr_foll_pin_acquired/ { print $2 }' /proc/vmstat; }
        before=$(pins); khv start 1
        until [ $(pins) -ge $((before + 256)) ]; do sleep 0.1; done");
    await_cue(&board, 1, 1);
    set_size(&board, 1, "8M");
    await_cue(&board, 1, 2);
    let during = await_figures(&board, 1, |balloon| balloon["allowance"] == balloon["held"]);

    start_victim(&board);
    board.sh("echo '7:7 rbps=max' >/tmp/groups/slow/io.max");
    khv_rig::wait_until("the read to end", || {
        board.json("khv stats 1 --json")["slots"][1]["daemon"]["queues"][0]["requests"] == 1
    });
    set_size(&board, 2, "19M");
    finish(&board, 2);
    assert_eq!([&during["pinned"], &during["held"]], [MIB, 9 * MIB]);
    await_figures(&board, 1, |balloon| {
        balloon["pinned"] == 0 && balloon["allowance"] == 8 * MIB
    });
}

#[test]
fn a_bare_metal_guest_and_a_size_out_of_bounds_are_refused_with_the_remedy() {
    let board = small_cluster();
    board.create_probe(1, "", "idle");
    board.create_probe(2, "--cluster c --memory 40M --min-memory 6M", "idle");
    for (flags, words) in [
        ("--guest 1", "khv cluster create"),
        ("--guest 2 --size 4M", "minimum of 6 MiB"),
        ("--guest 2 --size 41M", "maximum of 40 MiB"),
        ("--guest 2 --size 40M", "cannot back 40 MiB"),
        (
            "--guest 2 --auto --stats-interval off",
            "needs the guest's statistics",
        ),
    ] {
        let refused = board.try_sh(&format!("khv-balloon {flags}"));
        assert!(
            refused.status == 1 && refused.stderr.contains(words),
            "{}",
            refused.stderr
        );
    }
    board.serve(2, "khv-balloon");
    assert_eq!(figures(&board, 2)["allowance"], 6 * MIB);
}

#[test]
fn a_size_outlives_a_reboot_and_a_daemon_that_is_started_as_before() {
    let board = small_cluster();
    create_probe(
        &board,
        1,
        &format!("page-expect,{FIRST_MIB},0 page-inflate,{PAGES}"),
    );
    set_size(&board, 1, "12M");
    for (flags, size) in [("--size 20M", 12), ("--size 16M", 16)] {
        board.sh("khv start 1");
        finish(&board, 1);
        restart_daemon(&board, flags);
        let balloon = figures(&board, 1);
        assert_eq!([&balloon["target"], &balloon["allowance"]], [size * MIB; 2]);
    }
}

#[test]
fn a_guest_under_auto_has_its_reserve_for_booting_again_after_it_stops() {
    let board = Board::shared();
    board.sh("khv cluster create c --memory 256M");
    board.create_probe(1, "--cluster c --memory 200M --min-memory 6M", "idle");
    board.serve(1, "khv-balloon --auto");
    let reserve = figures(&board, 1)["target"].clone();
    board.sh("khv start 1; khv set 1 0 size=16M; khv set 1 0 size=auto");
    assert_eq!(figures(&board, 1)["target"], 16 * MIB);

    board.sh("khv stop --force 1");
    await_figures(&board, 1, |balloon| balloon["target"] == reserve);
}

#[test]
fn killing_the_daemon_in_mid_inflate_loses_no_page_and_the_cluster_returns_all() {
    const SCRIPT: &str = r#"set -e
        total() { awk '/^MemTotal/ { print $2 }' /proc/meminfo; }
        head -c 4194304 /dev/urandom >/tmp/kept; md5sum /tmp/kept >/tmp/sum
        all=$(total); echo ready
        until [ $(total) = $((all - 128 * 1024)) ]; do sleep 0.2; done; echo small
        until [ $(total) = $all ]; do sleep 0.2; done
        mount -o remount,size=288m /tmp; dd if=/dev/zero of=/tmp/all bs=1M count=128
        md5sum -c /tmp/sum"#;

    let board = Board::shared();
    board.sh("khv cluster create c --memory 512M");
    let guest = board.guest(1).memory("288M").flags("--cluster c");
    let guest = guest.daemon("khv-balloon").start(SCRIPT);
    guest.wait_for_log("ready");
    let spare = figures(&board, 1)["unpromised"].as_u64().unwrap();

    // Each daemon is killed as soon as it is seen to have moved a page.
    let sizes = board.sh(r#"figure() { khv stats 1 --json | tr -d ' \n' | sed -n "s/.*\"$1\":\([0-9]*\).*/\1/p"; }
        pid=$(cat daemon-1-0.pid)
        khv set 1 0 size=160M
        for round in 1 2 3 4 5; do
            until [ "$(figure inflated)" -gt 0 ] 2>/dev/null; do [ "$(figure balloon)" != 134217728 ] || exit 0; done
            kill -9 $pid
            khv-balloon --guest 1 >/dev/null & pid=$!
            echo killed
        done"#);
    assert!(
        sizes.lines().count() >= 2,
        "the inflation was not interrupted"
    );
    guest.wait_for_log("small");
    let small = await_figures(&board, 1, |balloon| balloon["size"] == 160 * MIB);
    assert_eq!([&small["held"], &small["allowance"]], [160 * MIB; 2]);
    assert_eq!(small["unpromised"], spare + 128 * MIB);

    board.sh("khv balloon 1 288M");
    guest.finish();
    guest.destroy();
    // Only a cluster with every frame back can back this, and only a whole pool the second.
    board.create_probe(1, "--cluster c --memory 508M", "off");
    board.sh("khv destroy 1; khv cluster destroy c; khv cluster create all --memory 1G");
    board.assert_no_kernel_warning();
}

/// Reads its turn from the disk's first page. All along, it checks direct I/O on the disk's second
/// MiB, and reads the rest into the page cache. In each turn it fills `$files` files of 4 MiB.
///
/// Debian's kernel keeps 73 of the 400 MiB, and its ext4 would take 9 more. So the guest stays in
/// its RAM disk, and drops what it does not need of that.
const TAKE_TURNS: &str = r#"set -e
    rm -r /usr/lib/modules /usr/bin/khv-hartd
    mount -o remount,size=350m /tmp; cd /tmp
    exec 3</dev/vda
    data() { { echo $turn; dd if=/dev/vda bs=64k skip=32 count=64 status=none; } | head -c 4194304; }
    while sleep 0.5; do
        part=$((${part:-0} + 1))
        head -c 262144 /dev/urandom >random
        dd if=random of=/dev/vda bs=256k seek=4 oflag=direct status=none
        dd if=/dev/vda bs=256k skip=4 count=1 iflag=direct status=none | cmp - random
        dd if=/dev/vda of=/dev/null bs=64k skip=$((32 + part % 30 * 32)) count=32 status=none
    done & disk=$!
    done=0; echo "turn 0 done"
    while sleep 0.2; do
        turn=$(dd if=/dev/vda bs=4096 count=1 iflag=direct status=none | tr -d '\0')
        [ "$turn" != end ] || break
        [ "${turn:-0}" != $done ] || continue
        data >fill1
        for file in $(seq 2 $files); do cp fill1 fill$file; done
        [ "$(data | md5sum - fill* | cut -d' ' -f1 | uniq -c | awk '{ print $1 }')" = $((files + 1)) ]
        rm fill*; done=$turn; echo "turn $turn done"
    done
    kill $disk
    grep -x 'oom_kill 0' /proc/vmstat"#;

fn take_turns(ids: &[u32], turns: u32, mebibytes: u64) {
    let board = Board::shared();
    board.set_deadline(Duration::from_secs(600));
    board.sh("khv cluster create c --memory 512M
        for id in 1 2; do
            dd if=/dev/urandom of=$id.img bs=1M seek=2 count=4; truncate -s 64M $id.img
        done");
    let guests = Vec::from_iter(ids.iter().map(|&id| {
        (board.guest(id).memory("400M"))
            .flags("--cluster c --min-memory 64M")
            .daemon("khv-balloon --auto")
            .daemon(&format!("khv-blk --disk {id}.img"))
            .start(&format!("files={}; {TAKE_TURNS}", mebibytes / 4))
    }));
    let tell = |id: u32, turn: &str| board.sh(&format!("printf {turn} 1<>{id}.img"));
    for turn in 0..=turns {
        for &id in ids {
            tell(id, &turn.to_string());
            // Polling would take a core from the guests.
            let log = board.sh(&format!(
                "mkfifo log; khv logs --follow {id} >log &
                 grep -qE 'turn {turn} done|exit status|panic' log; kill $! || true; rm log
                 khv logs {id}"
            ));
            assert!(log.contains(&format!("turn {turn} done")), "{log}");
        }
    }
    for (&id, guest) in ids.iter().zip(guests) {
        let balloon = figures(&board, id);
        println!("guest {id}: {balloon}");
        let taken_back = balloon["deflated"].as_u64().unwrap();
        assert!(
            taken_back >= u64::from(turns) * mebibytes / 2 * MIB,
            "{balloon}"
        );
        tell(id, "end");
        guest.finish();
    }
    board.assert_no_kernel_warning();
}

#[test]
fn a_guest_under_auto_gets_the_memory_that_it_fills() {
    take_turns(&[1], 1, 100);
}

#[test]
#[ignore = "a soak"]
fn soak_two_guests_take_ten_turns_each_to_fill_300_mib() {
    take_turns(&[1, 2], 10, 300);
}
