//! Reads one value. `2` and `"2"` are the same, as are `true` and `"on"`.

use std::path::Path;

use khv_units::{parse_byte_rate, parse_count_rate, parse_duration, parse_size};
use toml::de::DeValue;

use super::keys::Type;
use crate::{Error, Result, harts, virtio};

/// A number, a truth or a string, as text.
pub fn scalar(value: &DeValue<'_>) -> Result<String> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(Error::new),
        DeValue::Float(number) => Ok(number.as_str().into()),
        DeValue::Boolean(truth) => Ok(truth.to_string()),
        other => Err(Error::new(format!(
            "one value is wanted, not this {}",
            other.type_str()
        ))),
    }
}

/// An array's members, or a single value.
pub fn scalars(value: &DeValue<'_>) -> Result<Vec<String>> {
    match value {
        DeValue::Array(members) => members
            .iter()
            .map(|member| scalar(member.get_ref()))
            .collect(),
        single => Ok(vec![scalar(single)?]),
    }
}

pub fn truth(text: &str) -> Result<bool> {
    match text.trim().to_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err(Error::new(format!("{text:?} is neither true nor false"))),
    }
}

pub fn number(text: &str, least: u64, most: u64) -> Result<u64> {
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| {
        Error::new(format!(
            "{text:?} is not a whole number from {least} to {most}"
        ))
    })
}

pub fn choice(text: &str, choices: &[&'static str]) -> Result<&'static str> {
    let word = text.trim().to_lowercase().replace('_', "-");
    let found = choices.iter().find(|choice| **choice == word).copied();
    found.ok_or_else(|| Error::new(format!("{text:?} is not one of {}", choices.join(", "))))
}

/// A path from the folder of the file that names it.
pub fn path(text: &str, folder: &Path) -> Result<String> {
    if text.is_empty() || text.contains('\0') {
        return Err(Error::new(format!("{text:?} is not a path")));
    }
    if text.starts_with("~/") || text.starts_with('$') {
        return Err(Error::new(format!("{text:?} needs a shell to expand it"))
            .remedy("write the path in full, or from this file's folder"));
    }
    let path = std::path::absolute(folder.join(text))?.into_os_string();
    path.into_string()
        .map_err(|path| Error::new(format!("the path {path:?} is not UTF-8")))
}

/// Checks a value, and gives it as the daemon's flag takes it: no times, once, or several times.
pub fn setting(takes: Type, value: &DeValue<'_>, folder: &Path) -> Result<Vec<String>> {
    let text = match takes {
        Type::Texts => {
            return scalars(value)?
                .iter()
                .map(|text| short(text, 4096))
                .collect();
        }
        Type::Paths => {
            return scalars(value)?
                .iter()
                .map(|text| path(text, folder))
                .collect();
        }
        Type::NamedPaths => {
            return scalars(value)?
                .iter()
                .map(|text| named_path(text, folder))
                .collect();
        }
        Type::Ids => scalars(value)?.join(","),
        _ => scalar(value)?,
    };
    let checked = |parsed: std::result::Result<(), khv_units::ParseError>| {
        parsed.map(|()| text.trim().to_owned()).map_err(Error::new)
    };
    Ok(vec![match takes {
        Type::Flag if !truth(&text)? => return Ok(Vec::new()),
        Type::Flag | Type::Switch => if truth(&text)? { "on" } else { "off" }.into(),
        Type::Number(least, most) => number(&text, least, most)?.to_string(),
        Type::Size => parse_size(&text).map_err(Error::new)?.to_string(),
        Type::ByteRate => parse_byte_rate(&text).map_err(Error::new)?.to_string(),
        Type::CountRate => parse_count_rate(&text).map_err(Error::new)?.to_string(),
        Type::PollTime if text == "always" || text == "true" => "always".into(),
        Type::PollTime if text == "false" => "off".into(),
        Type::Time | Type::PollTime => checked(parse_duration(&text).map(drop))?,
        Type::Choice(choices) => choice(&text, choices)?.into(),
        Type::Path => path(&text, folder)?,
        Type::Text(most) => short(&text, most)?,
        Type::Word(most) => word(&text, most)?,
        Type::Ids | Type::Texts | Type::Paths | Type::NamedPaths => {
            // Not as a set: the daemon pins its workers to them in turn.
            harts::parse(&text)?;
            text.split_whitespace().collect()
        }
        Type::Mac => text
            .parse::<khv_net::Mac>()
            .map_err(Error::new)?
            .to_string(),
        Type::VirtioId => virtio::id(&text).map(virtio::name)?,
    }])
}

fn named_path(text: &str, folder: &Path) -> Result<String> {
    match text.split_once('=') {
        Some((name, file)) => Ok(format!("{}={}", word(name, 64)?, path(file, folder)?)),
        None => word(text, 64),
    }
}

fn short(text: &str, most: usize) -> Result<String> {
    match text.len() {
        _ if text.contains(char::is_control) => {
            Err(Error::new(format!("{text:?} holds a control character")))
        }
        len if len > most => Err(Error::new(format!(
            "{text:?} has {len} bytes, and the limit is {most}"
        ))),
        _ => Ok(text.into()),
    }
}

fn word(text: &str, most: usize) -> Result<String> {
    if text.is_empty() || text.contains(|c: char| c.is_whitespace() || ":\"".contains(c)) {
        return Err(Error::new(format!(
            "{text:?} must be one word, with no space, colon or quote"
        )));
    }
    short(text, most)
}
