//! Other programs' vhost-user backends, given to a KHV guest.

use khv_board_tests::Board;

const STORAGE_DAEMON: &str = "qemu-storage-daemon --blockdev driver=file,node-name=d,filename=disk.img \
    --export type=vhost-user-blk,id=e,node-name=d,writable=on,addr.type=unix,addr.path=disk.sock \
    --pidfile backend.pid & await test -s backend.pid";

fn board() -> Board {
    Board::builder()
        .packages(&["qemu-utils", "virtiofsd"])
        .shared()
}

#[test]
fn a_guest_uses_a_disk_of_qemu_storage_daemon_across_its_restart_and_a_folder_of_virtiofsd() {
    let board = board();
    let sum = board.sh("head -c 2097152 /dev/urandom >disk.img; head -c 1048576 disk.img | md5sum");
    board.sh(STORAGE_DAEMON);
    board.sh("mkdir folder; echo from the root >folder/note
         /usr/libexec/virtiofsd --socket-path fs.sock --shared-dir folder --log-level error &
         await test -S fs.sock");
    let guest = board.guest(1).create(
        "set -e; dd if=/dev/vda bs=64k count=16 iflag=direct 2>/dev/null | md5sum
         mount -t virtiofs files /mnt; cat /mnt/note; echo from the guest >/mnt/reply
         until ls /mnt | grep -q restarted; do sleep 0.2; done
         echo written | dd of=/dev/vda bs=512 conv=sync oflag=direct 2>/dev/null",
    );
    board.sh("khv attach 1 --vhost-user disk.sock --type block &
         khv attach 1 --vhost-user fs.sock --type fs --tag files &
         khv start 1; await test -s folder/reply
         kill -KILL $(cat backend.pid); await '! pidof qemu-storage-daemon'; rm backend.pid");
    board.sh(&format!("{STORAGE_DAEMON}; touch folder/restarted"));
    assert_eq!(guest.finish(), format!("{sum}from the root\n"));
    assert_eq!(
        board.sh("cat folder/reply; head -n 1 disk.img"),
        "from the guest\nwritten\n"
    );

    guest.destroy();
    assert!(board.inventory().contains("with 1 GiB free"));
}

#[test]
fn a_share_in_a_guests_file_is_mounted_also_after_a_reboot() {
    let board = board();
    let empty = board.inventory();
    board.sh("mkdir -p conf/out 'conf/my data'; echo shared >'conf/my data/note'");
    board.write(
        "script",
        "cat /data/note >>/mnt/share/copy; touch /data/new || echo refused >>/mnt/share/copy
         sync; [ $(wc -l </mnt/share/copy) -gt 2 ] || reboot -f",
    );
    let script = board.sh("base64 -w0 script");
    board.write(
        "conf/guest.toml",
        format!(
            "kernel = '/usr/share/khv/Image'
             initrd = '/usr/share/khv/initrd.img'
             append = 'quiet khv.run={script}'
             share = ['out', {{ path = 'my data', mount = '/data', read_only = true, cache = 'never' }}]"
        ),
    );
    board.sh("khv run conf/guest.toml; await '! pidof virtiofsd'");
    assert_eq!(board.sh("cat conf/out/copy"), "shared\nrefused\n".repeat(2));
    assert_eq!(board.inventory(), empty);
}

#[test]
fn a_backend_that_is_not_there_is_refused_and_takes_no_slot() {
    let board = Board::shared();
    board.create_probe(1, "", "idle");
    board.sh("touch plain");
    for socket in ["missing", "plain"] {
        let attach = format!("khv attach 1 --vhost-user {socket} --type block");
        board.assert_refused(&attach, &[socket, "start the backend"]);
    }
}

#[test]
fn any_type_of_backend_can_be_attached() {
    let board = Board::shared();
    board.sh("khv-rng --socket-path rng.sock & await test -S rng.sock");
    let guest = board.guest(1).create("head -c 4096 /dev/hwrng | wc -c");
    board.sh("khv attach 1 --vhost-user rng.sock --type rng & khv start 1");
    assert_eq!(guest.finish(), "4096\n");
}
