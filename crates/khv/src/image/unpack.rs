//! Compressed kernels: gzip and zstd, bare or inside an EFI zboot wrapper.

use std::io::{self, Read};

use khv_units::Size;

use super::source::Source;
use crate::{Error, Result};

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

/// Gives the kernel inside `source`, or `source` itself if it is not compressed.
pub fn unpack(source: Source, limit: u64) -> Result<Source> {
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
                Error::new("it is an EFI zboot image with an unknown compression")
                    .remedy("use the build's arch/riscv/boot/Image"),
            ),
            false => Ok(source),
        };
    };
    let too_large = || {
        Error::new(format!(
            "it unpacks to more than the guest's {}",
            Size(limit)
        ))
        .remedy("give the guest more memory")
    };
    if len > limit {
        return Err(too_large());
    }
    let mut packed = vec![0; len as usize];
    source.read_at(&mut packed, start)?;

    let mut bytes = Vec::new();
    let mut read = |decoder: &mut dyn Read| {
        decoder
            .take(limit.saturating_add(1))
            .read_to_end(&mut bytes)
    };
    let unpacked = match format {
        "gzip" => read(&mut flate2::bufread::GzDecoder::new(&packed[..])),
        "zstd" => ruzstd::decoding::StreamingDecoder::new(&packed[..])
            .map_err(io::Error::other)
            .and_then(|mut decoder| read(&mut decoder)),
        _ if zboot => {
            return Err(
                Error::new(format!("it is an EFI zboot image compressed with {format}"))
                    .remedy("use the build's arch/riscv/boot/Image, or build with gzip or zstd"),
            );
        }
        _ => {
            return Err(
                Error::new(format!("it is compressed with {format}")).remedy(format!(
                    "unpack it with `{tool}`; only gzip and zstd load as they are"
                )),
            );
        }
    };
    match unpacked {
        Ok(len) if len as u64 > limit => Err(too_large()),
        Ok(_) => Ok(source.unpacked(bytes)),
        Err(error) => Err(Error::new(format!(
            "its {format} data is cut short or damaged ({error})"
        ))
        .remedy("build or copy it again")),
    }
}
