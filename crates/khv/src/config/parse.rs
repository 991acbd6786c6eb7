//! Walks a file's TOML, and collects every mistake in it.

use std::path::Path;

use clap::FromArgMatches;
use khv_abi::MAX_SLOTS;
use khv_client::{Error, Result};
use khv_options::{Form, KINDS, Keys, Kind};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::channel;
use super::device::{Device, Setting};
use super::model::Config;
use super::options::RunOptions;
use super::text::{self, Text};
use super::value::{self, scalar};
use crate::board::channels::Membership;
use crate::boot::Boot;
use crate::guest::Spec;

/// More of one kind are refused unread.
const MOST_TABLES: usize = 4 * MAX_SLOTS;

type Value<'a> = Spanned<DeValue<'a>>;

/// More than this many mistakes means that it is some other kind of file.
const MOST_MISTAKES: usize = 30;

/// What people who come from other tools write, and our word for it.
const SYNONYMS: &[(&str, &str)] = &[
    ("cpus", "harts"),
    ("vcpus", "harts"),
    ("cores", "harts"),
    ("smp", "harts"),
    ("min_harts", "harts"),
    ("ram", "memory"),
    ("id", "number"),
    ("image", "kernel"),
    ("initramfs", "initrd"),
    ("cmdline", "append"),
    ("bootargs", "append"),
    ("boot_args", "append"),
    ("drive", "disk"),
    ("blk", "disk"),
    ("file", "path"),
    ("socket", "path"),
    ("backing_file", "backing"),
    ("ro", "read_only"),
    ("cid", "guest_cid"),
    ("user_data", "cloud_init"),
];

struct Parser<'a> {
    file: &'a Text,
    folder: &'a Path,
    mistakes: Vec<(usize, Error)>,
}

impl Config {
    /// Reads a file, or gives all its mistakes, each with its line and column.
    pub fn read(path: &Path) -> Result<Self, Vec<Error>> {
        Self::parse(&text::read(path).map_err(|error| vec![error])?, path)
    }

    /// Like [`read`](Self::read), for bytes that stand for the file at `path`.
    pub fn parse(bytes: &[u8], path: &Path) -> Result<Self, Vec<Error>> {
        parse(&Text::decode(bytes, path).map_err(|error| vec![error])?)
    }
}

fn parse(file: &Text) -> Result<Config, Vec<Error>> {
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
    file.at(offset, Error::invalid(error.message()).remedy(remedy))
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
        inside: Option<&str>,
    ) -> Vec<(&'static str, &'t Value<'i>)> {
        let mut entries = Vec::new();
        for (key, value) in table {
            let (offset, name) = (key.span().start, key.get_ref().replace('-', "_"));
            match known.iter().find(|known| **known == name) {
                Some(name) if entries.iter().any(|(seen, _)| seen == name) => {
                    self.report(offset, Error::invalid(format!("{name} is given twice")));
                }
                Some(name) => entries.push((*name, value)),
                None => self.report(offset, unknown(key.get_ref(), known, inside)),
            }
        }
        entries
    }

    /// The settings in these entries, in the order of their keys.
    fn settings(&mut self, keys: &Keys, entries: &[(&str, &Value<'_>)]) -> Vec<Setting> {
        let mut settings = Vec::new();
        for key in keys.all() {
            let Some((_, value)) = entries.iter().find(|(name, _)| *name == key.name) else {
                continue;
            };
            match value::values(key, value.get_ref(), self.folder) {
                Ok(texts) => {
                    settings.extend(texts.into_iter().map(|text| (key.name.clone(), text)))
                }
                Err(error) => self.report(value.span().start, error.context(&key.name)),
            }
        }
        settings
    }

    fn guest(&mut self, root: &DeTable<'_>) -> Config {
        let mut config = Config::new(Spec::new(Boot::from_disk()));
        let stem = self.file.path.file_stem().and_then(|stem| stem.to_str());
        config.spec.name = stem
            .filter(|stem| *stem != "guest")
            .and_then(|stem| stem.parse().ok());
        // A path that is no text cannot be recorded. Such a guest runs, but cannot be reloaded.
        config.spec.file = std::path::absolute(&self.file.path)
            .ok()
            .filter(|it| it.to_str().is_some());

        let (keys, entries) = (RunOptions::keys(), self.entries(root, &top_keys(), None));
        let given = |wanted| entries.iter().any(|(name, _)| *name == wanted);
        // A key that is missing because it was misspelt has been reported.
        if !given("kernel") && !given("disk") && !given("vhost_user") && self.mistakes.is_empty() {
            self.report(
                0,
                Error::invalid("no kernel is named, and no disk")
                    .remedy("add a line such as kernel = \"Image\", or disk = \"debian.img\""),
            );
        }
        let (channels, plain): (Vec<_>, Vec<_>) = entries.iter().partition(|it| it.0 == "channel");
        let settings = self.settings(keys, &plain).into_iter();
        let words = settings.filter_map(|(name, value)| keys.get(&name)?.word(&value));
        let matches = keys.parse(&Vec::from_iter(["khv".into()].into_iter().chain(words)));
        match matches.and_then(|it| RunOptions::from_arg_matches(&it).map_err(Error::invalid)) {
            Ok(options) => {
                config.spec.memory = options.start().spec.memory;
                options.apply(&mut config);
            }
            Err(error) => self.report(0, error),
        }

        for (_, value) in channels {
            let each = match value.get_ref() {
                DeValue::Array(members) => &members[..],
                _ => std::slice::from_ref(value),
            };
            config.spec.channels = each.iter().filter_map(|it| self.channel(it)).collect();
        }
        for (name, value) in &entries {
            config.devices.extend(
                Kind::named(name)
                    .into_iter()
                    .flat_map(|kind| self.devices(kind, value)),
            );
        }
        config.no_vsock =
            given("vsock") && !config.devices.iter().any(|it| it.kind.table == "vsock");
        if !given(config.usual_console()) {
            config
                .devices
                .extend(Device::simple(config.usual_console(), None));
        }
        config
    }

    /// Reads a table, or the text of the flag.
    fn channel(&mut self, value: &Value<'_>) -> Option<Membership> {
        let wish = match value.get_ref() {
            DeValue::Table(table) => {
                let entries = self.entries(table, &channel::KEYS, Some("channel"));
                channel::from_entries(&Vec::from_iter(
                    entries.iter().map(|(key, it)| (*key, it.get_ref())),
                ))
            }
            text => scalar(text).and_then(|it| it.parse()),
        };
        wish.map_err(|error| self.report(value.span().start, error.context("channel")))
            .ok()
    }

    fn devices(&mut self, kind: &'static Kind, value: &Value<'_>) -> Vec<Device> {
        let DeValue::Array(members) = value.get_ref() else {
            return self.device(kind, value).into_iter().collect();
        };
        if let Some(second) = members.get(1).filter(|_| !kind.many) {
            let error = Error::invalid(format!("a guest has at most one {}", kind.table));
            self.report(second.span().start, error);
        }
        if let Some(extra) = members.get(MOST_TABLES) {
            let error = Error::invalid(format!("there are {} of {}", members.len(), kind.table));
            self.report(
                extra.span().start,
                error.remedy(format!("a guest has {MAX_SLOTS} slots; remove some")),
            );
            return Vec::new();
        }
        members
            .iter()
            .filter_map(|member| self.device(kind, member))
            .collect()
    }

    /// Reads a table, or a single value that stands for one.
    fn device(&mut self, kind: &'static Kind, value: &Value<'_>) -> Option<Device> {
        let before = self.mistakes.len();
        let entries = match (value.get_ref(), kind.main_key()) {
            (DeValue::Table(table), _) => {
                self.entries(table, &names(kind.keys()), Some(kind.table))
            }
            (DeValue::Boolean(false), _) => return None,
            (DeValue::Boolean(true), _) => Vec::new(),
            (_, Some(main)) => vec![(main, value)],
            (single, None) => {
                let wanted = scalar(single).and_then(|text| value::truth(&text));
                let wanted = wanted
                    .map_err(|error| self.report(value.span().start, error.context(kind.table)));
                wanted.ok()?.then(Vec::new)?
            }
        };
        let settings = self.settings(kind.keys(), &entries);
        if self.mistakes.len() != before {
            return None;
        }
        Device::new(kind, settings)
            .map_err(|error| self.report(value.span().start, error))
            .ok()
    }
}

fn names(keys: &'static Keys) -> Vec<&'static str> {
    keys.all().iter().map(|key| key.name.as_str()).collect()
}

fn top_keys() -> Vec<&'static str> {
    let tables = KINDS.iter().map(|kind| kind.table);
    names(RunOptions::keys())
        .into_iter()
        .chain(tables)
        .collect()
}

fn unknown(key: &str, known: &[&'static str], inside: Option<&str>) -> Error {
    let name = key.replace('-', "_").to_lowercase();
    let place = inside
        .map(|table| format!(" in [{table}]"))
        .unwrap_or_default();
    let synonym = SYNONYMS
        .iter()
        .find(|(theirs, ours)| *theirs == name && known.contains(ours));
    let owner = KINDS.iter().find(|kind| {
        kind.keys()
            .get(&name)
            .is_some_and(|key| key.form() != Form::Path)
    });
    Error::invalid(format!("unknown key {key:?}{place}")).remedy(match (synonym, inside, owner) {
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

/// The candidate that `word` is most likely a slip for.
fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |name: &&str| (strsim::jaro_winkler(&word, name) * 1000.0) as u32;
    candidates.into_iter().max_by_key(likeness)
}
