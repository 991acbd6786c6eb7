//! What `set` can change, and keeping those changes for a successor.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use khv_transport::{Notes, Signal};

use crate::log::{self, LogLevel};
use crate::program::describe;

type Setter = Box<dyn FnMut(&str) -> Result<()>>;

struct Setting {
    apply: Setter,
    /// A successor is to apply it again.
    lasts: bool,
    /// What it was last set to.
    value: Option<String>,
}

pub(crate) struct Settings {
    all: BTreeMap<String, Setting>,
    notes: Option<Notes>,
}

impl Settings {
    pub(crate) fn new() -> Self {
        let mut settings = Self {
            all: BTreeMap::new(),
            notes: None,
        };
        settings.add("log-level", Box::new(set_log_level), true);
        settings
    }

    pub(crate) fn add(&mut self, name: &str, apply: Setter, lasts: bool) {
        let setting = Setting {
            apply,
            lasts,
            value: None,
        };
        self.all.insert(name.into(), setting);
    }

    pub(crate) fn names(&self) -> Vec<&str> {
        self.all.keys().map(String::as_str).collect()
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let known = self.names().join(", ");
        let setting = (self.all.get_mut(name))
            .ok_or_else(|| anyhow!("there is no setting {name:?}; there are {known}"))?;
        (setting.apply)(value).map_err(|cause| cause.context(format!("cannot set {name}")))?;
        tracing::debug!("{name} is now {value:?}");
        if setting.lasts {
            setting.value = Some(value.into());
            self.notes.iter().for_each(|notes| keep(notes, name, value));
        }
        Ok(())
    }

    /// Applies what a predecessor left in `notes`, and keeps changes there from now on.
    ///
    /// Only the first notes are read. Later ones come from a frontend that this process has served
    /// already, which could write there whatever limit it liked.
    pub(crate) fn recall(&mut self, notes: Notes) {
        for (name, setting) in self.all.iter_mut().filter(|(_, setting)| setting.lasts) {
            if self.notes.is_none()
                && setting.value.is_none()
                && let Some(value) = notes.get(&note(name))
            {
                match (setting.apply)(&value) {
                    Ok(()) => {
                        tracing::info!("{name} is {value:?}, as it was set before the restart");
                        setting.value = Some(value);
                    }
                    Err(cause) => tracing::warn!("cannot restore {name}: {}", describe(&cause)),
                }
            }
            match &setting.value {
                Some(value) => keep(&notes, name, value),
                None => notes.remove(&note(name)),
            }
        }
        self.notes = Some(notes);
    }
}

fn note(name: &str) -> String {
    format!("={name}")
}

fn keep(notes: &Notes, name: &str, value: &str) {
    if !notes.set(&note(name), value) {
        // A successor must not take an older value for the last one.
        notes.remove(&note(name));
        tracing::warn!("there is no room to keep {name} = {value:?} for a restart");
    }
}

fn set_log_level(text: &str) -> Result<()> {
    LogLevel::from_str(text, true)
        .map(log::set_level)
        .map_err(|_| {
            anyhow!("{text:?} is not a level; give off, error, warn, info, debug or trace")
        })
}

/// Carries a frontend's notes from the serving thread to the main one, where settings are applied.
#[derive(Clone)]
pub(crate) struct Courier {
    parcels: Sender<(Notes, Sender<()>)>,
    arrived: Signal,
}

/// The main thread's end of a [`Courier`].
pub(crate) struct Deliveries {
    parcels: Receiver<(Notes, Sender<()>)>,
    pub(crate) arrived: Signal,
}

impl Courier {
    pub(crate) fn new() -> io::Result<(Self, Deliveries)> {
        let (arrived, (sender, parcels)) = (Signal::new()?, mpsc::channel());
        let courier = Self {
            parcels: sender,
            arrived: arrived.clone(),
        };
        Ok((courier, Deliveries { parcels, arrived }))
    }

    /// Returns once the settings have been applied, or the daemon is ending.
    pub(crate) fn deliver(&self, notes: &Notes) {
        let (receipt, signed) = mpsc::channel();
        let _ = self.parcels.send((notes.clone(), receipt));
        self.arrived.raise();
        // Dropping the receipt is what signs it.
        let _ = signed.recv();
    }
}

impl Deliveries {
    pub(crate) fn take(&self, settings: &mut Settings) {
        self.arrived.take();
        for (notes, _receipt) in self.parcels.try_iter() {
            settings.recall(notes);
        }
    }
}
