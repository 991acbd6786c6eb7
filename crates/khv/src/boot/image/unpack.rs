//! Compressed kernels: gzip and zstd, bare or inside an EFI zboot wrapper.

use std::io::{self, Read};

use khv_client::{Error, ErrorKind, Result};
use khv_units::Size;

use super::source::{Decoder, Packed, Source};

/// How much is unpacked before the kernel's header is looked at.
const HEADER: u64 = 4096;
/// How much is kept in memory, which saves unpacking it again. Debian's kernel has 30 MiB.
const KEPT: u64 = 48 << 20;

/// Each format's magic number, name, and the command that unpacks it.
const FORMATS: [(&[u8], &str, &str); 7] = [
    (b"\x1f\x8b", "gzip", "gunzip"),
    (b"\x28\xb5\x2f\xfd", "zstd", "unzstd"),
    (b"\xfd7zXZ\0", "xz", "unxz"),
    (b"BZh", "bzip2", "bunzip2"),
    (b"\x02\x21\x4c\x18", "lz4", "unlz4"),
    (b"\x89LZO", "lzo", "lzop -d"),
    (b"\x5d\0\0", "lzma", "unlzma"),
];

/// Gives the kernel inside `source`, or `source` itself if it is not compressed. `check` is
/// shown the first bytes, so that what is no kernel is refused at once.
pub fn unpack(mut source: Source, limit: u64, check: fn(&Source) -> Result<()>) -> Result<Source> {
    // The layout is that of Linux's drivers/firmware/efi/libstub/zboot-header.S.
    let zboot = source.has(0, b"MZ") && source.has(4, b"zimg");
    let (start, len) = match zboot {
        true => (source.number(8, 4)?, source.number(12, 4)?),
        false => (0, source.len()),
    };
    source.require(start + len)?;
    let Some(&(_, format, tool)) = FORMATS.iter().find(|(magic, ..)| source.has(start, magic))
    else {
        return match zboot {
            true => Err(
                Error::invalid("it is an EFI zboot image with an unknown compression")
                    .remedy("use the build's arch/riscv/boot/Image"),
            ),
            false => Ok(source),
        };
    };
    let decoder: Decoder = match format {
        "gzip" => |packed| Ok(Box::new(flate2::bufread::GzDecoder::new(packed))),
        "zstd" => |packed| {
            Ok(Box::new(
                ruzstd::decoding::StreamingDecoder::new(packed).map_err(io::Error::other)?,
            ))
        },
        _ if zboot => {
            return Err(Error::invalid(format!(
                "it is an EFI zboot image compressed with {format}"
            ))
            .remedy("use the build's arch/riscv/boot/Image, or build with gzip or zstd"));
        }
        _ => {
            return Err(
                Error::invalid(format!("it is compressed with {format}")).remedy(format!(
                    "unpack it with `{tool}`; only gzip and zstd load as they are"
                )),
            );
        }
    };
    let read = |source: &Source, kept: u64, counted: u64| {
        let (range, mut head) = (start..start + len, Vec::new());
        let mut stream = source.unpack(&range, decoder)?.take(counted);
        stream.by_ref().take(kept).read_to_end(&mut head)?;
        let len = head.len() as u64 + io::copy(&mut stream, &mut io::sink())?;
        Ok(Some(Packed {
            range,
            decoder,
            head,
            len,
        }))
    };
    let explain = |error: io::Error| match error.kind() {
        io::ErrorKind::OutOfMemory => Error::new(
            ErrorKind::NoMemory,
            "the root has too little memory to unpack it",
        )
        .remedy(format!("free some, or unpack it with `{tool}`")),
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
