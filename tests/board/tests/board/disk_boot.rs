//! Guests with no kernel, which boot from their disks.

use std::path::{Path, PathBuf};

use khv_board_tests::{Board, Kind, test_both_kinds};
use xtask::apt;
use xtask::command::{Run, quote, tool};

test_both_kinds!(grub_boots_debians_kernel_and_then_the_entry_that_the_guest_has_chosen);

/// Where the second partition starts.
const ROOT_OFFSET: u32 = 9 << 20;

fn grub() -> PathBuf {
    let package = apt::RISCV.unpack(&["grub-efi-riscv64-unsigned"]).unwrap();
    package.join("usr/lib/grub/riscv64-efi/monolithic/grubriscv64.efi")
}

/// Makes `disk.img` with a GPT. Its EFI partition has `loader` at `path`, and what `script` makes in
/// `esp`. Its second partition is empty. `disk.qcow2` is backed by it.
fn make_disk(board: &Board, loader: &Path, path: &str, script: &str) {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "truncate -s 100M disk.img
         printf 'start=1M, size=8M, type=uefi\\nsize=88M\\n' | /sbin/sfdisk -q --label gpt disk.img
         install -D {} esp/{path}
         {script}
         mformat -i disk.img@@1M -T 16384 ::; mcopy -si disk.img@@1M esp/* ::
         qemu-img create -qf qcow2 -b disk.img -F raw disk.qcow2
         head -c {ROOT_OFFSET} disk.img | head -c 6M >start; tail -c 1M disk.img >end
         tar -czf disk.tgz start end disk.qcow2",
        quote(&loader.to_string_lossy())
    );
    tool("sh")
        .args(["-ec", &script])
        .current_dir(&folder)
        .capture()
        .unwrap();
    board.copy_in(folder.path().join("disk.tgz"));
    board.sh("tar -xzf disk.tgz; mv start disk.img; truncate -s 99M disk.img; cat end >>disk.img");
}

/// Puts the sample guest's kernel and RAM disk into `files/boot`, and runs `mke2fs` on `files`.
fn make_file_system(board: &Board, arguments: &str) {
    board.sh(&format!(
        "mkdir -p files/boot; cp /usr/share/khv/Image /usr/share/khv/initrd.img files/boot
         mke2fs -qFt ext4 -d files {arguments} 88M >/dev/null"
    ));
}

fn grub_boots_debians_kernel_and_then_the_entry_that_the_guest_has_chosen(kind: Kind) {
    let board = Board::shared().with_guests(kind, "300M");
    let stub = "echo 'configfile (hd0,gpt2)/boot/grub.cfg' >esp/EFI/debian/grub.cfg";
    make_disk(&board, &grub(), "EFI/debian/grubriscv64.efi", stub);
    let entry = |name: &str| {
        format!(
            "menuentry {name} {{ linux /boot/Image quiet cryptomgr.notests entry={name}; initrd /boot/initrd.img; }}\n"
        )
    };
    let menu = "set root=hd0,gpt2\nset timeout=1\nset default=older\n".to_owned();
    board.sh("mkdir -p files/boot");
    board.write(
        "files/boot/grub.cfg",
        menu + &entry("older") + &entry("newer"),
    );
    make_file_system(&board, &format!("-E offset={ROOT_OFFSET} disk.img"));

    board.write(
        "web.toml",
        "memory = '256M'\nmax_harts = 2\n\
         [[disk]]\npath = 'disk.qcow2'\nformat = 'qcow2'\nbacking = 'disk.img'",
    );
    board.sh(&format!(
        "khv wait --ready web & waiter=$!
         khv run web.toml {} --no-console >run.log &
         wait $waiter",
        kind.flags()
    ));
    let state = || board.sh("khv exec web -- sh -c 'cat /proc/cmdline; nproc'");
    let expected =
        |name| format!("BOOT_IMAGE=/boot/Image quiet cryptomgr.notests entry={name}\n1\n");
    assert_eq!(state(), expected("older"));
    let log = board.sh("khv logs web");
    assert!(log.contains("GNU GRUB") && log.contains("*older"), "{log}");

    board.sh(
        "khv exec web -- sh -ec 'modprobe -a crc32c_generic ext4; mount -t ext4 /dev/vda2 /mnt
                  sed -i s/default=older/default=newer/ /mnt/boot/grub.cfg; umount /mnt
                  reboot; sleep 1000' || test $? = 125
              khv wait --ready web",
    );
    assert_eq!(state(), expected("newer"));
    let shown = board.sh(
        ": >shown; { echo 'echo $((6 * 7))x'; await 'grep -q 42x shown'; } |
                              socat - unix:/run/khv/1/uart >shown
                          khv stop web; await '! pidof khv'; cat run.log",
    );
    assert!(!shown.contains("by force"), "{shown}");
}

#[test]
fn extlinux_boots_a_created_guest() {
    let board = Board::shared();
    board.sh("mkdir -p files/boot/extlinux
              printf 'label a\\nlinux /boot/Image\\ninitrd /boot/initrd.img\\nappend quiet khv.run=%s\\n' \
                  $(echo 'cut -c -14 /proc/cmdline' | base64) >files/boot/extlinux/extlinux.conf");
    make_file_system(&board, "disk.img");
    let log = board.sh(
        "khv create 1 --memory 256M; khv-blk --guest 1 --disk disk.img &
                        khv start 1; khv wait 1; khv logs 1",
    );
    assert!(
        log.contains("\nquiet khv.run=\nkhv.run: exit status 0"),
        "{log}"
    );
}

#[test]
fn systemd_boot_starts_its_entry() {
    let board = Board::shared();
    let package = apt::RISCV.unpack(&["systemd-boot-efi"]).unwrap();
    let loader = package.join("usr/lib/systemd/boot/efi/systemd-bootriscv64.efi");
    let script = format!(
        "mkdir -p esp/loader/entries; cp {} esp/next.efi
         echo 'efi /next.efi' >esp/loader/entries/next.conf",
        quote(&grub().to_string_lossy())
    );
    make_disk(&board, &loader, "EFI/BOOT/BOOTRISCV64.EFI", &script);
    board.sh("khv create 1 --memory 64M; khv-blk --guest 1 --disk disk.img & khv start 1");
    board.wait_for_log(1, "GNU GRUB");
}

#[test]
fn the_loader_finds_a_disk_over_virtio_pci_and_an_nvme_disk_that_the_guest_owns() {
    let board = crate::functions::with_nvme(Board::builder().imsics());
    make_disk(&board, &grub(), "EFI/BOOT/BOOTRISCV64.EFI", "");
    board.sh("khv create 1 --memory 64M --transport pci; khv-blk --guest 1 --disk disk.img & khv start 1");
    board.sh(
        "dd if=disk.img of=/dev/nvme0n1 bs=1M count=9 conv=fsync 2>/dev/null
              dd if=disk.img of=/dev/nvme0n1 bs=1M skip=99 seek=299 conv=fsync 2>/dev/null
              khv create 2 --memory 64M --device 0000:00:08.0; khv start 2",
    );
    (1..=2).for_each(|guest| board.wait_for_log(guest, "GNU GRUB"));
}

#[test]
fn a_disk_with_nothing_to_boot_ends_the_guest_with_the_cause() {
    let board = Board::shared();
    let output = board.try_sh("truncate -s 1M disk.img; khv run --memory 64M --disk disk.img");
    assert_eq!(output.status, 4);
    assert!(
        output.stdout.contains("Nothing to boot"),
        "{}",
        output.stdout
    );
}
