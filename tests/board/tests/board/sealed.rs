//! Sealed guests, and devices that guests own.

use khv_board_tests::{Board, Kind, RTC, test_both_kinds};

test_both_kinds! {
    an_owned_device_interrupts_its_guest_and_then_works_in_the_root_again,
}

fn an_owned_device_interrupts_its_guest_and_then_works_in_the_root_again(kind: Kind) {
    let board = Board::shared().with_guests(kind, "64M");
    board.assert_lends_its_clock();

    board.create_probe(2, RTC, "idle");
    board.sh("test ! -e /sys/class/rtc/rtc0");
    let create = "khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe";
    board.assert_refused(&format!("{create} {RTC}"), &["guest 2 owns it"]);
    assert_eq!(
        board.probe("", "touch,0x101000"),
        "touch 0x101000: causes 5 7 1\n"
    );
    board.assert_no_kernel_warning();
}

#[test]
fn a_device_that_may_do_dma_needs_a_trusted_guest() {
    let board = Board::shared();
    let create = "khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe --device";
    board.assert_refused(&format!("{create} /soc/nothing"), &["no such node"]);
    board.assert_refused(&format!("{create} /soc/virtio_mmio@10001000"), &["DMA"]);
    board.sh(&format!("{create} /soc/virtio_mmio@10001000 --trusted"));
}

#[test]
fn a_sealed_guest_is_measured_served_through_its_shared_memory_and_scrubbed() {
    let board = Board::shared();
    let digest = |scenarios| {
        board.create_probe(1, "--sealed", scenarios);
        board.serve(1, "khv-rng");
        let log = board.sh("khv start 1; khv wait 1; khv logs 1");
        let private = board.read_memory(board.layout().pool.start, 14 << 20);
        assert!(private.iter().all(|&byte| byte == 0));
        let shown = board.json("khv show 1 --json; khv destroy 1");
        let digest = shown["digest"].as_str().unwrap().to_owned();
        assert_eq!(log, format!("ordered\n{digest}\n"));
        digest
    };
    let first = digest("ordered,5 digest");
    assert_eq!(digest("ordered,5 digest"), first);
    assert_ne!(digest("ordered,6 digest"), first);
    board.assert_no_kernel_warning();
}

#[test]
fn a_polled_request_takes_no_trap_whether_or_not_it_is_bounced() {
    let board = Board::shared();
    for (flags, scenario) in [("", "disk"), ("", "polled"), ("--sealed", "polled")] {
        board.sh("rm -f disk.img; truncate -s 64K disk.img");
        board.create_probe(1, flags, &format!("{scenario},1000000,0"));
        board.serve(1, "khv-blk --disk disk.img --poll always");
        board.sh("khv start 1");
        board.wait_for_log(1, "verified");
        let counts = || {
            let stats = board.json("khv stats 1 --json");
            let requests = &stats["slots"][0]["daemon"]["queues"][0]["requests"];
            [requests, &stats["traps"], &stats["interrupts"]].map(|it| it.as_u64().unwrap())
        };
        let before = counts();
        let after = khv_rig::wait_for("200 more requests", || {
            Some(counts()).filter(|now| now[0] >= before[0] + 200)
        });
        let [_, traps, interrupts] = std::array::from_fn(|i| after[i] - before[i]);
        match scenario {
            "polled" => assert_eq!((traps, after[2]), (0, 0)),
            _ => assert!(traps >= 200 && interrupts >= 50, "{traps} {interrupts}"),
        }
        // What it wrote is on the disk; and it checks what it reads, so a wiped disk ends it.
        board.sh(
            "grep -qx '[0-9]\\{7\\}' disk.img
             await 'dd if=/dev/zero of=disk.img bs=64K count=1 conv=notrunc 2>/dev/null; khv list | grep -q crash'
             khv logs 1 | grep -q 'was lost'; khv destroy 1",
        );
    }
}
