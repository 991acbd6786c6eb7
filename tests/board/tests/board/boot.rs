//! The whole path: a guest boots from a disk that khv-blk serves.

use khv_board_tests::Board;

/// Boots a guest with 2 harts from an ext4 image, has it write a file, and looks for that file.
fn guest_writes_to_its_root_disk(board: Board) {
    board.sh("copy-rootfs disk.img");
    let guest = board.guest(1).harts(2).append("root=/dev/vda");
    let guest = guest.daemon("khv-blk --disk disk.img").create(
        "nproc
         awk '$2 == \"/\" { print $1, $3 }' /proc/mounts
         tee /written </proc/sys/kernel/random/uuid",
    );
    assert_eq!(
        board.sh("nproc"),
        "2\n",
        "the root lends two of its four harts"
    );
    guest.start();
    let output = guest.finish();
    let written = output.strip_prefix("2\n/dev/vda ext4\n").expect(&output);
    assert_eq!(written.trim().len(), 36, "{output}");
    guest.destroy();

    assert_eq!(board.sh("nproc"), "4\n");
    board.sh("for cpu in 0 1 2 3; do taskset -c $cpu true; done");
    assert_eq!(board.sh("debugfs -R 'cat /written' disk.img"), written);
    board.sh("e2fsck -fn disk.img");
    assert!(
        !board.sh("dumpe2fs -h disk.img").contains("needs_recovery"),
        "it was unmounted"
    );
    board.assert_no_kernel_warning();
}

#[test]
fn a_guest_boots_from_khv_blk_and_the_root_finds_what_it_wrote() {
    guest_writes_to_its_root_disk(Board::shared());
}

#[test]
#[ignore = "a soak"]
fn soak_linux_boots_on_a_cpu_without_the_hypervisor_extension() {
    let board = Board::builder().cpu("rv64,h=false").boot();
    guest_writes_to_its_root_disk(board);
}

#[test]
#[ignore = "a soak"]
fn soak_linux_boots_on_a_sifive_u54() {
    guest_writes_to_its_root_disk(Board::builder().cpu("sifive-u54").boot());
}
