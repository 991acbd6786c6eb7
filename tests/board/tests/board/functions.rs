//! PCI functions that a guest owns, with their own drivers.

use khv_board_tests::{Board, Builder, Kind, test_both_kinds};

use crate::imsic::{FILES, M_FILES, assert_nothing_came};

test_both_kinds!(linux_boots_from_its_nvme_disk_uses_its_network_card_and_outlives_the_root);

const NVME: &str = "0000:00:08.0";
const CARD: &str = "0000:00:09.0";

/// An NVMe disk of 300 MiB, whose contents go with the board.
pub fn with_nvme(board: Builder) -> Board {
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(300 << 20).unwrap();
    let drive = format!("if=none,id=nvme,format=raw,file={}", image.path().display());
    let board = board.qemu_args(&["-drive", &drive]);
    let board = board
        .qemu_args(&["-device", "nvme,serial=1,drive=nvme,addr=8"])
        .boot();
    board.sh("modprobe nvme; await '[ -b /dev/nvme0n1 ]'");
    board
}

fn linux_boots_from_its_nvme_disk_uses_its_network_card_and_outlives_the_root(kind: Kind) {
    // Each kind has one of the cards, and the root has the other, at the far end of its cable.
    let (card, roots) = if kind == Kind::Vm {
        ("igb", "e1000e")
    } else {
        ("e1000e", "igb")
    };
    let mut board = Board::builder().imsics().append("panic=0");
    for (model, slot) in [(card, 9), (roots, 10)] {
        board = board.qemu_args(&["-netdev", &format!("hubport,id=n{slot},hubid=0")]);
        board = board.qemu_args(&[
            "-device",
            &format!("{model},netdev=n{slot},addr={slot:x},romfile="),
        ]);
    }
    let board = with_nvme(board).with_guests(kind, "300M");
    board.sh(&format!(
        "copy-rootfs root.img; dd if=root.img of=/dev/nvme0n1 bs=1M conv=sparse,fsync 2>/dev/null || cp root.img /dev/nvme0n1
         modprobe {roots}; ip address add 192.0.2.1/24 dev eth0; ip link set eth0 up
         iperf3 --server --bind 192.0.2.1 >/dev/null &"
    ));
    let guest = || {
        let flags = format!("--hart-ids 2 --device {NVME} --device {CARD}");
        board.guest(1).flags(&flags).append("root=/dev/nvme0n1")
    };
    let output = guest().run(
        "ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up
         until ping -c 1 -W 1 192.0.2.1 >/dev/null; do :; done
         iperf3 --client 192.0.2.1 --bytes 2M >/dev/null; iperf3 --client 192.0.2.1 --bytes 2M -R >/dev/null
         grep -o 'PCI-MSIX.*\\(nvme0q1\\|eth0\\)$' /proc/interrupts | wc -l
         echo 1 >/sys/class/nvme/nvme0/device/reset
         echo written >/note; sync",
    );
    assert_eq!(output, "2\n");
    let note =
        board.sh("await '[ -b /dev/nvme0n1 ]'; debugfs -R 'cat note' /dev/nvme0n1 2>/dev/null");
    assert_eq!(note, "written\n");
    board.assert_no_kernel_warning();

    let reading =
        "while dd if=/dev/nvme0n1 bs=1k skip=1 count=1 iflag=direct status=none | grep -q khv-guest
                   do echo tick; usleep 100000; done";
    guest().start(reading).wait_for_log("tick");
    board.spawn("echo c >/proc/sysrq-trigger");
    khv_rig::wait_until("the root to panic", || {
        board.serial_log().contains("end Kernel panic")
    });
    let ticks = || board.read_log(1).matches("tick").count();
    let at_panic = ticks();
    khv_rig::wait_until("ten more reads", || ticks() >= at_panic + 10);
}

#[test]
fn with_a_plic_linux_drives_its_function_by_intx_across_a_reboot_and_a_kill_of_its_daemon() {
    let board = Board::builder().qemu_args(&["-machine", "iommu-sys=on"]);
    let board = with_nvme(board.append("deferred_probe_timeout=0"));
    board.write(
        "web.toml",
        format!(
            "kernel = '/usr/share/khv/Image'\ninitrd = '/usr/share/khv/initrd.img'\n\
             append = 'quiet cryptomgr.notests'\ndevice = '{NVME}'"
        ),
    );
    let guest = |script: &str| board.sh(&format!("khv exec web -- sh -ec '{script}' </dev/null"));
    let disk = "until [ -b /dev/nvme0n1 ]; do usleep 100000; done";
    board.sh("khv wait --ready web & waiter=$!; khv run web.toml --no-console >run.log 2>&1 & wait $waiter");
    guest(&format!(
        "{disk}; echo kept | dd of=/dev/nvme0n1 conv=fsync status=none; grep -q PLIC.*nvme0q1 /proc/interrupts"
    ));
    board.assert_refused("khv detach web pci", &["owns that PCI function"]);

    board.sh("old=$(pidof khv-pci); kill -KILL $old; await \"pidof khv-pci | grep -vq $old\"");
    guest("echo 1 >/sys/class/nvme/nvme0/device/remove; khv-rescan");
    assert_eq!(guest(&format!("{disk}; head -c 5 /dev/nvme0n1")), "kept\n");
    board.try_sh("khv exec web -- reboot -f </dev/null");
    board.sh("await 'khv show web | grep -q \"starts *2\"'; khv wait --ready web");
    assert_eq!(guest(&format!("{disk}; head -c 5 /dev/nvme0n1")), "kept\n");
    board.sh("khv stop web; await '! pidof khv khv-pci'; await '[ -b /dev/nvme0n1 ]'");
    board.assert_no_kernel_warning();
}

/// With two of QEMU's `edu`, which has no reset and so serves one guest.
fn misuse(board: Builder, is_counted: bool) -> Board {
    let board =
        with_nvme(
            board
                .imsics()
                .qemu_args(&["-device", "edu,addr=9", "-device", "edu,addr=a"]),
        );
    let flags = "--hart-ids 2 --interrupts imsic --transport pci --device";
    let mut board = board;
    for (kind, edu) in [
        (Kind::BareMetal, "0000:00:09.0"),
        (Kind::Vm, "0000:00:0a.0"),
    ] {
        board = board.with_guests(kind, "64M");
        board.create_probe(2, "--hart-ids 3 --interrupts imsic", "watch-file");
        board.sh("khv start 2");
        let unused = board.layout().control.end - 8;
        let foreign = [FILES + 0x6000, FILES + 0x7000, M_FILES + 0x3000, unused];
        let list: String = foreign.iter().map(|at| format!(",{at:#x}")).collect();
        board.create_probe(1, &format!("{flags} {edu}"), &format!("msi{list}"));
        let log = board.sh("khv start 1; khv wait 1; khv logs 1");
        assert_eq!(
            log,
            format!("message 0x20\n{}", "message 0x0\n".repeat(foreign.len()))
        );
        assert_nothing_came(&board, 2);
        assert_eq!(board.read_memory(unused, 8), [0; 8]);
        khv_rig::wait_until("each to be reported", || {
            !is_counted || board.total(1, "dma_faults") >= foreign.len() as u64
        });
        board.sh("khv destroy 1; khv destroy 2");

        // All but the command, the status and MSI-X's control.
        let config = || {
            board.sh(&format!(
                "od -An -v -tx2 -w2 -N256 /sys/bus/pci/devices/{NVME}/config | sed '3,4d; 34d'"
            ))
        };
        board.create_probe(
            1,
            &format!("{flags} {NVME}"),
            "configure,88172645463325252,500",
        );
        let before = config();
        assert_eq!(
            board.sh("khv start 1; khv wait 1; khv logs 1"),
            "configured\n"
        );
        assert_eq!(config(), before);
        board.sh("khv destroy 1; await '[ -b /dev/nvme0n1 ]'; head -c 512 /dev/nvme0n1 >/dev/null");
    }
    board.assert_no_kernel_warning();
    board
}

#[test]
fn a_guests_messages_and_configuration_writes_reach_nothing_outside_it() {
    misuse(Board::builder(), true);
}

#[test]
fn nor_do_they_where_linux_drives_the_iommu_and_a_kexec_ends_such_a_guest() {
    let board = misuse(Board::builder().backported_kernel(), false);
    let sealed =
        format!("khv create 1 --sealed --kernel /usr/share/khv/tests/probe --device {NVME}");
    board.assert_refused(&sealed, &["--trusted"]);
    board.create_probe(1, &format!("--device {NVME}"), "tick");
    board.sh("khv start 1");
    board.wait_for_log(1, "tick");
    board.spawn("kexec /usr/share/khv/Image");
    khv_rig::wait_until("the guest's log to go with it", || {
        board.read_log(1).is_empty()
    });
}
