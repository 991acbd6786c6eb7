//! Daemons' devices on a guest's PCI bus, and adding and removing devices while it runs.

use khv_board_tests::{Board, Kind, test_both_kinds};

test_both_kinds!(a_request_takes_one_trap_and_its_interrupt_none);

const SAMPLE: &str = "kernel = '/usr/share/khv/Image'\ninitrd = '/usr/share/khv/initrd.img'\n\
                      append = 'quiet cryptomgr.notests'\n";

fn a_request_takes_one_trap_and_its_interrupt_none(kind: Kind) {
    const READS: u64 = 500;

    let board = Board::builder().imsics().shared().with_guests(kind, "300M");
    board.sh("truncate -s 2M disk.img");
    let script = format!(
        "set -e; echo ready; until grep -qx 8192 /sys/block/vda/size; do usleep 100000; done
         dd if=/dev/vda of=/dev/null bs=4k count={READS} iflag=direct status=none
         awk '/PCI-MSIX.*virtio0-req/ {{ print \"messages\", $2 }}' /proc/interrupts; sleep 1000"
    );
    let guest = board.guest(1).flags("--hart-ids 2 --transport pci");
    let guest = guest
        .daemon("khv-blk --disk disk.img --poll off")
        .start(&script);
    guest.wait_for_log("ready");
    let before = board.total(1, "traps");
    board.sh("khv set 1 block size=4M");
    guest.wait_for_log("messages 50");
    // The rest are for the new size.
    let traps = board.total(1, "traps") - before;
    assert!(traps < READS + 20, "{traps}");
    board.assert_no_kernel_warning();
}

#[test]
fn an_interrupt_waits_in_the_status_register_while_intx_is_disabled() {
    let board = Board::shared();
    board.sh("echo first >disk.img; truncate -s 1M disk.img");
    let guest = board.guest(1).flags("--transport pci");
    let log = guest.daemon("khv-blk --disk disk.img").run(
        r"config=/sys/block/vda/device/../config
          disable() { printf $1 | dd of=$config bs=1 seek=5 conv=notrunc status=none; }
          status() { dd if=$config bs=1 skip=6 count=1 status=none | od -An -tx1; }
          status; disable '\4'
          head -c 6 /dev/vda &
          until status | grep 18; do :; done
          echo enabling; disable '\0'; wait; status",
    );
    assert_eq!(log, " 10\n 18\nenabling\nfirst\n 10\n");
}

/// Under a supervisor, a disk and a network card come and go.
fn plug_and_unplug(board: &Board, keys: &str) {
    let guest = |script: &str| board.sh(&format!("khv exec web -- sh -ec '{script}' </dev/null"));
    let await_in_guest = |test: &str| guest(&format!("until {test}; do usleep 100000; done"));
    board.write("web.toml", format!("{SAMPLE}{keys}\nrng = true\n"));
    board.sh(
        "echo first >a.img; truncate -s 1M a.img; mke2fs -qFt ext4 b.img 8M >/dev/null
              khv wait --ready web & waiter=$!
              khv run web.toml --no-console >run.log 2>&1 &
              wait $waiter
              khv-blk --guest web --disk a.img & echo $! >a.pid",
    );
    await_in_guest("[ -b /dev/vda ]");
    assert_eq!(
        guest("head -c 6 /dev/vda; head -c 8 /dev/hwrng >/dev/null"),
        "first\n"
    );
    board.sh("khv detach web block; [ ! -e /proc/$(cat a.pid)/fd/0 ]");
    guest("[ ! -e /dev/vda ]");

    // These are the supervisor's, and the disk takes the slot that has just been emptied.
    board.sh("printf '[[disk]]\\npath = \"b.img\"\\n[[net]]\\ntap = \"tap0\"\\n' >>web.toml; khv reload web");
    await_in_guest("[ -b /dev/vda -a -e /sys/class/net/eth0 ]");
    guest("modprobe -a crc32c_generic ext4; mount /dev/vda /mnt; echo kept >/mnt/file");
    board.assert_refused("khv detach web block", &["/dev/vda is in use", "--force"]);
    guest("umount /mnt");
    board.sh("khv detach web block; khv detach web net");
    guest("[ ! -e /dev/vda -a ! -e /sys/class/net/eth0 ]");
    assert_eq!(
        board.sh("debugfs -R 'cat file' b.img 2>/dev/null"),
        "kept\n"
    );
    let slots = board.json("khv show web --json")["slots"].take();
    let kinds = slots.as_array().unwrap().iter().map(|it| &it["type"]);
    assert_eq!(Vec::from_iter(kinds), ["console", "rng", "vsock"]);
    board.assert_refused("khv detach web vsock", &["--force"]);
    assert_eq!(guest("dmesg | grep -E \"WARNING|I/O error\" || true"), "");
    board.sh("khv stop web; await '! pidof khv'");
    board.assert_no_kernel_warning();
}

#[test]
fn devices_come_and_go_over_virtio_mmio() {
    plug_and_unplug(&Board::shared(), "");
}

#[test]
fn devices_come_and_go_over_virtio_pci_with_intx() {
    plug_and_unplug(&Board::shared(), "transport = 'pci'");
}

#[test]
fn devices_come_and_go_over_virtio_pci_with_msi_x() {
    let board = Board::builder().imsics().shared();
    plug_and_unplug(&board, "transport = 'pci'\nhart_ids = [2]");
}
