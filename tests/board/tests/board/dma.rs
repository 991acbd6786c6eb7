//! A PCI device that does DMA, QEMU's `edu`, behind QEMU's RISC-V IOMMU.

use khv_board_tests::{Board, Kind, test_both_kinds};

const EDU: &str = "--device 0000:00:08.0";
const OTHER: &str = "--device 0000:00:0c.0";
const FUNCTION: &str = "/sys/bus/pci/devices/0000:00:0c.0";
const MARK: &[u8] = b"kramkram";

test_both_kinds! {
    dma_reaches_the_guests_memory_and_is_blocked_and_reported_elsewhere,
}

/// In slots 8, 12 and 16, a device has an interrupt line that the root does not use. `edu` has no
/// reset, so each serves only one guest.
fn board() -> Board {
    let edu = "edu,addr=8,dma_mask=0xffffffffffff";
    (Board::builder().qemu_args(&["-machine", "iommu-sys=on", "-device", edu]))
        .qemu_args(&[
            "-device",
            &edu.replace("=8", "=c"),
            "-device",
            "nvme,serial=1,addr=10",
        ])
        .qemu_args(&[
            "-device",
            "e1000,addr=9,romfile=",
            "-device",
            "pvpanic-pci,addr=a",
        ])
        // Linux would wait for a driver of the IOMMU, which it lacks.
        .append("deferred_probe_timeout=0 iomem=relaxed")
        .boot()
}

/// Has the root drive the device, to copy a word of physical memory.
fn copy_in_the_root(board: &Board, from: u64, to: u64) {
    board.sh(&format!(
        "bar=$(cut -d' ' -f1 {FUNCTION}/resource | head -1)
         printf '\\6' | dd of={FUNCTION}/config bs=1 seek=4 2>/dev/null
         run() {{
             await \"[ \\$((\\$(devmem $((bar + 0x98)) 32) & 1)) = 0 ]\"
             devmem $((bar + 0x80)) 64 $1; devmem $((bar + 0x88)) 64 $2
             devmem $((bar + 0x90)) 64 8; devmem $((bar + 0x98)) 64 $3
         }}
         run {from} 0x40000 1; run 0x40000 {to} 3; run 0 0 0"
    ));
}

fn dma_reaches_the_guests_memory_and_is_blocked_and_reported_elsewhere(kind: Kind) {
    let board = board();
    let (control, pool) = (board.layout().control, board.layout().pool);
    // Its neighbour's memory ends where a bare-metal guest's begins.
    board.create_probe(2, "", "idle");
    let board = board.with_guests(kind, "64M");
    let own_end = match kind {
        Kind::BareMetal => pool.start + (32 << 20),
        Kind::Vm => 0x8100_0000,
    };
    let (neighbour, unused) = (pool.start, control.end - 8);
    let mut foreign = vec![neighbour, pool.start + (16 << 20) - 8, own_end, unused];
    foreign.extend(match kind {
        // The firmware and the root's kernel; the hypervisor.
        Kind::BareMetal => vec![0x8000_0000, 0x8020_0000],
        Kind::Vm => vec![pool.start + (16 << 20)],
    });
    let words = || Vec::from_iter(foreign.iter().map(|&at| board.read_memory(at, 8)));
    let before = words();
    assert_ne!(before[0], [0; 8]);

    let list: String = foreign.iter().map(|at| format!(",{at:#x}")).collect();
    board.create_probe(1, EDU, &format!("dma{list} dma-and-leave,{unused:#x}"));
    let log = board.sh("khv start 1; khv wait 1; khv logs 1");
    let reads: String = (foreign.iter().map(|at| format!("{at:#x} reads 0x0\n"))).collect();
    assert_eq!(log, format!("own memory works\n{reads}"));
    khv_rig::wait_until("a read and a write of each to be reported", || {
        board.total(1, "dma_faults") >= 2 * foreign.len() as u64
    });
    board.sh("dmesg | grep -q 'khv: blocked DMA to 0x.* by a device of guest 1'");
    assert_eq!(board.total(2, "dma_faults"), 0);

    // The other device's guest goes while a write is still to come, and then the root enables it.
    board.sh("khv destroy 1");
    let scratch = pool.start + (8 << 20);
    copy_in_the_root(&board, neighbour, scratch);
    assert_eq!(board.read_memory(scratch, 8), before[0]);
    board.create_probe(1, OTHER, &format!("dma-and-leave,{unused:#x}"));
    board.finish_probe(1);
    board.wait_until(&format!(
        "printf '\\6' | dd of={FUNCTION}/config bs=1 seek=4 2>/dev/null
         [ $(($(devmem $(($(cut -d' ' -f1 {FUNCTION}/resource | head -1) + 0x98)) 32) & 1)) = 0 ]"
    ));
    assert!(!words().contains(&MARK.to_vec()));
    copy_in_the_root(&board, neighbour, scratch + 8);
    assert_eq!(board.read_memory(scratch + 8, 8), [0; 8]);
    let again = format!("khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe {OTHER}");
    board.assert_refused(&again, &["cannot be reset"]);

    // One that has a reset can be given again.
    (0..2).for_each(|_| _ = board.probe("--device 0000:00:10.0", "off"));
    board.assert_no_kernel_warning();
}

#[test]
fn a_device_that_cannot_be_given_is_refused_by_name() {
    let board = board();
    let create = "khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe";
    board.sh("khv cluster create c --memory 64M");
    for (flags, words) in [
        (
            "--device 0000:00:1f.0",
            "0000:00:1f.0: the root has no such PCI",
        ),
        (
            "--device 0000:00:0a.0",
            "BAR 0 is smaller than a 4 KiB page",
        ),
        ("--device 0000:00:09.0", "another device uses its interrupt"),
        ("--device /soc/virtio_mmio@10001000", "no IOMMU or IOPMP"),
        (
            &format!("{EDU} --cluster c --min-memory 8M"),
            "must keep all its memory",
        ),
    ] {
        board.assert_refused(&format!("{create} {flags}"), &[words]);
    }

    board.create_probe(2, &format!("{EDU} --cluster c"), "idle");
    board.assert_refused(&format!("{create} {EDU}"), &["guest 2 owns it"]);
    let shrink = "khv-balloon --guest 2 --size 8M";
    board.assert_refused(shrink, &["minimum of 16 MiB"]);
    board.assert_no_kernel_warning();
}
