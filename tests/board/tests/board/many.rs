//! As many guests and devices as there can be, on a large board.

use khv_board_tests::Board;

#[test]
fn three_probes_verify_their_io_at_once_one_of_them_above_4_gib_with_sixteen_disks() {
    let board = Board::builder().memory("4G").boot();
    for (id, flags) in [(1, ""), (2, ""), (3, "--memory-base 0x140000000")] {
        board.create_probe(id, flags, "slots disk,1000000,20");
        board.sh(&format!("truncate -s 1M {id}.img"));
        board.serve(id, &format!("khv-blk --disk {id}.img"));
    }
    board.sh("for slot in $(seq 15); do
             truncate -s 4K small$slot; khv-blk --guest 3 --slot $slot --disk small$slot &
         done
         for slot in $(seq 15); do await test -S /run/khv/3/$slot.sock; done
         for id in 1 2 3; do khv start $id; done");
    for id in 1..=3 {
        board.wait_for_log(id, "verified 30");
    }
    assert_eq!([1, 2, 3].map(|id| board.state(id)), ["running"; 3]);
    assert_eq!(board.sh("khv logs 3").matches(" device 2\n").count(), 16);
    board.assert_no_kernel_warning();
}

#[test]
#[ignore = "a soak"]
fn soak_sixteen_guests_run_at_once_and_a_seventeenth_is_refused() {
    // So many emulated harts take turns on the host's few cores that Linux would call it a lockup.
    let patient = "nosoftlockup rcupdate.rcu_cpu_stall_suppress=1";
    let board = Board::builder().harts(18).append(patient).boot();
    let empty = board.inventory();
    let create = "khv create --memory 4M --kernel /usr/share/khv/tests/probe";
    board.sh(&format!(
        "for _ in $(seq 16); do
             guest=$({create} --append 'probe=ordered,2 probe=idle')
             khv-rng --guest $guest &
             khv start $guest
         done"
    ));
    (1..=16).for_each(|id| board.wait_for_log(id, "idle"));
    assert_eq!(board.sh("khv harts | grep -c 'runs guest'"), "16\n");
    board.assert_refused(create, &["all 16 guest numbers are taken"]);
    board.sh(
        "for guest in $(seq 16); do khv stop $guest; khv wait $guest; khv destroy $guest; done",
    );
    assert_eq!(board.inventory(), empty);
    board.assert_no_kernel_warning();
}

#[test]
#[ignore = "a soak"]
fn soak_three_guests_verify_their_io_at_once_one_of_them_above_4_gib_with_sixteen_disks() {
    let board = Board::builder().memory("6G").boot();
    board.sh("for n in 1 2 3; do copy-rootfs $n.img; done; for n in $(seq 15); do echo disk$n >small$n; done");
    // Each keeps verifying until it is told that all three have been at work together.
    let script = "grep 'System RAM' /proc/iomem
                  while fio --name=verify --filename=/root/data --size=1M --bs=16k --rw=randwrite --direct=1 \
                      --ioengine=libaio --iodepth=8 --verify=crc32c --output=/dev/null || exit 1
                  do
                      echo verified
                      [ $(cat /sys/block/vda/size) = $size ] || exit 0
                  done";
    let guests = [1, 2, 3].map(|id| {
        let mut guest = board
            .guest(id)
            .append("root=/dev/vda")
            .daemon(&format!("khv-blk --disk {id}.img"));
        if id == 3 {
            guest = guest.flags("--memory-base 0x140000000");
            guest = (1..16).fold(guest, |guest, n| {
                guest.daemon(&format!("khv-blk --disk small{n}"))
            });
        }
        let disks = "head -qn 1 /dev/vd[b-p] 2>/dev/null | xargs; size=$(cat /sys/block/vda/size)";
        guest.start(&format!("{disks}\n{script}"))
    });
    guests
        .iter()
        .for_each(|guest| guest.wait_for_log("verified"));
    board.sh("for guest in 1 2 3; do khv set $guest 0 size=1G; done");

    let [.., third] = guests.each_ref().map(|guest| guest.finish());
    let disks: Vec<_> = (1..16).map(|n| format!("disk{n}")).collect();
    assert!(
        third.contains(&disks.join(" ")) && third.contains("140000000-14fffffff"),
        "{third}"
    );
    board.assert_no_kernel_warning();
}
