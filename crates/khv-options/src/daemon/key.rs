//! Flags as the keys of a table in guest.toml.

use std::any::TypeId;
use std::error::Error as _;
use std::path::PathBuf;

use clap::error::{ContextKind, ErrorKind as Clap};
use clap::{Arg, ArgAction, ArgMatches, Command};
use khv_client::{Error, Result};
use khv_units::ParseError;

use crate::library::BY_HAND;

/// How a key's value is written in a file, where that differs from a command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// True or false, for a flag that takes no value, or takes `on` or `off`.
    Truth,
    /// A path, which starts at the file's folder if it is relative.
    Path,
    /// The same after a `=`.
    NamedPath,
    /// One value or an array, for a flag that takes a list with commas.
    List,
    /// Text, in which spaces count.
    Text,
    /// Any other value.
    Plain,
}

/// One key, and the flag that it becomes.
#[derive(Debug)]
pub struct Key {
    /// Its name, which is its field's in the `Options`.
    pub name: String,
    /// Its flag.
    pub flag: Arg,
    /// The names of the keys that it cannot be given with.
    excludes: Vec<String>,
}

impl Key {
    /// The flag's name, with no dashes before it.
    pub fn long(&self) -> &str {
        self.flag.get_long().unwrap_or_default()
    }

    /// How its value is written.
    pub fn form(&self) -> Form {
        let gives = self.flag.get_value_parser().type_id();
        match self
            .flag
            .get_value_names()
            .and_then(|names| names.first())
            .map(|it| it.as_str())
        {
            _ if gives == TypeId::of::<bool>() => Form::Truth,
            _ if gives == TypeId::of::<PathBuf>() => Form::Path,
            Some(name) if name.contains("=PATH") => Form::NamedPath,
            Some("LIST") => Form::List,
            Some("TEXT") => Form::Text,
            _ => Form::Plain,
        }
    }

    /// Whether it takes an array, with a flag for each member.
    pub fn is_repeated(&self) -> bool {
        matches!(self.flag.get_action(), ArgAction::Append)
    }

    /// The word that gives it this value, unless that is `off` for a flag that takes none. The
    /// value is joined to its flag, so that it cannot pass for another.
    pub fn word(&self, value: &str) -> Option<String> {
        match self.flag.get_action().takes_values() {
            true => Some(format!("--{}={value}", self.long())),
            false => (value == "on").then(|| format!("--{}", self.long())),
        }
    }

    /// Refuses a value that the flag would refuse.
    pub fn check(&self, value: &str) -> Result<()> {
        if self.form() == Form::Truth {
            return Ok(());
        }
        let alone = Arg::new("value").long("value").ignore_case(true);
        let command =
            Command::new("").arg(alone.value_parser(self.flag.get_value_parser().clone()));
        let Err(error) = command.try_get_matches_from(["", &format!("--value={value}")]) else {
            return Ok(());
        };
        let choices = self.flag.get_possible_values();
        let choices: Vec<_> = choices.iter().map(|it| it.get_name()).collect();
        Err(match error.source() {
            Some(cause) => (cause.downcast_ref::<Error>().cloned())
                .or_else(|| Some(cause.downcast_ref::<ParseError>()?.clone().into()))
                .unwrap_or_else(|| Error::invalid(format!("{value:?}: {cause}"))),
            None => Error::invalid(format!("{value:?} is not one of {}", choices.join(", "))),
        })
    }
}

/// The keys of one table.
#[derive(Debug)]
pub struct Keys {
    command: Command,
    keys: Vec<Key>,
}

impl Keys {
    /// A key for each flag of `command` that can be given beside the flags `always`, but for those
    /// under the heading [`BY_HAND`]. `renamed` is a key's name, and the field that it stands for.
    pub fn new(mut command: Command, always: &[&str], renamed: Option<(&str, &str)>) -> Self {
        command.build();
        let conflict = |one: &Arg, other: &Arg| {
            command.get_arg_conflicts_with(one).contains(&other)
                || command.get_arg_conflicts_with(other).contains(&one)
        };
        let name = |flag: &Arg| match renamed {
            Some((name, field)) if flag.get_id() == field => name.into(),
            _ => flag.get_id().to_string(),
        };
        let given: Vec<_> = command
            .get_arguments()
            .filter(|it| always.contains(&it.get_id().as_str()))
            .collect();
        let is_key = |flag: &&Arg| {
            flag.get_help_heading() != Some(BY_HAND)
                && !["guest", "help", "version"].contains(&flag.get_id().as_str())
                && !given.iter().any(|other| conflict(flag, other))
        };
        let keys = command.get_arguments().filter(is_key).map(|flag| Key {
            name: name(flag),
            flag: flag.clone(),
            excludes: command
                .get_arg_conflicts_with(flag)
                .into_iter()
                .filter(is_key)
                .map(name)
                .collect(),
        });
        Self {
            keys: keys.collect(),
            command,
        }
    }

    /// All of them, in the order of their fields.
    pub fn all(&self) -> &[Key] {
        &self.keys
    }

    /// The one with this name.
    pub fn get(&self, name: &str) -> Option<&Key> {
        self.keys.iter().find(|key| key.name == name)
    }

    /// Whether the two keys cannot be given together.
    pub fn conflict(&self, one: &str, other: &str) -> bool {
        let excludes = |key, other| {
            self.get(key)
                .is_some_and(|key| key.excludes.iter().any(|it| it == other))
        };
        excludes(one, other) || excludes(other, one)
    }

    /// Parses a whole command line. An error speaks of keys, and completes "this disk ...".
    pub fn parse(&self, words: &[String]) -> Result<ArgMatches> {
        let error = match self.command.clone().try_get_matches_from(words) {
            Ok(matches) => return Ok(matches),
            Err(error) => error,
        };
        let is_among = |key: &Key, words: &str| {
            let mut flags = words.split(['\0', ' ', '=', '<', '>', '|', ',']);
            flags.any(|word| word.strip_prefix("--") == Some(key.long()))
        };
        let named = |words: String| self.keys.iter().filter(move |key| is_among(key, &words));
        let given: Vec<_> = named(words.join("\0")).collect();
        let both = given.iter().find_map(|one| {
            let other = given
                .iter()
                .find(|other| one.excludes.contains(&other.name))?;
            Some(format!("cannot have both {} and {}", one.name, other.name))
        });
        Err(Error::invalid(
            match (error.kind(), error.get(ContextKind::InvalidArg), both) {
                (Clap::ArgumentConflict, _, Some(both)) => both,
                (Clap::MissingRequiredArgument, Some(flags), _) => {
                    let missing: Vec<_> = named(flags.to_string()).map(|key| &*key.name).collect();
                    format!("needs the key {}", missing.join(" or "))
                }
                _ => format!(
                    "is refused: {}",
                    error.to_string().lines().next().unwrap_or_default()
                ),
            },
        ))
    }
}
