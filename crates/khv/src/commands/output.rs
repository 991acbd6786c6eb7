//! Tables and JSON on standard output.

use std::io::{ErrorKind, Write};

use khv::{Context, Result};
use serde::Serialize;

/// Writes to standard output, and tells whether anyone still reads it.
pub fn write(bytes: &[u8]) -> Result<bool> {
    let mut out = std::io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome
            .map(|()| true)
            .context(|| "cannot write to standard output"),
    }
}

pub fn print(text: impl AsRef<str>) -> super::Outcome {
    write(text.as_ref().as_bytes())?;
    super::DONE
}

pub fn json(value: &impl Serialize) -> super::Outcome {
    print(serde_json::to_string_pretty(value).map_err(khv::Error::new)? + "\n")
}

/// Shows control characters, so that another's text cannot drive the terminal.
pub fn visible(text: &str, keep: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() && !keep.contains(&c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

/// Columns that line up.
#[derive(Default)]
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self(vec![
            headings.iter().map(|heading| heading.to_string()).collect(),
        ])
    }

    pub fn row(&mut self, cells: &[&dyn std::fmt::Display]) {
        self.0.push(
            cells
                .iter()
                .map(|cell| visible(&cell.to_string(), &[]))
                .collect(),
        );
    }

    pub fn render(&self) -> String {
        let width = |column: usize| {
            self.0
                .iter()
                .filter_map(|row| row.get(column))
                .map(|cell| cell.chars().count())
                .max()
        };
        let widths: Vec<_> = (0..).map_while(width).collect();
        let lines = self.0.iter().map(|row| {
            let cells = row
                .iter()
                .zip(&widths)
                .map(|(cell, width)| format!("{cell:width$}  "));
            cells.collect::<String>().trim_end().to_owned() + "\n"
        });
        lines.collect()
    }
}

/// A value, or `-`.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// The word that JSON has for an enum.
pub fn word(value: impl Serialize) -> String {
    or_dash(serde_json::to_value(value).unwrap_or_default().as_str())
}
