//! Disks on storage that fills up, stalls, changes or is in use, which only a root of our own can have.

use khv_board_tests::Board;

#[test]
fn a_replaced_image_is_refused_while_its_guest_runs_and_served_once_it_has_stopped() {
    let board = Board::shared();
    board.sh("truncate -s 1M disk.img next.img");
    board.create_probe(1, "", "disk,1000000,20");
    let daemon = board.serve(1, "khv-blk --disk disk.img");
    board.sh("khv start 1");
    board.wait_for_log(1, "verified");
    let refusal = board.try_sh(&format!(
        "mv next.img disk.img; kill -9 {daemon}; khv-blk --guest 1 --disk disk.img"
    ));
    assert_eq!(refusal.status, 1, "{refusal:?}");
    assert!(refusal.stderr.contains("another file"), "{refusal:?}");
    let written = "tr -d '\\0' <disk.img | grep -q .";
    assert_ne!(board.try_sh(written).status, 0);

    board.sh("khv stop --force 1");
    board.serve(1, "khv-blk --disk disk.img");
    board.sh("khv start 1");
    board.wait_until(written);
}

#[test]
fn a_guests_disks_keep_their_serials_and_write_through_over_a_reboot_and_a_restart() {
    let board = Board::shared();
    board.sh("mkdir a b; truncate -s 1M a/disk.img b/disk.img c.img d.img");
    // The first boot switches the cache off. The second waits for the daemons' restart.
    let guest = board
        .guest(1)
        .daemon("khv-blk --disk a/disk.img")
        .daemon("khv-blk --disk b/disk.img")
        .daemon("khv-blk --disk c.img --serial data")
        .create(
            "cd /sys/block; until [ -e vdc ]; do sleep 0.1; done
             if grep -q back vda/cache_type; then echo 'write through' >vda/cache_type; exit; fi
             echo waiting
             until grep -qx 4096 vdc/size; do sleep 0.1; done
             echo $(cat vdb/serial) $(cat vda/serial) $(cat vdc/serial) $(cat vda/queue/write_cache)",
        );
    let clash = board.try_sh("khv-blk --guest 1 --disk d.img --serial data");
    assert_eq!(clash.status, 1, "{clash:?}");
    assert!(clash.stderr.contains("give another --serial"), "{clash:?}");

    board.sh("khv start 1; khv wait 1; khv start 1");
    guest.wait_for_log("waiting");
    board.sh("kill -9 $(cat daemon-1-0.pid daemon-1-1.pid)");
    let figures = |slot| {
        format!(
            r#"echo '{{"command":"stats"}}' | socat -t 60 - UNIX-CONNECT:/run/khv/1/{slot}.sock"#
        )
    };
    for (slot, folder) in [(1, "b"), (0, "a")] {
        board.sh(&format!("khv-blk --guest 1 --disk {folder}/disk.img &"));
        board.wait_until(&format!("{} | grep -q write_cache", figures(slot)));
    }
    board.wait_until(&format!("{} | grep -q 'write_cache.:false'", figures(0)));
    assert_eq!(board.json(&figures(1))["ok"]["device"]["write_cache"], true);
    board.sh("truncate -s 2M c.img");
    let said = guest.finish();
    assert!(
        said.contains("disk.img-1 disk.img data write through"),
        "{said}"
    );
}

#[test]
fn a_device_that_the_root_swaps_to_is_refused() {
    let board = Board::shared();
    let refusal = board.try_sh(
        "truncate -s 8M swap.img; device=$(losetup -f); losetup $device swap.img
         mkswap $device; swapon $device; trap \"swapoff $device\" EXIT
         khv-blk --socket-path blk.sock --disk $device --lock-timeout 0",
    );
    assert_eq!(refusal.status, 1, "{refusal:?}");
    assert!(refusal.stderr.contains("is swap"), "{refusal:?}");
}
