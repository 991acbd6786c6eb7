//! The generated device tree, read back by dtc's own tools.

use std::fs;
use std::path::Path;
use std::process::Command;

use khv::board::cpus::Cpus;
use khv::board::owned::Owned;
use khv::boot::cmdline::CommandLine;
use khv::boot::image::TREE_SIZE;
use khv::boot::map::Map;
use khv::boot::node::Node;
use khv::boot::tree::Machine;
use khv_abi::traits::{TRAIT_CONSOLE, TRAIT_VIRT};

type Properties<'a> = &'a [(&'a str, &'a [u8])];

/// Writes a root's tree with these harts: each an ID, and properties.
fn root_cpus(harts: &[(u32, Properties<'_>)], usable: u64) -> Cpus {
    let tree = tempfile::tempdir().unwrap();
    let cpus = tree.path().join("cpus");
    fs::create_dir_all(cpus.join("cpu-map")).unwrap();
    fs::write(cpus.join("timebase-frequency"), 4_000_000u32.to_be_bytes()).unwrap();
    for (id, properties) in harts {
        let node = cpus.join(format!("cpu@{id:x}"));
        fs::create_dir(&node).unwrap();
        let common: [(&str, &[u8]); 2] = [("device_type", b"cpu\0"), ("reg", &id.to_be_bytes())];
        for (name, value) in common.iter().chain(*properties) {
            fs::write(node.join(name), value).unwrap();
        }
    }
    Cpus::read(tree.path(), usable).unwrap()
}

fn machine(cpus: &Cpus, append: &str) -> Vec<u8> {
    tree(cpus, append, Map::new(0x4000_0000, 0, false))
        .flatten()
        .unwrap()
}

fn tree(cpus: &Cpus, append: &str, map: Map) -> Node {
    let clock = Owned {
        bus_addresses: Vec::new(),
        path: "/soc/pwm@201000/".into(),
        registers: Vec::from_iter(Some(0x20_1000..0x20_2000)),
        source: 20,
        clocks: vec![24_000_000],
        properties: [
            ("odd".into(), vec![1, 2, 3]),
            ("text".into(), b"a\x011\0\x00002\0".into()),
        ]
        .into(),
    };
    let machine = Machine {
        files: None,
        virtio_pci: false,
        functions: None,
        tells_of_slots: false,
        model: "KHV guest 1".into(),
        cpus,
        channels: &[khv::Joined {
            name: "link".parse().unwrap(),
            memory: 0x1_4000_0000..0x1_4000_1000,
            read_only: true,
        }],
        watchdog: Some(std::time::Duration::from_millis(2500)),
        memory: 0x1_2000_0000..0x1_3000_0000,
        map,
        harts: cpus.count,
        legacy_virtio: false,
        names_console: true,
        sources: khv_abi::window::SOURCE_LAST,
        uarts: 1 << 2,
        command_line: CommandLine::new(append, 2).unwrap(),
        initrd: Some(0x1_2f00_0000..0x1_2f00_1234),
        seed: Some([9; 32]),
        shared: 0,
        owned: &[clock],
    };
    machine.tree()
}

fn plain_cpus() -> Cpus {
    let hart: &[(&str, &[u8])] = &[("riscv,isa", b"rv64imac\0"), ("mmu-type", b"riscv,sv39\0")];
    root_cpus(&[(0, hart), (1, hart), (2, hart)], 0b111)
}

fn tool(program: &str, options: &[&str], blob: &Path, rest: &[&str]) -> String {
    let output = Command::new(program)
        .args(options)
        .arg(blob)
        .args(rest)
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

#[test]
fn the_tree_is_valid_and_describes_memory_harts_and_slots() {
    let blob = tempfile::NamedTempFile::new().unwrap();
    fs::write(&blob, machine(&plain_cpus(), "a=\"b\"; };")).unwrap();
    let source = tool(
        "dtc",
        &["-Wno-interrupt_provider", "-I", "dtb"],
        blob.path(),
        &[],
    );
    let get = |kind, node, property| tool("fdtget", &["-t", kind], blob.path(), &[node, property]);

    assert_eq!(get("x", "/memory", "reg"), "1 20000000 0 10000000");
    assert_eq!(
        get("x", "/soc/channel", "reg"),
        "1 40000000 0 1000 0 40320000 0 1000"
    );
    assert_eq!(get("u", "/soc/watchdog", "timeout-sec"), "3");
    assert_eq!(get("x", "/chosen", "linux,initrd-end"), "1 2f001234");
    assert!(get("s", "/chosen", "bootargs").ends_with("maxcpus=2 a=\"b\"; };"));
    assert_eq!(
        tool("fdtget", &["-l"], blob.path(), &["/cpus"]),
        "cpu@0\ncpu@1"
    );
    let contexts = [
        "/cpus/cpu@0/interrupt-controller",
        "/cpus/cpu@1/interrupt-controller",
    ]
    .map(|node| get("u", node, "phandle") + " 9");
    assert_eq!(
        get(
            "u",
            "/soc/interrupt-controller@40000000",
            "interrupts-extended"
        ),
        contexts.join(" ")
    );
    assert_eq!(source.matches("virtio,mmio").count(), 15);
    assert_eq!(get("s", "/soc/serial@40302000", "compatible"), "ns16550a");
    assert_eq!(get("u", "/soc/virtio@4030f000", "interrupts"), "16");
    assert_eq!(get("x", "/soc/pwm@201000", "reg"), "0 201000 0 1000");
    assert_eq!(
        get(
            "u",
            "/regulator-power",
            "regulator-uv-less-critical-window-ms"
        ),
        "0"
    );
}

#[test]
fn guests_get_what_the_usable_harts_have_in_common() {
    let block = &64u32.to_be_bytes()[..];
    let monitor: &[(&str, &[u8])] = &[("riscv,isa", b"rv64imac\0")];
    let old: &[(&str, &[u8])] = &[
        ("riscv,isa", b"rv64gcv_zba_zicbom_zicboz_smaia_ssaia_sstc\0"),
        ("mmu-type", b"riscv,sv48\0"),
        ("riscv,cbom-block-size", block),
        ("riscv,cboz-block-size", block),
    ];
    let new: &[(&str, &[u8])] = &[
        (
            "riscv,isa-extensions",
            b"i\0m\0a\0f\0d\0c\0h\0zicsr\0zba\0zicbom\0zicboz\0smaia\0ssaia\0sstc\0",
        ),
        ("mmu-type", b"riscv,sv39\0"),
        ("riscv,cbom-block-size", block),
        ("riscv,cboz-block-size", &[0, 0, 0, 128]),
    ];
    let cpus = root_cpus(
        &[(0, monitor), (1, old), (2, new), (17, old)],
        1 << 17 | 0b110,
    );
    assert_eq!(cpus.isa(), "rv64imafdc_zicsr_zba_zicbom_sstc");
    assert_eq!(
        (cpus.count, cpus.timebase, cpus.mmu.as_deref()),
        (2, 4_000_000, Some("riscv,sv39"))
    );
    assert_eq!(
        Vec::from_iter(cpus.block_sizes),
        [("riscv,cbom-block-size".into(), 64)]
    );
}

#[test]
fn the_largest_tree_fits_its_room() {
    let extensions = (0..100).map(|index| format!("zext{index}")).collect();
    let cpus = Cpus {
        count: 32,
        extensions,
        ..plain_cpus()
    };
    let blob = machine(
        &cpus,
        &format!("{} khv.run={}", "x".repeat(900), "A".repeat(48 << 10)),
    );
    assert!(blob.len() as u64 <= TREE_SIZE, "{}", blob.len());
}

#[test]
fn a_command_line_is_never_cut_off() {
    let fits = (800..1024)
        .map_while(|len| CommandLine::new(&"x".repeat(len), 32).ok())
        .last()
        .unwrap();
    assert_eq!(fits.bootargs.len(), 1023);
    let error = CommandLine::new(&"x".repeat(1000), 1)
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("1000 bytes") && error.contains("cut it off"),
        "{error}"
    );
    assert!(CommandLine::new("a\0b", 1).is_err());
}

#[test]
fn a_long_script_moves_out_of_the_command_line() {
    let script = "QUJD".repeat(1000);
    let line = CommandLine::new(&format!("quiet khv.run={script} ro"), 1).unwrap();
    assert!(line.bootargs.ends_with("quiet  ro"));
    assert_eq!(line.script, Some(script));
    assert_eq!(CommandLine::new("khv.run=QUJD", 1).unwrap().script, None);
}

#[test]
fn the_users_words_come_last_and_may_bring_the_bounce_buffer_back() {
    let line = CommandLine::new("panic=5\r\nswiotlb=1024\n", 1)
        .unwrap()
        .bootargs;
    assert!(
        line.ends_with("maxcpus=1 panic=5 swiotlb=1024") && !line.contains("noforce"),
        "{line}"
    );
}

#[test]
fn a_vm_guest_of_the_machine_virt_is_told_virts_addresses_and_interrupts() {
    let map = Map::new(0x7f00_0000, TRAIT_VIRT | TRAIT_CONSOLE, true);
    let blob = tempfile::NamedTempFile::new().unwrap();
    fs::write(&blob, tree(&plain_cpus(), "", map).flatten().unwrap()).unwrap();
    let get = |kind, node, property| tool("fdtget", &["-t", kind], blob.path(), &[node, property]);

    assert_eq!(get("s", "/chosen", "stdout-path"), "/soc/serial@10000000");
    for (node, source) in [
        ("/soc/serial@10000000", "10"),
        ("/soc/rtc@101000", "11"),
        ("/soc/virtio_mmio@10001000", "1"),
        ("/soc/virtio_mmio@10008000", "8"),
        ("/soc/virtio_mmio@1000a000", "62"),
    ] {
        assert_eq!(get("u", node, "interrupts"), source);
    }
    assert_eq!(
        get("x", "/soc/plic@c000000", "interrupts-extended"),
        "2 ffffffff 2 9 3 ffffffff 3 9"
    );
    assert_eq!(
        get("x", "/poweroff", "regmap"),
        get("x", "/soc/test@100000", "phandle")
    );
}

#[test]
fn dtc_makes_the_same_tree_from_the_printed_source() {
    let tree = tree(
        &plain_cpus(),
        "a=\"b\\\"; }; /* é",
        Map::new(0x7f00_0000, TRAIT_VIRT | TRAIT_CONSOLE, true),
    );
    let dir = tempfile::tempdir().unwrap();
    let [blob, source, again] = ["blob", "source", "again"].map(|name| dir.path().join(name));
    fs::write(&blob, tree.flatten().unwrap()).unwrap();
    fs::write(&source, tree.to_string()).unwrap();
    tool(
        "dtc",
        &["-q", "-Idts", "-Odtb", "-o", again.to_str().unwrap()],
        &source,
        &[],
    );
    // dtc numbers the labels in an order of its own.
    let [blob, again] = [blob, again].map(|it| {
        let text = tool("dtc", &["-q", "-Idtb"], &it, &[]);
        let links = [
            "phandle",
            "clocks",
            "interrupt-parent",
            "interrupts-extended",
            "regmap",
        ];
        let lines = text
            .lines()
            .filter(|line| !links.iter().any(|it| line.contains(it)));
        Vec::from_iter(lines).join("\n")
    });
    assert_eq!(blob, again);
    assert!(tree.to_string().contains("interrupt-parent = <&plic>;"));
}
