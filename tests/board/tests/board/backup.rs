//! `khv backup` of a KHV guest with two disks.

use khv_board_tests::Board;

/// Writes to two disks twice. A third disk that grows is the cue to go on.
const PASSES: &str = "set -e
    until [ -b /dev/vda -a -b /dev/vdb -a -b /dev/vdc ]; do sleep 0.1; done
    for pass in 1 2; do
        for disk in vda vdb; do
            yes pass-$pass | dd of=/dev/$disk bs=64k count=$((64 / pass)) iflag=fullblock \
                oflag=direct 2>/dev/null
        done
        echo wrote $pass
        until grep -qx $((2048 * (pass + 1))) /sys/block/vdc/size; do sleep 0.1; done
    done
    ! dmesg | grep -i 'I/O error'";

#[test]
fn a_guests_disks_are_backed_up_together_and_full_storage_fails_only_the_backup() {
    let board = Board::shared();
    board.sh("truncate -s 8M a.img b.img; truncate -s 1M cue.img
         mkdir small; mount -t tmpfs -o size=2M tmpfs small");
    let guest = board
        .guest(1)
        .daemon("khv-blk --disk a.img")
        .daemon("khv-blk --disk b.img --direct")
        .daemon("khv-blk --disk cue.img")
        .start(PASSES);

    guest.wait_for_log("wrote 1");
    let said = board.sh("khv backup 1 --to vault --incremental 2>&1");
    assert!(said.contains("the backup of b is a full one"), "{said}");
    let said = board.sh("! khv backup 1 --to small 2>&1; ls -A small");
    assert!(
        said.ends_with("make room there, or name another folder\n"),
        "{said}"
    );

    // What the guest overwrites does not fit there. The cue is left out, as another program's
    // change to an image fails its backup.
    board.sh(
        "(khv backup /run/khv/1/[01].sock --nbd export.sock --scratch small || echo failed) >said 2>&1 &
         await grep -q serving said; truncate -s 2M cue.img; await grep -qx failed said
         grep -q 'No space left' said; test ! -e export.sock",
    );
    guest.wait_for_log("wrote 2");
    let report = board.json("khv backup 1 --to vault --incremental --json");
    for (disk, name) in report["disks"].as_array().unwrap().iter().zip(["a", "b"]) {
        assert_eq!(disk["name"], name);
        assert_eq!(disk["bytes_read"], 2 << 20, "{report}");
    }

    board.sh("truncate -s 3M cue.img");
    guest.finish();

    let file = report["disks"][1]["file"].as_str().unwrap();
    let sum = board.sh("head -c 4194304 b.img | md5sum");
    let restored = board
        .guest(2)
        .daemon(&format!(
            "khv-blk --disk {file} --format qcow2 --backing vault --read-only"
        ))
        .run("until [ -b /dev/vda ]; do sleep 0.1; done; head -c 4194304 /dev/vda | md5sum");
    assert_eq!(restored, sum);
    board.assert_no_kernel_warning();
}
