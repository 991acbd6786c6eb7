//! What the firmware and `khv` make of real boards' device trees, also with the overlays in
//! `packaging/boards`. None of this boots.

use std::ops::Range;
use std::path::Path;
use std::process::Command;

use fdt::Fdt;
use fdt::node::FdtNode;
use khv::board::resets;
use khv_abi::MEMORY_GRAIN;
use khv_abi::pages::CONTROL_SIZE;
use xtask::boards::{debian_tree, overlaid, plan};

struct Facts {
    overlay: &'static str,
    chip: &'static str,
    /// The end of what the boot loader loads.
    loaded: u64,
    /// Where the smallest model has its 2 GiB. The boot loader fills in the tree's node.
    memory: u64,
    pmp_entries: u64,
    /// Words for each way to reset it that is found.
    resets: &'static [&'static str],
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

/// Writes a node in the form in which Linux shows it.
fn unfold(node: FdtNode, folder: &Path) {
    for property in node.properties() {
        xtask::files::write(&folder.join(property.name), property.value).unwrap();
    }
    node.children()
        .for_each(|child| unfold(child, &folder.join(child.name)));
}

/// Returns the PMP entries that the root has left beside a sealed guest with a device, or why no
/// guest is sealed.
fn check(tree: &Path, facts: &Facts) -> Result<u64, String> {
    let blob = overlaid(tree, facts.overlay).unwrap();
    let tree = Fdt::new(&blob).unwrap();
    let khv = tree.find_compatible(&["khv,root"]).unwrap();
    let handles = khv.property("memory-region").unwrap().value.as_chunks().0;
    let region = |cell: &[u8; 4]| registers(tree.find_phandle(u32::from_be_bytes(*cell)).unwrap());
    let [control, pool] = <[_; 2]>::try_from(Vec::from_iter(handles.iter().map(region))).unwrap();
    assert_eq!(control.end - control.start, CONTROL_SIZE);

    // Clear of the boot loader's images at the bottom, and of itself at the top.
    let free = facts.loaded..facts.memory + (1920 << 20);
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

    // OpenSBI closes its code, its data and the CLINT. The guest's private memory is a power of two.
    let (clint, device) = (tree.find_compatible(&["sifive,clint0"]), node(facts.device));
    let aligned = pool.start.next_multiple_of(16 << 20);
    let mut ranges = vec![
        ("closed", facts.memory..facts.memory + 0x4_0000),
        ("closed", facts.memory + 0x4_0000..facts.memory + 0x8_0000),
        ("closed", registers(clint.unwrap())),
        ("memory", aligned..aligned + (18 << 20)),
        ("device", device.start..device.end.next_multiple_of(4096)),
    ];
    ranges.extend(guarded.into_iter().map(|range| ("guarded", range)));
    let ([root, guest], guarded) = plan(facts.chip, &ranges).unwrap();
    assert!(root.max(guest) <= facts.pmp_entries, "{root}, {guest}");

    let folder = tempfile::tempdir().unwrap();
    unfold(tree.find_node("/").unwrap(), folder.path());
    let found = format!("{:?}", resets::find(folder.path()));
    assert!(facts.resets.iter().all(|it| found.contains(it)), "{found}");
    resets::check(folder.path(), &guarded).map_err(|error| error.to_string())?;
    Ok(facts.pmp_entries - root)
}

#[test]
fn a_sealed_guest_with_a_device_just_fits_both_revisions_of_the_visionfive_2() {
    let facts = Facts {
        overlay: "visionfive2",
        memory: 0x4000_0000,
        pmp_entries: 8,
        resets: &[
            "/gpio-restart",
            "/soc/watchdog@13070000",
            "/soc/i2c@12050000/pmic@36",
        ],
        chip: "starfive,jh7110",
        loaded: 0x8c00_0000,
        device: "/soc/serial@10010000",
    };
    for revision in ["v1.2a", "v1.3b"] {
        let name = format!("starfive/jh7110-starfive-visionfive-2-{revision}.dtb");
        assert_eq!(check(&debian_tree(&name).unwrap(), &facts), Ok(0));
    }
}

#[test]
fn the_overlay_for_the_k1_fits_a_banana_pi_f3_whose_reset_vectors_forbid_a_seal() {
    let facts = Facts {
        overlay: "spacemit-k1",
        memory: 0,
        pmp_entries: 32,
        resets: &["/soc/i2c@d401d800/pmic@41"],
        chip: "spacemit,k1",
        loaded: 0x3400_0000,
        device: "/soc/dma-bus/serial@d4017000",
    };
    let tree = debian_tree("spacemit/k1-bananapi-f3.dtb").unwrap();
    let refusal = check(&tree, &facts).unwrap_err();
    assert!(refusal.contains("reset vectors"), "{refusal}");
}

#[test]
fn the_overlay_for_qemu_fits_its_virt_machine() {
    let facts = Facts {
        overlay: "qemu-virt",
        memory: 0x8000_0000,
        pmp_entries: 16,
        resets: &["/soc/test@100000"],
        chip: "riscv-virtio",
        loaded: 0x9000_0000,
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
    assert_eq!(check(&dir.path().join("virt.dtb"), &facts), Ok(10));
}
