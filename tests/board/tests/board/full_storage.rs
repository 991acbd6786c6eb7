//! khv-blk on a file system of the root's that fills up.

use khv_board_tests::Board;

const DISKS: [&str; 2] = ["small/raw.img", "small/disk.qcow2 --format qcow2"];

/// Whether the daemons of both slots say that their storage is full.
fn both_full(board: &Board) -> bool {
    (0..2).all(|slot| {
        let request = r#"{"command":"stats"}"#;
        let script =
            format!("echo '{request}' | socat -t 60 - UNIX-CONNECT:/run/khv/1/{slot}.sock");
        board.json(&script)["ok"]["device"]["storage_full"] == true
    })
}

#[test]
fn a_guest_waits_for_room_on_raw_and_qcow2_disks_over_a_restart_and_loses_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let empty = folder.path().join("empty.qcow2");
    khv_rig::sh(&format!(
        "qemu-img create -q -f qcow2 {} 8M",
        empty.display()
    ));
    let board = Board::shared();
    board.copy_in(&empty);
    board.sh("mkdir small; mount -t tmpfs -o size=12M tmpfs small
         truncate -s 8M small/raw.img; cp empty.qcow2 small/disk.qcow2
         head -c 10485760 /dev/zero >small/filler");
    let script = "set -e
        until [ -b /dev/vda -a -b /dev/vdb ]; do sleep 0.1; done
        head -c 4194304 /dev/urandom >/tmp/data
        for disk in vda vdb; do
            dd if=/tmp/data of=/dev/$disk bs=256k oflag=direct conv=fsync 2>/dev/null &
        done
        echo writing
        until grep -qx 32768 /sys/block/vda/size; do sleep 0.1; done
        for disk in vda vdb; do
            dd if=/dev/$disk of=/dev/null bs=4k skip=2000 count=1 iflag=direct 2>/dev/null
        done
        echo has read
        wait
        for disk in vda vdb; do
            dd if=/dev/$disk bs=1M count=4 iflag=direct 2>/dev/null | cmp - /tmp/data
        done
        ! dmesg | grep -i 'I/O error'";
    let guest = board
        .guest(1)
        .daemon(&format!("khv-blk --disk {}", DISKS[0]))
        .daemon(&format!("khv-blk --disk {}", DISKS[1]))
        .start(script);
    guest.wait_for_log("writing");
    khv_rig::wait_until("both disks to fill", || both_full(&board));

    for (slot, disk) in DISKS.iter().enumerate() {
        board.sh(&format!(
            "kill -9 $(cat daemon-1-{slot}.pid)
             khv-blk --guest 1 --disk {disk} --lock-timeout 1min &
             echo '{{\"command\":\"stats\"}}' >request
             await \"socat - UNIX-CONNECT:/run/khv/1/{slot}.sock <request 2>&1 | grep -q 'pid.:$!,'\""
        ));
    }
    khv_rig::wait_until("the successors to hold the writes", || both_full(&board));
    // A disk that grows is a cue that takes no I/O.
    board.sh("truncate -s 16M small/raw.img");
    guest.wait_for_log("has read");
    assert!(both_full(&board));

    board.sh("rm small/filler");
    guest.finish();
    board.assert_no_kernel_warning();
}
