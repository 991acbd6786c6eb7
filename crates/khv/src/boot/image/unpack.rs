//! Compressed kernels: gzip and zstd, bare or inside an EFI zboot wrapper.

use std::io::{self, Read};

use khv_client::{Error, ErrorKind, Result};
use khv_units::Size;

use super::frames::{self, Frames};
use super::source::{Packed, Source};

/// How much is unpacked before the kernel's header is looked at.
const HEADER: u64 = 4096;
/// How much is kept in memory, which saves unpacking it again. Debian's kernel has 30 MiB.
const KEPT: u64 = 48 << 20;

/// The magic number and name of each other format, and the command that unpacks it.
const OTHER_FORMATS: [(&[u8], &str, &str); 5] = [
    (b"\xfd7zXZ\0", "xz", "unxz"),
    (b"BZh", "bzip2", "bunzip2"),
    (b"\x02\x21\x4c\x18", "lz4", "unlz4"),
    (b"\x89LZO", "lzo", "lzop -d"),
    (b"\x5d\0\0", "lzma", "unlzma"),
];

/// Gives the kernel inside `source`, or `source` itself if it is not compressed. `check` is
/// shown the first bytes, so that what is no kernel is refused at once.
pub fn unpack(
    mut source: Source,
    limit: u64,
    check: impl Fn(&Source) -> Result<()>,
) -> Result<Source> {
    // The layout is that of Linux's drivers/firmware/efi/libstub/zboot-header.S.
    let zboot = source.has(0, b"MZ") && source.has(4, b"zimg");
    if zboot {
        source = source.part(source.number(8, 4)?, source.number(12, 4)?)?;
    }
    let magic = source.number(0, 4).unwrap_or(0).to_le_bytes();
    let Some(format) = frames::format(&magic) else {
        return refuse_other_format(&source, zboot).map(|()| source);
    };
    let read = |source: &Source, kept: u64, counted: u64| {
        let (mut stream, mut head) = (Frames::new(source.stored()?).take(counted), Vec::new());
        stream.by_ref().take(kept).read_to_end(&mut head)?;
        let len = head.len() as u64 + io::copy(&mut stream, &mut io::sink())?;
        Ok(Some(Packed { head, len }))
    };
    let explain = |error: io::Error| match error.kind() {
        io::ErrorKind::OutOfMemory => Error::new(
            ErrorKind::NoMemory,
            "the root has too little memory to unpack it",
        )
        .remedy(format!("free some, or unpack it with `{format} -d`")),
        _ => Error::invalid(format!(
            "its {format} data is cut short or damaged ({error})"
        ))
        .remedy("build or copy it again"),
    };
    source.packed = read(&source, HEADER, HEADER).map_err(explain)?;
    check(&source)?;
    source.packed = read(&source, KEPT, limit.saturating_add(1)).map_err(explain)?;
    if source.len() > limit {
        return Err(Error::invalid(format!(
            "it unpacks to more than the guest's {}",
            Size(limit)
        ))
        .remedy("give the guest more memory"));
    }
    Ok(source)
}

fn refuse_other_format(source: &Source, zboot: bool) -> Result<()> {
    let other = OTHER_FORMATS
        .iter()
        .find(|(magic, ..)| source.has(0, magic));
    Err(match (other, zboot) {
        (None, false) => return Ok(()),
        (None, true) => Error::invalid("it is an EFI zboot image with an unknown compression")
            .remedy("use the build's arch/riscv/boot/Image"),
        (Some((_, format, _)), true) => {
            Error::invalid(format!("it is an EFI zboot image compressed with {format}"))
                .remedy("use the build's arch/riscv/boot/Image, or build with gzip or zstd")
        }
        (Some((_, format, tool)), false) => {
            Error::invalid(format!("it is compressed with {format}")).remedy(format!(
                "unpack it with `{tool}`; only gzip and zstd load as they are"
            ))
        }
    })
}
