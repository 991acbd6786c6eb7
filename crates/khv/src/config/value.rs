//! Reads one value. `2` and `"2"` are the same, as are `true` and `"on"`.

use std::path::Path;

use khv_client::{Error, Result};
use khv_options::{Form, Key};
use toml::de::DeValue;

fn has_control(text: &str) -> Error {
    Error::invalid(format!("{text:?} holds a control character")).remedy("remove it")
}

/// A number, a truth or a string, as text.
pub fn scalar(value: &DeValue<'_>) -> Result<String> {
    match value {
        DeValue::String(text) if text.contains('\0') => Err(has_control(text)),
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(Error::invalid),
        DeValue::Float(number) => Ok(number.as_str().into()),
        DeValue::Boolean(truth) => Ok(truth.to_string()),
        other => Err(Error::invalid(format!(
            "one value is wanted, not this {}",
            other.type_str()
        ))),
    }
}

pub fn truth(text: &str) -> Result<bool> {
    match text.trim().to_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err(Error::invalid(format!(
            "{text:?} is neither true nor false"
        ))),
    }
}

/// A path from the folder of the file that names it.
fn path(text: &str, folder: &Path) -> Result<String> {
    if text.is_empty() {
        return Err(Error::invalid("\"\" is not a path"));
    }
    if text.starts_with("~/") || text.starts_with('$') {
        return Err(
            Error::invalid(format!("{text:?} needs a shell to expand it"))
                .remedy("write the path in full, or from this file's folder"),
        );
    }
    let path = std::path::absolute(folder.join(text))?.into_os_string();
    path.into_string()
        .map_err(|path| Error::invalid(format!("the path {path:?} is not UTF-8")))
}

/// Checks a key's value, and gives it as its flag takes it: once, or once for each member.
pub fn values(key: &Key, value: &DeValue<'_>, folder: &Path) -> Result<Vec<String>> {
    let mut texts = match value {
        DeValue::Array(members) if key.is_repeated() || key.form() == Form::List => members
            .iter()
            .map(|it| scalar(it.get_ref()))
            .collect::<Result<_>>()?,
        single => vec![scalar(single)?],
    };
    if key.form() == Form::List {
        let joined = texts.join(",");
        texts = vec![Vec::from_iter(joined.split(',').map(str::trim)).join(",")];
    }
    let convert = |text: String| {
        let text = match (key.form(), text.split_once('=')) {
            (Form::Truth, _) => if truth(&text)? { "on" } else { "off" }.into(),
            (Form::Path, _) => path(&text, folder)?,
            (Form::NamedPath, Some((name, file))) => format!("{name}={}", path(file, folder)?),
            (Form::Text, _) if text.contains(char::is_control) => return Err(has_control(&text)),
            (Form::Text, _) => text,
            _ => text.trim().into(),
        };
        key.check(&text).map(|()| text)
    };
    texts.into_iter().map(convert).collect()
}
