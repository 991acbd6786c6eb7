//! The RISC-V `Image` format (Linux's Documentation/arch/riscv/boot-image-header.rst), and the
//! files that get mistaken for it.

use khv_abi::MEMORY_GRAIN;
use khv_client::{Error, Result};

use super::kernel::Kernel;
use super::source::Source;

const PE_RISCV32: u64 = 0x5032;
const PE_RISCV64: u64 = 0x5064;
const PE_SECTION_SIZE: u64 = 40;

/// Whether an Image header starts at `offset`, by its current magic number or its first.
pub fn has_header(source: &Source, offset: u64) -> bool {
    source.has(offset + 56, b"RSC\x05") || source.has(offset + 48, b"RISCV\0\0\0")
}

pub fn parse(source: &Source) -> Result<Kernel> {
    if !has_header(source, 0) {
        return Err(stranger(source));
    }
    if source.number(24, 8)? & 1 != 0 {
        return Err(foreign("a big-endian kernel"));
    }
    // The header's size counts memory that is not in the file. Only the PE sections, which a kernel
    // with an EFI stub has, tell how long the file should be.
    if source.has(0, b"MZ") {
        let pe = source.number(60, 4)?;
        if source.number(pe + 4, 2)? == PE_RISCV32 {
            return Err(foreign("a kernel for 32-bit RISC-V"));
        }
        let sections = pe + 24 + source.number(pe + 20, 2)?;
        for index in 0..source.number(pe + 6, 2)? {
            let section = sections + index * PE_SECTION_SIZE;
            source.require(source.number(section + 20, 4)? + source.number(section + 16, 4)?)?;
        }
    }
    // Whole huge pages of text_offset only make room for firmware, which is not in a guest's memory.
    let text_offset = source.number(8, 8)?;
    let offset = text_offset % MEMORY_GRAIN;
    // A signature may follow the image, and old headers give no size.
    let size = source.number(16, 8)?.max(source.len());
    let mut kernel = Kernel::contiguous(true, offset, source.len(), size);
    if text_offset != 0 {
        kernel.lift = text_offset - offset;
    }
    Ok(kernel)
}

pub fn foreign(what: impl std::fmt::Display) -> Error {
    Error::invalid(format!("it is {what}"))
        .remedy("a guest needs a little-endian kernel for riscv64")
}

/// Says why a file is no kernel of ours.
pub fn stranger(source: &Source) -> Error {
    other_format(source)
        .or(source.require(64).err())
        .unwrap_or_else(|| {
            Error::invalid("it has neither a RISC-V Image header nor an ELF header")
                .remedy("if it is a raw binary, say so with --flat (flat = true in a guest's file)")
        })
}

/// Names a file that is known to be neither a kernel of ours nor a raw binary.
pub fn other_format(source: &Source) -> Option<Error> {
    let wrapped = |what: &str| Error::invalid(format!("it is {what}")).remedy("unpack it first");
    let pe_machine = source.number(60, 4).and_then(|pe| source.number(pe + 4, 2));
    Some(if source.has(0x202, b"HdrS") {
        foreign("a kernel for x86")
    } else if source.has(56, b"ARM\x64") {
        foreign("a kernel for arm64")
    } else if source.has(36, b"\x18\x28\x6f\x01") {
        foreign("a kernel for 32-bit Arm")
    } else if source.has(0, b"\x27\x05\x19\x56") {
        wrapped("a compressed uImage")
    } else if source.has(0, b"\xd0\x0d\xfe\xed") {
        wrapped("a compressed FIT image or device tree")
    } else if source.has(0, b"070701") {
        Error::invalid("it is a cpio archive").remedy("give it as the initrd")
    } else if source.has(0, b"MZ") && source.len() >= 64 {
        match pe_machine {
            Ok(PE_RISCV64) => Error::invalid(
                "it is an EFI application, and only a guest that boots from its disk has EFI",
            )
            .remedy("give the kernel's own Image, or boot it from a disk (docs/disk-boot.md)"),
            _ => foreign("an EFI or Windows program for another processor"),
        }
    } else {
        return None;
    })
}
