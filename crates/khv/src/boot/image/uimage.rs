//! U-Boot's legacy format: a header of 64 bytes, as in its include/image.h, and one payload.

use std::io::{self, Read};

use flate2::CrcReader;
use khv_client::{Error, Result};

use super::linux::foreign;
use super::source::Source;
use super::wrapped::{Placement, Wrapped};

pub const MAGIC: &[u8] = b"\x27\x05\x19\x56";
const HEADER: usize = 64;
const ARCH_RISCV: u8 = 26;

const STANDALONE: u8 = 1;
const KERNEL: u8 = 2;
const RAMDISK: u8 = 3;
const FIRMWARE: u8 = 5;
const KERNEL_NOLOAD: u8 = 14;

pub fn open(file: &Source) -> Result<Wrapped> {
    let (payload, header) = payload(file)?;
    let (architecture, kind) = (header[29], header[30]);
    match kind {
        STANDALONE | KERNEL | FIRMWARE | KERNEL_NOLOAD if architecture == ARCH_RISCV => {
            Ok(Wrapped {
                kernel: payload,
                placement: Placement {
                    load: file.word(16)?,
                    entry: file.word(20)?,
                    movable: kind == KERNEL_NOLOAD,
                },
                initrd: None,
            })
        }
        STANDALONE | KERNEL | FIRMWARE | KERNEL_NOLOAD => {
            Err(foreign("a uImage for another processor"))
        }
        RAMDISK => {
            Err(Error::invalid("it is a uImage of a RAM disk").remedy("give it as the initrd"))
        }
        _ => Err(
            Error::invalid(format!("it is a uImage of type {kind}, not of one kernel"))
                .remedy("take the kernel out with U-Boot's `dumpimage`"),
        ),
    }
}

/// What follows the header, and the header, once both checksums have been found right.
pub fn payload(file: &Source) -> Result<(Source, [u8; HEADER])> {
    let mut header = [0; HEADER];
    file.require(HEADER as u64)?;
    file.read_at(&mut header, 0)?;
    header[4..8].fill(0);
    check(&header[..], file.word(4)?)?;
    let payload = file.part(HEADER as u64, file.word(12)?)?;
    check(payload.stored()?, file.word(24)?)?;
    Ok((payload, header))
}

fn check(bytes: impl Read, sum: u64) -> Result<()> {
    let mut reader = CrcReader::new(bytes);
    io::copy(&mut reader, &mut io::sink())?;
    match u64::from(reader.crc().sum()) == sum {
        true => Ok(()),
        false => Err(Error::invalid("it is a uImage whose checksum is wrong")
            .remedy("build or copy it again")),
    }
}
