//! The daemon's own record of the limits that `set` has loosened.
//!
//! A frontend can write to the in-flight area in which settings are kept, so it could lift its own
//! limit there. This file, beside the control socket, shows that the operator did.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use crate::own_file::open_own_file;
use crate::socket;

/// With no file it confirms nothing.
#[derive(Default)]
pub(crate) struct Witness {
    file: Option<File>,
    /// What a predecessor wrote.
    found: String,
}

impl Witness {
    /// Opens the file that goes with this control socket.
    pub(crate) fn file(control: &Path) -> Option<File> {
        let path = control.with_added_extension("limits");
        let open = || -> anyhow::Result<File> {
            let file = open_own_file(&path)?;
            socket::remove_at_exit_if_empty(&path)?;
            Ok(file)
        };
        let warn = |cause: &_| {
            tracing::warn!("a loosened limit will not outlive a restart: {path:?}: {cause}");
        };
        open().inspect_err(warn).ok()
    }

    pub(super) fn new(mut file: File) -> Self {
        let mut found = String::new();
        // What cannot be read confirms nothing.
        let _ = (file.rewind()).and_then(|()| (&file).take(1 << 16).read_to_string(&mut found));
        let file = Some(file);
        Self { file, found }
    }

    pub(super) fn confirms(&self, name: &str, value: &str) -> bool {
        let wanted = line(name, value);
        self.found.split_inclusive('\n').any(|it| it == wanted)
    }

    pub(super) fn record<'a>(&mut self, settings: impl Iterator<Item = (&'a str, &'a str)>) {
        let text: String = settings.map(|(name, value)| line(name, value)).collect();
        let write = |file: &mut File| -> io::Result<()> {
            file.rewind()?;
            file.write_all(text.as_bytes())?;
            file.set_len(text.len() as u64)
        };
        if let Some(Err(cause)) = self.file.as_mut().map(write) {
            tracing::warn!("a loosened limit will not outlive a restart: {cause}");
        }
    }
}

fn line(name: &str, value: &str) -> String {
    format!("{}\n", serde_json::json!([name, value]))
}
