//! Guests' numbers and names.

use std::fmt::{self, Display};
use std::str::FromStr;

use khv_abi::MAX_GUESTS;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The name of a guest, a cluster or a channel. It is safe in a path, a unit's name and a command line.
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
        Err(Error::invalid(format!("{text:?} cannot be a name")).remedy(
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
            _ => Err(Error::invalid(format!(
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
