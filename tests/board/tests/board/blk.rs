//! khv-blk serving KHV guests.

use khv_board_tests::{Board, Guest, GuestBuilder};

const FIO: &str = "fio --name=verify --filename=/dev/vdb --direct=1 --ioengine=libaio --iodepth=32 \
                   --rw=randwrite --verify_fatal=1 --verify_state_save=0 --output=/dev/null";

/// Starts a guest that has its root on slot 0, and `data.img` of 16 MiB on slot 1.
fn start<'a>(board: &'a Board, harts: u32, flags: &str, script: &str) -> Guest<'a> {
    start_as(board, board.guest(1).harts(harts), flags, script)
}

fn start_as<'a>(board: &Board, guest: GuestBuilder<'a>, flags: &str, script: &str) -> Guest<'a> {
    board.sh("copy-rootfs root.img; truncate -s 16M data.img");
    guest
        .append("root=/dev/vda")
        .daemon("khv-blk --disk root.img")
        .daemon(&format!("khv-blk --disk data.img {flags}"))
        .start(&format!("set -e; {script}"))
}

/// A shell command that sends `request` to the daemon of `data.img`.
fn control(request: &str) -> String {
    format!("echo '{request}' | socat -t 60 - UNIX-CONNECT:/run/khv/1/1.sock")
}

fn stats(board: &Board) -> serde_json::Value {
    board.json(&control(r#"{"command":"stats"}"#))["ok"].take()
}

fn wait_for_writes(board: &Board, count: u64) {
    khv_rig::wait_until("the guest to write", || {
        stats(board)["device"]["writes"].as_u64().unwrap() >= count
    });
}

/// A guest's test, which takes no I/O, for whether the root has grown the disk to 32 MiB.
const GROWN: &str = "grep -qx 65536 /sys/block/vdb/size";

#[test]
fn fio_verifies_its_writes_on_two_queues_with_and_without_direct() {
    for flags in ["", "--direct"] {
        let board = Board::shared();
        let script = format!(
            "{FIO} --verify=crc32c --bsrange=512-64k --size=4m --offset_increment=4m --numjobs=2 \
                 --cpus_allowed=0,1 --cpus_allowed_policy=split --end_fsync=1
             printf marker | dd of=/dev/vdb bs=1M seek=15 conv=fsync status=none"
        );
        // Linux spreads queues over all the harts that the guest could ever have.
        start(&board, 2, &format!("--queues 8 {flags}"), &script).finish();

        let stats = stats(&board);
        assert_eq!(stats["device"]["engine"], "io_uring");
        assert_eq!(stats["device"]["errors"], 0);
        let queues = stats["queues"].as_array().unwrap().iter();
        let busy = queues.filter(|queue| queue["requests"].as_u64() > Some(100));
        assert_eq!(busy.count(), 2, "{stats}");
        assert_eq!(
            board.sh("dd if=data.img bs=1M skip=15 | head -c 6"),
            "marker"
        );
        board.assert_no_kernel_warning();
    }
}

fn survives_kills(board: Board, guest_flags: &str, rounds: u64, size: &str) {
    const FLAGS: &str = "--direct --lock-timeout 1min";
    // Each pass writes its own number, so that a lost write cannot pass for the one before it.
    let script = format!(
        "echo writing; pass=0
         until {GROWN}; do
             pass=$((pass + 1))
             {FIO} --size={size} --verify=pattern --verify_pattern=$(printf 0x%08x $pass)%o --verify_backlog=256
         done
         ! dmesg | grep -iE 'I/O error|not a head'"
    );
    let guest = start_as(&board, board.guest(1).flags(guest_flags), FLAGS, &script);
    guest.wait_for_log("writing");
    for round in 0..rounds {
        wait_for_writes(&board, 40 + round * 97 % 200);
        board.sh(&format!(
            "kill -9 $(cat daemon-1-1.pid)
             khv-blk --guest 1 --disk data.img {FLAGS} &
             echo $! >daemon-1-1.pid
             echo '{{\"command\":\"stats\"}}' >request
             await \"socat - UNIX-CONNECT:/run/khv/1/1.sock <request 2>&1 | grep -q 'pid.:$!,'\""
        ));
    }
    wait_for_writes(&board, 1);
    board.sh("truncate -s 32M data.img");
    guest.finish();
    board.assert_no_kernel_warning();
}

#[test]
fn verified_writes_survive_4_kills_of_the_daemon() {
    survives_kills(Board::shared(), "", 4, "2m");
}

const WITH_MSI_X: &str = "--hart-ids 2 --transport pci";

#[test]
fn verified_writes_survive_4_kills_of_the_daemon_over_virtio_pci() {
    survives_kills(Board::builder().imsics().shared(), WITH_MSI_X, 4, "2m");
}

#[test]
#[ignore = "a soak"]
fn soak_verified_writes_survive_200_kills_of_the_daemon() {
    survives_kills(Board::shared(), "", 200, "8m");
}

#[test]
#[ignore = "a soak"]
fn soak_verified_writes_survive_200_kills_of_the_daemon_over_virtio_pci() {
    survives_kills(Board::builder().imsics().shared(), WITH_MSI_X, 200, "8m");
}

#[test]
fn the_disk_works_after_its_driver_is_twice_unbound_under_load_and_after_a_resize() {
    let board = Board::shared();
    let script = format!(
        "driver=/sys/bus/virtio/drivers/virtio_blk
         device=$(basename $(readlink /sys/block/vdb/device))
         for round in 1 2; do
             {FIO} --size=8m --time_based --runtime=600 2>/dev/null &
             until [ $(awk '{{ print $5 }}' /sys/block/vdb/stat) -gt 100 ]; do sleep 0.1; done
             echo $device >$driver/unbind
             wait $! && exit 1
             echo $device >$driver/bind
         done
         {FIO} --size=2m --verify=crc32c
         echo rebound
         until {GROWN}; do sleep 0.1; done
         {FIO} --offset=30m --verify=crc32c"
    );
    let guest = start(&board, 1, "--direct", &script);
    guest.wait_for_log("rebound");
    let reply = board.json(&control(r#"{"command":"set","name":"size","value":"32M"}"#));
    assert_eq!(reply, serde_json::json!({ "ok": null }));
    guest.finish();
    assert_eq!(stats(&board)["device"]["errors"], 0);
}

#[test]
fn a_missing_disk_is_named_with_a_remedy_and_takes_no_slot() {
    let board = Board::shared();
    let _guest = board.guest(1).create("true");
    let before = board.json("khv stats 1 --json");
    let output = board.try_sh("khv-blk --guest 1 --disk nothing.img");
    assert_eq!(output.status, 1);
    for words in ["nothing.img", "No such file", "check the path"] {
        assert!(output.stderr.contains(words), "{}", output.stderr);
    }
    assert_eq!(board.json("khv stats 1 --json"), before);
}
