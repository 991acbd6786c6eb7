//! A file's text, however an editor saved it, and places in it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use khv_client::{Context, Error, Result};

/// Far above any real file, and low enough to refuse a disk image at once.
const LARGEST: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST + 1).read_to_end(&mut bytes))
        .context(|| format!("cannot read {}", path.display()))?;
    if bytes.len() as u64 > LARGEST {
        return Err(
            Error::invalid(format!("{} is larger than 1 MiB", path.display()))
                .remedy("a guest's file is a few lines of TOML (docs/guest-toml.md)"),
        );
    }
    Ok(bytes)
}

pub struct Text {
    pub path: PathBuf,
    pub text: String,
}

impl Text {
    pub fn decode(bytes: &[u8], path: &Path) -> Result<Self> {
        let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
            let units: Vec<_> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
            String::from_utf16_lossy(&units)
        };
        let text = match bytes {
            [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
            [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
            _ => String::from_utf8_lossy(bytes).into(),
        };
        let text = text
            .trim_start_matches('\u{feff}')
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        let text = Self {
            path: path.into(),
            text,
        };
        match text.text.find([char::REPLACEMENT_CHARACTER, '\0']) {
            Some(at) => Err(text.at(
                at,
                Error::invalid("this is not UTF-8 text").remedy("save the file as UTF-8"),
            )),
            None => Ok(text),
        }
    }

    /// Puts the file, line and column of a byte before an error.
    pub fn at(&self, offset: usize, error: Error) -> Error {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let line = before.matches('\n').count() + 1;
        let column = before
            .rsplit('\n')
            .next()
            .unwrap_or_default()
            .chars()
            .count()
            + 1;
        error.context(format!("{}:{line}:{column}", self.path.display()))
    }

    /// The line that holds a byte.
    pub fn line(&self, offset: usize) -> &str {
        let (before, _) = self.text.split_at(self.text.floor_char_boundary(offset));
        let start = before.rfind('\n').map_or(0, |end| end + 1);
        self.text[start..].lines().next().unwrap_or_default()
    }
}
