//! Cores of made-up guests, opened by gdb.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use khv::guest::dump::{Core, Hart};

const BASE: u64 = 0x1_0000_0000;
const SIZE: u64 = 4 << 20;
const LEAF: u64 = 0xf;
const TABLE: u64 = 1;

/// Memory whose page table, at its start, has these entries: each a place, a target and flags.
fn memory(entries: impl IntoIterator<Item = (u64, u64, u64)>) -> File {
    let memory = tempfile::tempfile().unwrap();
    memory.set_len(SIZE).unwrap();
    for (place, target, flags) in entries {
        memory
            .write_all_at(&(target >> 2 | flags).to_le_bytes(), place)
            .unwrap();
    }
    memory
}

fn gdb(memory: &File, mode: u64, commands: &[&str]) -> String {
    let registers = std::array::from_fn(|number| 0x1000 + number as u64);
    let hart = Hart {
        registers,
        number: 0,
        fault: None,
        satp: mode << 60 | BASE >> 12,
    };
    let core = tempfile::NamedTempFile::new().unwrap();
    Core::new(memory, BASE..BASE + SIZE, &[hart], None)
        .unwrap()
        .write_to(core.as_file())
        .unwrap();
    let mut gdb = Command::new("gdb-multiarch");
    gdb.args(["-batch", "-nx", "-c"]).arg(core.path());
    let output = gdb
        .args(commands.iter().flat_map(|command| ["-ex", command]))
        .output()
        .unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn gdb_reads_the_registers_and_memory_by_physical_and_virtual_address() {
    let memory = memory([
        (510 * 8, BASE + 0x1000, TABLE),
        (0x1000, BASE + 0x20_0000, LEAF),
        (0x1008, BASE + 0x2000, TABLE),
        (0x2008, BASE + 0x9000, LEAF),
        (0x2010, 0x1000_0000, LEAF),
    ]);
    memory.write_all_at(b"huge", 0x20_0010).unwrap();
    memory.write_all_at(b"small", 0x9000).unwrap();
    let commands = [
        "p/x $pc",
        "p/x $sp",
        "p/x $t6",
        "x/s 0xffffffff80000010",
        "x/s 0xffffffff80201000",
        "x/s 0x100009000",
    ];
    let output = gdb(&memory, 8, &commands);
    let expected = "$1 = 0x1000\n$2 = 0x1002\n$3 = 0x101f\n0xffffffff80000010:\t\"huge\"\n\
                    0xffffffff80201000:\t\"small\"\n0x100009000:\t\"small\"\n";
    assert!(output.ends_with(expected), "{output}");
}

#[test]
fn a_page_table_that_leads_in_circles_still_gives_a_core() {
    let memory = memory((0..512).map(|index| (index * 8, BASE, TABLE)));
    assert!(gdb(&memory, 10, &["x/gx 0x100000000"]).ends_with("0x0000000040000001\n"));
}
