//! The overlays in `packaging/boards`, on each board's real device tree. None of this boots.

use std::ops::Range;
use std::path::Path;
use std::process::Command;

use fdt::Fdt;
use fdt::node::FdtNode;
use khv_abi::MEMORY_GRAIN;
use khv_abi::pages::CONTROL_SIZE;
use xtask::boards::{debian_tree, overlaid, pmp_entries};

struct Facts {
    overlay: &'static str,
    /// Where the smallest model has its 2 GiB. The boot loader fills in the tree's node.
    memory: u64,
    pmp_entries: u32,
    /// The node through which the board is reset.
    reset: &'static str,
    /// A device that a guest might own.
    device: &'static str,
}

fn registers(node: FdtNode) -> Range<u64> {
    let first = node.reg().unwrap().next().unwrap();
    let base = first.starting_address as u64;
    base..base + first.size.unwrap() as u64
}

fn covers(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// Returns the PMP entries that the root has left beside a sealed guest with a device.
fn check(tree: &Path, facts: &Facts) -> u32 {
    let blob = overlaid(tree, facts.overlay).unwrap();
    let tree = Fdt::new(&blob).unwrap();
    let khv = tree.find_compatible(&["khv,root"]).unwrap();
    let handles = khv.property("memory-region").unwrap().value.as_chunks().0;
    let region = |cell: &[u8; 4]| registers(tree.find_phandle(u32::from_be_bytes(*cell)).unwrap());
    let [control, pool] = <[_; 2]>::try_from(Vec::from_iter(handles.iter().map(region))).unwrap();
    assert_eq!(control.end - control.start, CONTROL_SIZE);

    // Clear of the boot loader's images at the bottom, and of itself at the top.
    let free = facts.memory + (768 << 20)..facts.memory + (1792 << 20);
    let reserved = tree.find_node("/reserved-memory").unwrap();
    for own in [&control, &pool] {
        assert!(covers(&free, own) && (own.start | own.end) % MEMORY_GRAIN == 0);
        let others = reserved.children().filter(|node| node.reg().is_some());
        let sharing = (others.map(registers)).filter(|it| it.start < own.end && own.start < it.end);
        assert_eq!(sharing.count(), 1, "{own:x?}");
    }

    let numbers = khv.property("khv,guarded").unwrap().value.as_chunks().0;
    let guarded = Vec::from_iter(numbers.as_chunks().0.iter().map(|pair: &[_; 2]| {
        let [base, size] = pair.map(u64::from_be_bytes);
        assert_eq!((base | size) % 4096, 0);
        base..base + size
    }));
    let node = |path| registers(tree.find_node(path).expect(path));
    assert!(guarded.iter().any(|it| covers(it, &node(facts.reset))));

    // OpenSBI closes its code, its data and the CLINT. The guest's private memory is a power of two.
    let (clint, device) = (tree.find_compatible(&["sifive,clint0"]), node(facts.device));
    let mut ranges = vec![
        ("closed", facts.memory..facts.memory + 0x4_0000),
        ("closed", facts.memory + 0x4_0000..facts.memory + 0x6_0000),
        ("closed", registers(clint.unwrap())),
        ("memory", pool.start..pool.start + (18 << 20)),
        ("device", device.start..device.end.next_multiple_of(4096)),
    ];
    ranges.extend(guarded.into_iter().map(|range| ("guarded", range)));
    let [root, guest] = pmp_entries(&ranges).unwrap();
    assert!(root.max(guest) <= facts.pmp_entries, "{root}, {guest}");
    facts.pmp_entries - root
}

#[test]
fn a_sealed_guest_with_a_device_just_fits_both_revisions_of_the_visionfive_2() {
    let facts = Facts {
        overlay: "visionfive2",
        memory: 0x4000_0000,
        pmp_entries: 8,
        reset: "/soc/i2c@12050000",
        device: "/soc/serial@10010000",
    };
    for revision in ["v1.2a", "v1.3b"] {
        let name = format!("starfive/jh7110-starfive-visionfive-2-{revision}.dtb");
        assert_eq!(check(&debian_tree(&name).unwrap(), &facts), 0);
    }
}

#[test]
fn the_overlay_for_the_k1_fits_a_banana_pi_f3() {
    let facts = Facts {
        overlay: "spacemit-k1",
        memory: 0,
        pmp_entries: 32,
        reset: "/soc/i2c@d401d800",
        device: "/soc/dma-bus/serial@d4017000",
    };
    let tree = debian_tree("spacemit/k1-bananapi-f3.dtb").unwrap();
    assert_eq!(check(&tree, &facts), 24);
}

#[test]
fn the_overlay_for_qemu_fits_its_virt_machine() {
    let facts = Facts {
        overlay: "qemu-virt",
        memory: 0x8000_0000,
        pmp_entries: 16,
        reset: "/soc/test@100000",
        device: "/soc/rtc@101000",
    };
    let dir = tempfile::tempdir().unwrap();
    let mut qemu = Command::new("qemu-system-riscv64");
    qemu.args([
        "-machine",
        "virt,dumpdtb=virt.dtb",
        "-m",
        "2G",
        "-display",
        "none",
    ]);
    assert!(qemu.current_dir(&dir).status().unwrap().success());
    assert_eq!(check(&dir.path().join("virt.dtb"), &facts), 9);
}
