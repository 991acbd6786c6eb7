//! ELF kernels. Field offsets are those of `Elf64_Ehdr` and `Elf64_Phdr` in the System V ABI.

use khv_abi::MEMORY_GRAIN;

use super::source::Source;
use super::{Kernel, Segment, linux};
use crate::{Error, Result};

const ET_EXEC: u64 = 2;
const ET_DYN: u64 = 3;
const EM_RISCV: u64 = 243;
const PT_LOAD: u64 = 1;
const PT_INTERP: u64 = 3;

struct Load {
    offset: u64,
    virtual_address: u64,
    physical_address: u64,
    file_size: u64,
    memory_size: u64,
}

pub fn parse(source: &Source) -> Result<Kernel> {
    source.require(64)?;
    check_machine(source)?;
    let kind = source.number(16, 2)?;
    if kind != ET_EXEC && kind != ET_DYN {
        return Err(Error::new("it is an ELF object or core file").remedy("give a linked kernel"));
    }
    let loads = loads(source)?;
    let Some(first) = loads.iter().min_by_key(|load| load.physical_address) else {
        return Err(damaged("it has nothing to load"));
    };
    // vmlinux runs at any 2 MiB boundary, and its physical addresses are offsets from there.
    let vmlinux = linux::has_header(source, first.offset);
    let address = |load: &Load| match kind == ET_DYN && !vmlinux {
        true => load.virtual_address,
        false => load.physical_address,
    };
    let lowest = loads.iter().map(address).min().unwrap_or_default();
    let base = lowest - lowest % MEMORY_GRAIN;

    // The hart starts with translation off, so a virtual entry address is taken to its segment.
    let entry = source.number(24, 8)?;
    let entry_by = |start: fn(&Load) -> u64| {
        loads.iter().find_map(|load| {
            let within = entry
                .checked_sub(start(load))
                .filter(|&at| at < load.file_size)?;
            Some((address(load) - base).saturating_add(within))
        })
    };
    let entry = entry_by(|load| load.virtual_address)
        .or_else(|| entry_by(|load| load.physical_address))
        .ok_or_else(|| {
            damaged(&format!(
                "its entry point {entry:#x} is in none of its segments"
            ))
        })?;

    let ends = loads
        .iter()
        .map(|load| (address(load) - base).saturating_add(load.memory_size));
    let segments = loads.iter().map(|load| Segment {
        offset: address(load) - base,
        file: load.offset..load.offset + load.file_size,
        zeros: load.memory_size - load.file_size,
    });
    Ok(Kernel {
        linux: vmlinux,
        base: (kind == ET_EXEC && !vmlinux).then_some(base),
        entry,
        extent: ends.max().unwrap_or_default(),
        segments: segments.collect(),
    })
}

fn check_machine(source: &Source) -> Result<()> {
    let machine = match (
        source.number(18, 2)?,
        source.number(4, 1)?,
        source.number(5, 1)?,
    ) {
        (EM_RISCV, 2, 1) => return Ok(()),
        (_, _, 2) => "a big-endian processor".into(),
        (EM_RISCV, ..) => "32-bit RISC-V".into(),
        (3 | 62, ..) => "x86".into(),
        (40, ..) => "32-bit Arm".into(),
        (183, ..) => "arm64".into(),
        (other, ..) => format!("machine type {other}"),
    };
    Err(linux::foreign(format!("an ELF file for {machine}")))
}

fn loads(source: &Source) -> Result<Vec<Load>> {
    let (table, stride, count) = (
        source.number(32, 8)?,
        source.number(54, 2)?,
        source.number(56, 2)?,
    );
    source.require(table.saturating_add(stride * count))?;
    let mut loads = Vec::new();
    for header in (0..count).map(|index| table + index * stride) {
        let field = |offset| source.number(header + offset, 8);
        match source.number(header, 4)? {
            PT_INTERP => {
                return Err(
                    Error::new("it is a dynamically linked program, not a kernel")
                        .remedy("boot a kernel, and put the program on its disk or in its initrd"),
                );
            }
            PT_LOAD if field(40)? != 0 => {
                let load = Load {
                    offset: field(8)?,
                    virtual_address: field(16)?,
                    physical_address: field(24)?,
                    file_size: field(32)?,
                    memory_size: field(40)?,
                };
                source.require(load.offset.saturating_add(load.file_size))?;
                if load.file_size > load.memory_size {
                    return Err(damaged("a segment is larger in the file than in memory"));
                }
                loads.push(load);
            }
            _ => {}
        }
    }
    Ok(loads)
}

fn damaged(how: &str) -> Error {
    Error::new(format!("it is an ELF file, but {how}")).remedy("check its linker script")
}
