//! Walks a file's TOML, and collects every mistake in it.

use std::path::Path;

use khv_abi::{MAX_GUEST_HARTS, MAX_GUESTS};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::keys::{CONSOLE, DEVICES, EXCLUSIVE, GUEST_KEYS, Kind, SYNONYMS, Type};
use super::text::Text;
use super::value::{self, scalar};
use super::{Config, Device, nearest, parse_timeout};
use crate::{Boot, Error, Policy, Result, Spec, harts};

type Value<'a> = Spanned<DeValue<'a>>;

/// More than this many mistakes means that it is some other kind of file.
const MOST_MISTAKES: usize = 30;

struct Parser<'a> {
    file: &'a Text,
    folder: &'a Path,
    mistakes: Vec<(usize, Error)>,
}

pub fn parse(file: &Text) -> std::result::Result<Config, Vec<Error>> {
    let root = DeTable::parse(&file.text).map_err(|error| vec![syntax(file, &error)])?;
    let folder = file.path.parent().unwrap_or(Path::new(""));
    let mut parser = Parser {
        file,
        folder,
        mistakes: Vec::new(),
    };
    let mut config = parser.guest(root.get_ref());

    parser.mistakes.sort_by_key(|(offset, _)| *offset);
    let located = parser
        .mistakes
        .into_iter()
        .map(|(offset, error)| file.at(offset, error));
    let mut mistakes: Vec<_> = located.take(MOST_MISTAKES).collect();
    mistakes.extend(
        config
            .arrange()
            .err()
            .map(|error| error.context(file.path.display())),
    );
    if mistakes.is_empty() {
        Ok(config)
    } else {
        Err(mistakes)
    }
}

/// TOML's own complaint, and the likely cause.
fn syntax(file: &Text, error: &toml::de::Error) -> Error {
    let offset = error.span().map_or(0, |span| span.start);
    let line = file.line(offset).trim();
    let bare = line.split_once('=').map(|(key, value)| {
        (
            key.trim(),
            value.split('#').next().unwrap_or_default().trim(),
        )
    });
    let odd = file
        .line(offset)
        .chars()
        .find(|c| !c.is_ascii() && !c.is_alphanumeric());
    let remedy: String = match (bare, odd) {
        _ if error.message().contains("duplicate") && line.starts_with('[') => {
            "for several devices of a kind, head each with double brackets, as in [[disk]]".into()
        }
        _ if error.message().contains("duplicate") => "give each key once".into(),
        (_, Some('“' | '”' | '‘' | '’')) => {
            "use straight quotes (\"), not typographic ones".into()
        }
        _ if line.starts_with("```") => "remove the Markdown fence".into(),
        (_, Some(odd)) if odd.is_whitespace() => format!(
            "replace the unusual space ({}) with a plain one",
            odd.escape_unicode()
        ),
        (_, Some(odd)) => format!(
            "the line holds the character {}: retype it",
            odd.escape_unicode()
        ),
        (Some((key, value)), _) if !value.is_empty() && !value.contains(['"', '\'', '[', '{']) => {
            format!("text goes in quotes: {} = {value:?}", key.escape_debug())
        }
        _ if line.contains('\\') => "a backslash is literal only between single quotes".into(),
        _ => "each line is key = \"value\", a [table] or a # comment (docs/guest-toml.md)".into(),
    };
    file.at(offset, Error::new(error.message()).remedy(remedy))
}

impl Parser<'_> {
    fn report(&mut self, offset: usize, error: Error) {
        self.mistakes.push((offset, error));
    }

    /// The entries of a table whose keys are among `known`, which spell `-` as `_`.
    fn entries<'t, 'i>(
        &mut self,
        table: &'t DeTable<'i>,
        known: &[&'static str],
        inside: Option<&Kind>,
    ) -> Vec<(&'static str, &'t Value<'i>)> {
        let mut entries = Vec::new();
        for (key, value) in table {
            let (offset, name) = (key.span().start, key.get_ref().replace('-', "_"));
            match known.iter().find(|known| **known == name) {
                Some(name) if entries.iter().any(|(seen, _)| seen == name) => {
                    self.report(offset, Error::new(format!("{name} is given twice")));
                }
                Some(name) => entries.push((*name, value)),
                None => self.report(offset, unknown(key.get_ref(), known, inside)),
            }
        }
        entries
    }

    fn guest(&mut self, root: &DeTable<'_>) -> Config {
        let mut config = Config::new(Spec::new(Boot::new("")));
        config.devices.clear();
        let stem = self.file.path.file_stem().and_then(|stem| stem.to_str());
        config.spec.name = stem
            .filter(|stem| *stem != "guest")
            .and_then(|stem| stem.parse().ok());

        let entries = self.entries(root, &top_keys(), None);
        let all_known = self.mistakes.is_empty();
        for (name, value) in &entries {
            if let Some(kind) = DEVICES.iter().find(|kind| kind.table == *name) {
                let devices = self.devices(kind, value);
                config.devices.extend(devices);
            } else if let Err(error) = self.set(&mut config, name, value.get_ref()) {
                self.report(value.span().start, error.context(name));
            }
        }

        let given = |wanted| entries.iter().any(|(name, _)| *name == wanted);
        if !given("console") {
            config.devices.push(Device::new(&CONSOLE));
        }
        if !given("harts") {
            config.spec.harts = config.spec.hart_ids.count_ones().max(1);
        }
        if !given("kernel") && all_known {
            self.report(
                0,
                Error::new("no kernel is named").remedy("add a line such as kernel = \"Image\""),
            );
        }
        config
    }

    fn set(&self, config: &mut Config, name: &str, value: &DeValue<'_>) -> Result<()> {
        let spec = &mut config.spec;
        let count = |most: u32| value::number(&scalar(value)?, 1, most.into()).map(|n| n as u32);
        let size = || khv_units::parse_size(&scalar(value)?).map_err(Error::new);
        let path = || value::path(&scalar(value)?, self.folder);
        let policy = || {
            value::choice(&scalar(value)?, &["restart", "stop", "keep"]).map(|word| match word {
                "restart" => Policy::Restart,
                "stop" => Policy::Stop,
                _ => Policy::Keep,
            })
        };
        match name {
            "name" => spec.name = Some(scalar(value)?.trim().parse()?),
            "number" => spec.number = Some(count(MAX_GUESTS)?),
            "harts" => spec.harts = count(MAX_GUEST_HARTS)?,
            "max_harts" => spec.max_harts = Some(count(MAX_GUEST_HARTS)?),
            "hart_ids" => spec.hart_ids = harts::parse(&value::scalars(value)?.join(","))?,
            "memory" => spec.memory = size()?,
            "memory_base" => spec.memory_base = Some(size()?),
            "cluster" => spec.cluster = Some(scalar(value)?.trim().parse()?),
            "min_memory" => spec.min_memory = Some(size()?),
            "sealed" => spec.sealed = value::truth(&scalar(value)?)?,
            "shared_memory" => spec.shared_memory = Some(size()?),
            "device" => spec.devices = value::scalars(value)?,
            "trusted" => spec.trusted = value::truth(&scalar(value)?)?,
            "kernel" => spec.boot.kernel = path()?.into(),
            "flat" => spec.boot.flat = value::truth(&scalar(value)?)?,
            "initrd" => spec.boot.initrd = Some(path()?.into()),
            "append" => spec.boot.append = value::scalars(value)?.join(" "),
            "on_reboot" => spec.on_reboot = policy()?,
            "on_crash" => spec.on_crash = policy()?,
            "stop_timeout" => config.stop_timeout = parse_timeout(&scalar(value)?)?,
            _ => unreachable!("{name} is in GUEST_KEYS"),
        }
        Ok(())
    }

    fn devices(&mut self, kind: &'static Kind, value: &Value<'_>) -> Vec<Device> {
        let DeValue::Array(members) = value.get_ref() else {
            return self.device(kind, value).into_iter().collect();
        };
        if let Some(second) = members.get(1).filter(|_| !kind.many) {
            let error = Error::new(format!("a guest has at most one {}", kind.table));
            self.report(second.span().start, error);
        }
        members
            .iter()
            .filter_map(|member| self.device(kind, member))
            .collect()
    }

    /// Reads a table, or a single value that stands for one.
    fn device(&mut self, kind: &'static Kind, value: &Value<'_>) -> Option<Device> {
        let before = self.mistakes.len();
        let entries = match value.get_ref() {
            DeValue::Table(table) => self.entries(
                table,
                &kind.keys().map(|key| key.name).collect::<Vec<_>>(),
                Some(kind),
            ),
            DeValue::Boolean(false) => return None,
            DeValue::Boolean(true) => Vec::new(),
            single if kind.needs.is_empty() => {
                match scalar(single).and_then(|text| value::truth(&text)) {
                    Ok(wanted) => return wanted.then(|| Device::new(kind)),
                    Err(error) => {
                        self.report(value.span().start, error.context(kind.table));
                        return None;
                    }
                }
            }
            _ => vec![(kind.keys[0].name, value)],
        };

        let mut device = Device::new(kind);
        for key in kind.keys() {
            let Some((_, value)) = entries.iter().find(|(name, _)| *name == key.name) else {
                continue;
            };
            match value::setting(key.takes, value.get_ref(), self.folder) {
                Ok(texts) if texts.is_empty() => device.declined.push(key.name),
                Ok(texts) => device
                    .settings
                    .extend(texts.into_iter().map(|text| (key, text))),
                Err(error) => self.report(value.span().start, error.context(key.name)),
            }
        }
        // A key that is missing because it was misspelt has been reported.
        if self.mistakes.len() == before {
            let has = |name: &&str| device.get(name).is_some();
            let needs = if kind.table == "vhost_user" && has(&"path") {
                &["type"]
            } else {
                kind.needs
            };
            let lack = (!needs.is_empty() && !needs.iter().any(has))
                .then(|| format!("needs the key {}", needs.join(" or ")));
            let both = EXCLUSIVE
                .iter()
                .filter(|(one, other)| has(one) && has(other));
            for problem in both
                .map(|(one, other)| format!("cannot have both {one} and {other}"))
                .chain(lack)
            {
                self.report(
                    value.span().start,
                    Error::new(format!("this {} {problem}", kind.table)),
                );
            }
        }
        Some(device)
    }
}

fn top_keys() -> Vec<&'static str> {
    GUEST_KEYS
        .iter()
        .copied()
        .chain(DEVICES.iter().map(|kind| kind.table))
        .collect()
}

fn unknown(key: &str, known: &[&'static str], inside: Option<&Kind>) -> Error {
    let name = key.replace('-', "_").to_lowercase();
    let place = inside
        .map(|kind| format!(" in [{}]", kind.table))
        .unwrap_or_default();
    let synonym = SYNONYMS
        .iter()
        .find(|(theirs, ours)| *theirs == name && known.contains(ours));
    let owner = DEVICES.iter().find(|kind| {
        kind.keys
            .iter()
            .any(|key| key.name == name && key.takes != Type::Path)
    });
    Error::new(format!("unknown key {key:?}{place}")).remedy(match (synonym, inside, owner) {
        (Some((_, ours)), ..) => format!("did you mean {ours}?"),
        (_, Some(_), _) if top_keys().contains(&name.as_str()) => {
            "it is a key of the guest: move it above the first [table]".into()
        }
        (_, None, Some(kind)) => format!("it is a key of a device: move it below [{}]", kind.table),
        (_, None, _) if name == "guest" => {
            "the guest's own keys come first, under no heading".into()
        }
        _ => format!(
            "did you mean {}?",
            nearest(&name, known.iter().copied()).unwrap_or_default()
        ),
    })
}
