//! The emulated board and its harness, apart from any guest.

use khv_board_tests::{Board, Output};

#[test]
fn a_script_reports_its_status_and_both_streams() {
    let output = Board::shared().try_sh("echo out; printf err >&2; exit 7");
    assert_eq!(
        output,
        Output {
            status: 7,
            stdout: "out\n".into(),
            stderr: "err".into()
        }
    );
}

#[test]
fn large_files_and_output_arrive_whole() {
    let board = Board::shared();
    let text: String = (0..400_000).map(|line| format!("{line}\n")).collect();
    board.write("it's a/file", &text);
    assert!(board.sh("cat \"it's a/file\"") == text);
}

#[test]
fn what_a_test_starts_outlives_its_script_but_not_the_test() {
    let board = Board::shared();
    let boot = board.sh("cat /proc/sys/kernel/random/boot_id");
    let sleeper = board
        .sh("touch file; ip link add br0 type bridge; mount -t tmpfs x /mnt; sleep 999 & echo $!");
    board.sh(&format!("kill -0 {sleeper}"));

    board.clean();
    assert_ne!(board.try_sh(&format!("kill -0 {sleeper}")).status, 0);
    assert_eq!(
        board.sh("ls -A; ls /sys/class/net; grep /mnt /proc/mounts || true"),
        "lo\n"
    );
    assert_eq!(board.sh("cat /proc/sys/kernel/random/boot_id"), boot);
}

#[test]
fn the_root_has_its_tools() {
    let board = Board::shared();
    board.sh("fio --version; iperf3 --version; socat -V; cyclictest --help; which devmem base64
              copy-rootfs disk.img; e2fsck -fn disk.img; mount -o loop disk.img /mnt
              chroot /mnt /bin/sh -ec 'fio --version; iperf3 --version; socat -V; cyclictest --help'");
    board.assert_no_kernel_warning();
}

#[test]
fn physical_memory_is_readable_from_outside() {
    // The magic number in the header of the root's kernel.
    assert_eq!(Board::shared().read_memory(0x8020_0038, 4), b"RSC\x05");
}
