//! Guests' numbers and names, and the links by which daemons find one from the other.

use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use khv_abi::MAX_GUESTS;
use serde::{Deserialize, Serialize};

use crate::{Context, Error, Result};

const NAMES: &str = "/run/khv/names";

/// A guest's or a cluster's name. It is safe in a path, a unit's name and a command line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// The name's text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(allowed)
            && text.len() <= 32
        {
            return Ok(Self(text.into()));
        }
        Err(Error::new(format!("{text:?} cannot be a name")).remedy(
            "start with a letter, and use at most 32 ASCII letters, digits, '-', '_' and '.'",
        ))
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A guest, as a user names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GuestRef {
    /// From 1 to 16.
    Number(u32),
    /// Its name.
    Name(Name),
}

impl FromStr for GuestRef {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) {
            return text.parse().map(Self::Name);
        }
        match text.parse() {
            Ok(number @ 1..=MAX_GUESTS) => Ok(Self::Number(number)),
            _ => Err(Error::new(format!(
                "guests are numbered from 1 to {MAX_GUESTS}, not {text}"
            ))),
        }
    }
}

impl Display for GuestRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// Makes `name`, and no other, lead to `guest`. This also drops what a killed command left.
pub(crate) fn link(guest: u32, name: Option<&Name>) -> Result<()> {
    let names = Path::new(NAMES);
    let target = PathBuf::from(guest.to_string());
    for entry in fs::read_dir(names).into_iter().flatten().flatten() {
        if fs::read_link(entry.path()).is_ok_and(|to| to == target) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let Some(name) = name else { return Ok(()) };
    let link = names.join(name.as_str());
    let _ = fs::remove_file(&link);
    fs::create_dir_all(names)
        .and_then(|()| std::os::unix::fs::symlink(target, &link))
        .context(|| format!("cannot make {}", link.display()))
}
