//! Linux as a sealed guest, which needs a kernel of its own.

use khv_board_tests::{Board, quote};
use xtask::kernel::Kernel;
use xtask::workspace::Workspace;

/// Four direct writers check what they read back. Then a file goes from the network to the disk and back again.
const SCRIPT: &str = "set -e
    dmesg | grep -q 'virtio.*assigned reserved memory node shared'
    head -c 1048576 /dev/urandom >/tmp/random
    for size in 4k 64k 256k 1M; do
        dd if=/tmp/random of=/$size bs=$size oflag=direct 2>/dev/null &&
        dd if=/$size bs=$size iflag=direct 2>/dev/null | cmp - /tmp/random &
        jobs=\"$jobs $!\"
    done
    for job in $jobs; do wait $job; done
    ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up
    echo listening
    socat -u TCP-LISTEN:9,reuseaddr CREATE:/received
    sync; echo 3 >/proc/sys/vm/drop_caches
    socat -u OPEN:/received TCP-LISTEN:10,reuseaddr
    sha256sum </received
    ! dmesg | grep -E 'WARNING:|BUG:|swiotlb buffer is full|I/O error'";

#[test]
#[ignore = "builds a kernel"]
fn soak_a_sealed_linux_guest_does_verified_disk_and_network_io_through_its_shared_memory() {
    let kernel = Kernel::checked(&Workspace::load().unwrap()).unwrap();
    let board = Board::builder().boot();
    board.write("Image", std::fs::read(kernel.image()).unwrap());
    board.sh("copy-rootfs disk.img; head -c 4194304 /dev/urandom >sent");
    let guest = (board.guest(1).harts(2).kernel("/work/Image"))
        .flags("--sealed --shared-memory 16M")
        .append("root=/dev/vda")
        .daemon("khv-blk --disk disk.img")
        .daemon("khv-net --tap tap0")
        .start(SCRIPT);
    board.sh("ip address add 192.0.2.1/24 dev tap0");
    board.sh("await -t 230 'khv logs 1 | grep -qE \"listening|exit status|panic\"'");
    assert!(guest.log().ends_with("listening\n"));
    board.assert_refused("khv dump 1 core", &["sealed"]);
    for transfer in [
        "OPEN:sent TCP:192.0.2.2:9",
        "TCP:192.0.2.2:10 CREATE:returned",
    ] {
        board.wait_until(&format!("socat -u {transfer} 2>/dev/null"));
    }
    let sum = board.sh("cmp sent returned; sha256sum <sent");
    assert_eq!(guest.finish(), format!("listening\n{sum}"));
    let on_disk = format!("debugfs -R {} disk.img | sha256sum", quote("cat /received"));
    assert_eq!(board.sh(&on_disk), sum);
    guest.destroy();
    board.assert_no_kernel_warning();
}
