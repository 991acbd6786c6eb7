//! Channels between guests of each kind and the root.

use khv_abi::vm::VM_CHANNELS_BASE;
use khv_board_tests::{Board, Kind, QUICK_BOOT, test_both_kinds};

const CREATE: &str = "khv create 1 --memory 4M --kernel /usr/share/khv/tests/probe";

test_both_kinds!(
    only_members_reach_a_channel_and_only_writers_write,
    messages_go_there_and_back_with_a_bare_metal_peer,
    a_linux_guest_maps_polls_and_rings_its_channel,
);

fn only_members_reach_a_channel_and_only_writers_write(kind: Kind) {
    let board = Board::shared().with_guests(kind, "64M");
    board.sh("khv channel create link --size 12K");
    let physical = board.json("khv channel list --json")[0]["base"]
        .as_u64()
        .unwrap();
    let base = if kind == Kind::Vm {
        VM_CHANNELS_BASE
    } else {
        physical
    };
    let (reach, faults) = (
        format!("reach,{base},{}", base + (12 << 10)),
        "read Err(5), write Err(7)\n",
    );
    let expect =
        |flags, first: &str| assert_eq!(board.probe(flags, &reach), format!("{first}{faults}"));
    expect("", faults);
    expect("--channel link:ro", "read Ok(0), write Err(7)\n");
    expect("--channel link", "read Ok(0), write Ok(())\n");
    // The memory has outlived that member, but not the channel.
    expect("--channel link:ro", "read Ok(7), write Err(7)\n");
    board.sh("khv channel destroy link");
    assert_eq!(board.read_memory(physical, 4), [0; 4]);
    board.assert_no_kernel_warning();
}

fn messages_go_there_and_back_with_a_bare_metal_peer(kind: Kind) {
    let board = Board::shared();
    board.create_probe(2, "--sealed --channel link:4K", "pong,300");
    let board = board.with_guests(kind, "64M");
    board.sh("khv start 2");
    // A first channel, so that `link` has another index on this side.
    assert_eq!(
        board.probe("--channel other:4M --channel link", "ping,300"),
        "300 came back\n"
    );
    board.sh("khv wait 2");
}

fn a_linux_guest_maps_polls_and_rings_its_channel(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    let script = r"link=/dev/khv-channels/link; exec 3<>$link
        rung() { dd bs=4 count=1 <&3 2>/dev/null | od -An -tx4; }
        echo open; rung; printf '\1\0\0\0' >&3; ls /dev/khv-channels";
    let guest = board
        .guest(1)
        .flags("--channel link:4K --channel view:ro:8K")
        .start(script);
    guest.wait_for_log("open");
    let rung = board.sh(r"exec 3<>/dev/khv-channels/link
        rung() { dd bs=4 count=1 <&3 2>/dev/null | od -An -tx4; }
        rung; printf '\2\0\0\0' >&3; rung | cut -c3-");
    // First that the guest has started, then its ring.
    assert_eq!(rung, " 80000000\n0000002\n");
    assert_eq!(guest.finish(), "open\n 00000001\nlink\nview\n");
}

#[test]
fn a_member_in_c_that_polls_takes_no_trap_to_receive() {
    let board = Board::shared();
    crate::c_kit::build(&board, "pong", &["PROGRAM=pong"]);
    board.sh(
        "khv create 2 --memory 2M --kernel pong --channel first:4K --channel link:4K; khv start 2",
    );
    board.wait_for_log(2, "listening as member 2");
    let before = board.total(2, "traps");
    assert_eq!(board.probe("--channel link", "ping,100"), "100 came back\n");
    board.sh("khv wait 2");
    // It has rung for each answer.
    assert_eq!(board.total(2, "traps") - before, 100);
}

#[test]
fn members_learn_of_a_peers_start_crash_and_end() {
    let board = Board::shared();
    board.create_probe(1, "--channel link:4K", "watch,2");
    board.sh("khv start 1");
    board.wait_for_log(1, "start 0:.");
    board.sh("recorder link >seen &");
    board.create_probe(2, "--channel link", "idle crash");
    for (command, state) in [
        (":", "start 0: member."),
        (
            "khv start 2; await 'khv logs 2 | grep -q idle'",
            "start 1: member running.",
        ),
        (
            "khv stop 2; await 'grep -q \"guest 2 has crashed\" seen'",
            "start 1: member crashed.",
        ),
        ("khv start 2", "start 2: member running."),
        ("khv stop 2 --force", "start 2: member."),
        ("khv destroy 2", "start 2:."),
    ] {
        board.sh(command);
        board.wait_for_log(1, state);
    }
}

#[test]
fn a_peer_that_scribbles_and_rings_without_end_harms_nobody_else() {
    let board = Board::shared();
    board.create_probe(2, "--channel link:4K", "scribble");
    board.create_probe(1, "--channel link", "endure,500");
    board.sh("khv start 2; khv start 1");
    board.wait_for_log(1, "masked");
    // Until a program asks, the root is not interrupted again.
    let interrupts = || {
        board
            .sh("awk '/khv/ { print $2 + $3 }' /proc/interrupts")
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    let (before, rings) = (interrupts(), board.total(2, "traps"));
    khv_rig::wait_until("more rings", || board.total(2, "traps") > rings + 10_000);
    assert_eq!(interrupts(), before);
    board.sh(r"printf '\2\0\0\0' >/dev/khv-channels/link; khv wait 1
        recorder link >seen & await 'grep -q . seen'; kill $!; khv destroy 2");
    assert_eq!(board.sh("khv logs 1"), "masked\nrung by the root\n");
    board.assert_no_kernel_warning();
}

#[test]
fn what_cannot_be_is_refused_and_changes_nothing() {
    let board = Board::shared();
    let free = || board.sh("khv channel list; khv list; khv doctor | grep -i pool");
    board.sh("khv channel create link --size 1M");
    let before = free();
    for (command, words) in [
        (
            "khv channel create link --size 1M".into(),
            &["it exists"][..],
        ),
        (
            "khv channel create big --size 64G".into(),
            &["64 GiB", "channel link holds 1 MiB"],
        ),
        ("khv channel destroy none".into(), &["no such channel"]),
        (
            "exec 3</dev/khv-channels/link; khv channel destroy link".into(),
            &["has it open"],
        ),
        (
            format!("{CREATE} --channel new:4K --channel none"),
            &["no channel none"],
        ),
        (
            format!("{CREATE} --channel link:2M"),
            &["has 1 MiB, not 2 MiB"],
        ),
        (
            format!("{CREATE} $(for n in a b c d e f g h; do echo --channel $n:12K; done)"),
            &["PMP entries, and the harts have 16"],
        ),
    ] {
        board.assert_refused(&command, words);
        assert_eq!(free(), before, "after {command}");
    }
    board.sh(&format!("{CREATE} --name web --channel link:ro"));
    board.assert_refused("khv channel destroy link", &["guest 1 (web) is a member"]);
    assert!(board.sh("khv channel list").ends_with("1:ro\n"));
}

#[test]
fn a_sealed_guests_digest_covers_its_channels_and_its_watchdog() {
    let board = Board::shared();
    let base = board.layout().pool.start + (16 << 20);
    let flags = format!(
        "--sealed --memory 4M --memory-base {base:#x} --kernel /usr/share/khv/tests/probe --append probe=digest"
    );
    board.assert_refused(
        &format!("khv digest {flags} --channel link:4K"),
        &["make it first"],
    );
    board.sh("khv channel create link --size 4K");
    let digests = [
        "--channel link --watchdog 700ms",
        "--channel link:ro --watchdog 700ms",
        "--channel link --watchdog 800ms",
    ]
    .map(|more| {
        let foreseen = board.sh(&format!(
            "khv digest {flags} {more}; khv create 1 {flags} {more}"
        ));
        assert_eq!(board.finish_probe(1), foreseen);
        foreseen
    });
    assert!(digests[0] != digests[1] && digests[0] != digests[2]);
}

/// The first block of commands in the manual's example.
fn example() -> String {
    let page = std::fs::read_to_string(xtask::workspace::path("docs/channels.md")).unwrap();
    let (_, section) = page
        .split_once("## A control loop and a Linux guest")
        .unwrap();
    section
        .split("```")
        .nth(1)
        .unwrap()
        .strip_prefix("sh")
        .unwrap()
        .into()
}

#[test]
fn the_manuals_sealed_loop_streams_to_a_linux_guest_through_a_kexec_and_a_panic_of_the_root() {
    let board = Board::builder().append("retain_initrd").boot();
    board.sh("cp /usr/share/khv/tests/sampler /opt/khv/bin/recorder .");
    // Under emulation a guest may stand still for a while, and boots slowly.
    let example = example().replace("--watchdog 100ms", "--watchdog 60s");
    board.sh(&example.replace("\"quiet ", &format!("\"quiet {QUICK_BOOT} ")));
    let samples = || {
        let log = board.read_log(2);
        let lines = log
            .split_inclusive('\n')
            .filter(|it| it.starts_with("sample ") && it.ends_with('\n'));
        Vec::from_iter(lines.map(String::from))
    };
    let await_more = || {
        let before = samples().len();
        khv_rig::wait_until("two more seconds of samples", || {
            samples().len() >= before + 2
        });
    };
    await_more();

    board.kexec();
    assert!(board.sh("khv channel list").ends_with("1,2:ro\n"));
    board.sh("recorder control >seen & await 'grep -q rpm seen'");
    board.assert_refused("khv create 3 --memory 2M --kernel /usr/share/khv/tests/probe --memory-base $(khv channel list | grep -o '0x[0-9a-f]*')", &["in use"]);

    board.spawn("echo c >/proc/sysrq-trigger");
    khv_rig::wait_until("the root's panic", || {
        board.serial_log().contains("end Kernel panic")
    });
    await_more();
    let lines = samples();
    let number = |line: &String| line.split(' ').nth(1).unwrap().parse::<u64>().unwrap();
    assert!(
        lines
            .array_windows()
            .all(|[a, b]| number(a) + 1000 == number(b)),
        "{lines:?}"
    );
    assert!(
        lines.last().unwrap().ends_with("3000 rpm, 0 gaps\n"),
        "{lines:?}"
    );
}
