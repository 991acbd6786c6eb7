//! What `set` can change, and keeping those changes for a successor.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use khv_client::{Error, ErrorKind};
use khv_options::LogLevel;
use khv_transport::Notes;

use super::witness::Witness;
use crate::log;
use crate::report::describe;

type Setter = Box<dyn FnMut(&str) -> Result<()>>;

/// What a successor does about a setting.
pub(crate) enum Kind {
    /// Nothing.
    Action,
    /// It applies the last value again.
    Lasting,
    /// Likewise, but this says which values a frontend must not be able to give itself. Those
    /// count only if the [`Witness`] has them too.
    Guarded(Box<dyn Fn(&str) -> bool>),
}

struct Setting {
    apply: Setter,
    kind: Kind,
    /// What it was last set to, unless it is an action.
    value: Option<String>,
}

impl Setting {
    fn lasts(&self) -> bool {
        !matches!(self.kind, Kind::Action)
    }

    fn needs_witness(&self, value: &str) -> bool {
        matches!(&self.kind, Kind::Guarded(is_guarded) if is_guarded(value))
    }
}

/// Who can write the notes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// Only the root's daemons.
    Slot,
    /// The frontend too.
    Frontend,
}

pub(crate) struct Settings {
    all: BTreeMap<String, Setting>,
    notes: Option<Notes>,
    witness: Witness,
    /// A flag sets a limit, which `set` could loosen.
    pub(crate) has_limit: bool,
}

impl Settings {
    pub(crate) fn new() -> Self {
        let mut settings = Self {
            all: BTreeMap::new(),
            notes: None,
            witness: Witness::default(),
            has_limit: false,
        };
        // A frontend could hide its doings, or flood the log.
        let kind = Kind::Guarded(Box::new(|_| true));
        settings.add("log-level", Box::new(set_log_level), kind);
        settings
    }

    pub(crate) fn add(&mut self, name: &str, apply: Setter, kind: Kind) {
        let setting = Setting {
            apply,
            kind,
            value: None,
        };
        self.all.insert(name.into(), setting);
    }

    /// Opens the witness beside the `control` socket, if there is a limit to guard.
    pub(crate) fn call_witness(&mut self, control: &Path) {
        if self.has_limit {
            Witness::file(control)
                .into_iter()
                .for_each(|file| self.take_witness(file));
        }
    }

    pub(crate) fn take_witness(&mut self, file: File) {
        self.witness = Witness::new(file);
    }

    pub(crate) fn names(&self) -> Vec<&str> {
        self.all.keys().map(String::as_str).collect()
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) -> khv_client::Result<()> {
        let known = self.names().join(", ");
        let setting = (self.all.get_mut(name)).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no setting {name:?}"))
                .remedy(format!("there are {known}"))
        })?;
        (setting.apply)(value)
            .map_err(|cause| describe(&cause).context(format!("cannot set {name}")))?;
        tracing::debug!("{name} is now {value:?}");
        if setting.lasts() {
            setting.value = Some(value.into());
            self.keep();
        }
        Ok(())
    }

    /// Applies what a predecessor left in `notes`, and keeps changes there from now on. Only the
    /// first notes are read: by the time of any others, this process has the last word.
    pub(crate) fn recall(&mut self, notes: Notes, source: Source) {
        if self.notes.is_none() {
            self.restore(&notes, source);
        }
        self.notes = Some(notes);
        self.keep();
    }

    fn restore(&mut self, notes: &Notes, source: Source) {
        let is_due = |setting: &Setting| setting.lasts() && setting.value.is_none();
        for (name, setting) in self.all.iter_mut().filter(|(_, it)| is_due(it)) {
            let Some(value) = notes.get(&note(name)) else {
                continue;
            };
            if source == Source::Frontend
                && setting.needs_witness(&value)
                && !self.witness.confirms(name, &value)
            {
                tracing::warn!("{name} stays as its flag has it: only the frontend says {value:?}");
            } else if let Err(cause) = (setting.apply)(&value) {
                tracing::warn!("cannot restore {name}: {}", describe(&cause).message());
            } else {
                tracing::info!("{name} is {value:?}, as it was set before the restart");
                setting.value = Some(value);
            }
        }
    }

    fn keep(&mut self) {
        let Some(notes) = &self.notes else { return };
        let guarded = self.all.iter().filter_map(|(name, setting)| {
            let value = setting.value.as_deref()?;
            setting.needs_witness(value).then_some((&**name, value))
        });
        self.witness.record(guarded);
        for (name, Setting { value, .. }) in &self.all {
            if !value.as_ref().is_some_and(|it| notes.set(&note(name), it)) {
                // A successor must not take an older value for the last one.
                notes.remove(&note(name));
                if let Some(value) = value {
                    tracing::warn!("there is no room to keep {name} = {value:?} for a restart");
                }
            }
        }
    }
}

fn note(name: &str) -> String {
    format!("={name}")
}

fn set_log_level(text: &str) -> Result<()> {
    LogLevel::from_str(text, true)
        .map(log::set_level)
        .map_err(|_| {
            anyhow!("{text:?} is not a level; give off, error, warn, info, debug or trace")
        })
}
