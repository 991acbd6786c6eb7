//! Numbers and strings as NBD sends them.

use std::io::{self, Read};

/// The most bytes in a request. The specification lets clients count on this much.
pub const LONGEST_PAYLOAD: u32 = 32 << 20;

/// A number of `len` bytes, with the highest first.
pub fn number(input: &mut impl Read, len: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes[8 - len..])?;
    Ok(u64::from_be_bytes(bytes))
}

/// A string that follows its length.
pub fn string<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = number(data, 4).ok()?;
    data.split_off(..len as usize)
}

/// Reads a payload that is of no use.
pub fn skip(input: &mut impl Read, len: u64) -> io::Result<()> {
    if len > LONGEST_PAYLOAD.into() {
        return Err(violation("a payload is too long"));
    }
    match io::copy(&mut input.take(len), &mut io::sink())? == len {
        true => Ok(()),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// Text for a person. No string may have over 4096 bytes.
pub fn message(text: &str) -> &[u8] {
    &text.as_bytes()[..text.floor_char_boundary(4096)]
}

/// What ends a connection.
pub fn violation(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}
