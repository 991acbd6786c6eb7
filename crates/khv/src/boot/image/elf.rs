//! ELF kernels.

use std::ops::Range;

use khv_abi::MEMORY_GRAIN;
use khv_abi::vm::{VM_MEMORY_BASE, VM_MEMORY_MAX};
use khv_client::{Error, Result};
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::{LittleEndian as LE, Pod};

use super::kernel::{Kernel, Segment};
use super::linux;
use super::source::Source;

/// Far more than any kernel has. Each may mean unpacking the file once more.
const MOST_SEGMENTS: usize = 64;

struct Load {
    offset: u64,
    virtual_address: u64,
    physical_address: u64,
    file_size: u64,
    memory_size: u64,
}

pub fn parse(source: &Source) -> Result<Kernel> {
    let header = header(source)?;
    let (kind, (loads, dynamic)) = (header.e_type.get(LE), loads(source, &header)?);
    let Some(first) = loads.iter().min_by_key(|load| load.physical_address) else {
        return Err(damaged("it has nothing to load"));
    };
    // vmlinux runs at any 2 MiB boundary, and its physical addresses are offsets from there.
    let vmlinux = linux::has_header(source, first.offset);
    let address = |load: &Load| match kind == elf::ET_DYN && !vmlinux {
        true => load.virtual_address,
        false => load.physical_address,
    };
    let lowest = loads.iter().map(address).min().unwrap_or_default();
    let base = lowest - lowest % MEMORY_GRAIN;

    // The hart starts with translation off, so a virtual entry address is taken to its segment.
    let entry = header.e_entry.get(LE);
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
        base: (kind == elf::ET_EXEC && !vmlinux).then_some(base),
        lift: (base.checked_sub(VM_MEMORY_BASE))
            .filter(|&it| it < VM_MEMORY_MAX)
            .unwrap_or(MEMORY_GRAIN),
        // One that is linked for another address may go on to run there, with translation on.
        dynamic: dynamic.filter(|_| kind == elf::ET_DYN && !vmlinux && base == 0),
        entry,
        extent: ends.max().unwrap_or_default(),
        segments: segments.collect(),
    })
}

fn read<T: Pod>(source: &Source, offset: u64) -> Result<T> {
    source.require(offset.saturating_add(size_of::<T>() as u64))?;
    let mut bytes = vec![0; size_of::<T>()];
    source.read_at(&mut bytes, offset)?;
    let (value, _) = object::from_bytes(&bytes).map_err(|()| damaged("a header cannot be read"))?;
    Ok(*value)
}

/// The file's header, if it is that of a linked program for riscv64.
pub fn header(source: &Source) -> Result<FileHeader64<LE>> {
    let header: FileHeader64<LE> = read(source, 0)?;
    let machine = match (
        header.e_machine.get(LE),
        header.e_ident.class,
        header.e_ident.data,
    ) {
        (elf::EM_RISCV, elf::ELFCLASS64, elf::ELFDATA2LSB) => {
            return match header.e_type.get(LE) {
                elf::ET_EXEC | elf::ET_DYN => Ok(header),
                _ => Err(Error::invalid("it is an ELF object or core file")
                    .remedy("give a linked kernel")),
            };
        }
        (_, _, elf::ELFDATA2MSB) => "a big-endian processor".into(),
        (elf::EM_RISCV, ..) => "32-bit RISC-V".into(),
        (elf::EM_386 | elf::EM_X86_64, ..) => "x86".into(),
        (elf::EM_ARM, ..) => "32-bit Arm".into(),
        (elf::EM_AARCH64, ..) => "arm64".into(),
        (other, ..) => format!("machine type {}", other.0),
    };
    Err(linux::foreign(format!("an ELF file for {machine}")))
}

/// The segments to load, and the addresses of any dynamic table.
fn loads(source: &Source, file: &FileHeader64<LE>) -> Result<(Vec<Load>, Option<Range<u64>>)> {
    let [stride, count] = [file.e_phentsize, file.e_phnum].map(|it| u64::from(it.get(LE)));
    let table = file.e_phoff.get(LE);
    source.require(table.saturating_add(stride * count))?;
    let (mut loads, mut dynamic) = (Vec::new(), None);
    for index in 0..count {
        let header: ProgramHeader64<LE> = read(source, table + index * stride)?;
        let load = Load {
            offset: header.p_offset.get(LE),
            virtual_address: header.p_vaddr.get(LE),
            physical_address: header.p_paddr.get(LE),
            file_size: header.p_filesz.get(LE),
            memory_size: header.p_memsz.get(LE),
        };
        match header.p_type.get(LE) {
            elf::PT_INTERP => {
                return Err(
                    Error::invalid("it is a dynamically linked program, not a kernel")
                        .remedy("boot a kernel, and put the program on its disk or in its initrd"),
                );
            }
            elf::PT_LOAD if load.memory_size != 0 => {
                source.require(load.offset.saturating_add(load.file_size))?;
                if load.file_size > load.memory_size {
                    return Err(damaged("a segment is larger in the file than in memory"));
                } else if loads.len() == MOST_SEGMENTS && source.packed.is_some() {
                    return Err(damaged(&format!(
                        "it is packed, and has over {MOST_SEGMENTS} segments"
                    )));
                }
                loads.push(load);
            }
            elf::PT_DYNAMIC => {
                dynamic =
                    Some(load.virtual_address..load.virtual_address.saturating_add(load.file_size));
            }
            _ => {}
        }
    }
    Ok((loads, dynamic))
}

fn damaged(how: &str) -> Error {
    Error::invalid(format!("it is an ELF file, but {how}")).remedy("check its linker script")
}
