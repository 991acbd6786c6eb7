//! The file of `khv-blk --cloud-init`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use khv_client::{Error, Result};
use khv_units::Size;

use super::Resource;

/// Far above real user data, and low enough to refuse a disk image at once.
const LARGEST: u64 = 16 << 20;
const GZIP: &[u8] = &[0x1f, 0x8b];
/// cloud-init tells what user data is by one of these, and passes over it if there is none.
const HEADERS: [&str; 6] = [
    "#cloud-config",
    "#!",
    "#include",
    "#cloud-boothook",
    "#part-handler",
    "## template: jinja",
];
/// How far cloud-init looks for the mark of a MIME archive.
const MIME_REACH: usize = 4096;

/// Reads user data, and gives it in a form that cloud-init acts on. It holds secrets, so no error
/// quotes it.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    // Opening a FIFO could wait for ever, and a daemon that is restarted could not read it again.
    let file = Resource::Image {
        path: path.into(),
        writable: false,
    };
    file.check_file()?;
    let mut bytes = Vec::new();
    (File::open(path)?.take(LARGEST + 1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST {
        let error = Error::invalid(format!("it is larger than {}", Size(LARGEST)));
        return Err(error.remedy("name the user data, which starts with #cloud-config"));
    }
    if bytes.starts_with(GZIP) {
        return Ok(bytes);
    }
    let text = decode(&bytes).ok_or_else(|| {
        Error::invalid("it is not UTF-8 text")
            .remedy("save it as UTF-8; give a finished seed image as a read-only disk instead")
    })?;
    // A byte order mark would hide the header, and a carriage return would break a script.
    let text = text.trim_start_matches('\u{feff}');
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let start = text[..text.floor_char_boundary(MIME_REACH)].to_ascii_lowercase();
    let has_header = |header: &&str| start.trim_start().starts_with(header);
    match HEADERS.iter().find(|it| has_header(it)) {
        // The kernel looks for this in a script's very first bytes.
        Some(&"#!") => Ok(text.trim_start().into()),
        Some(_) => Ok(text.into()),
        None if start.contains("mime-version:") => Ok(text.into()),
        None => Err(Error::invalid(
            "it does not start with #cloud-config, so cloud-init would ignore it",
        )
        .remedy("make #cloud-config its first line, with no space in it, or #! for a script")),
    }
}

fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, []) = bytes.as_chunks() else {
            return None;
        };
        String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(unit))).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes.into()).ok(),
    };
    text.filter(|text| !text.contains('\0'))
}
