//! Tables and JSON on standard output, and messages on standard error.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use khv::{Context, Error, Result};
use khv_units::escape;
use serde::Serialize;

pub type Outcome = Result<ExitCode>;
pub const DONE: Outcome = Ok(ExitCode::SUCCESS);

/// Tells the user something, on one line. Unlike `eprintln!`, it survives a closed pipe.
pub fn note(text: impl Display) {
    let _ = std::io::stderr()
        .write_all(format!("khv: {}\n", escape(&text.to_string(), &[])).as_bytes());
}

/// Tells the user of problems, each with its remedy.
pub fn report(problems: &[Error]) -> Outcome {
    let text: String = problems.iter().map(|it| format!("khv: {it}\n")).collect();
    let _ = std::io::stderr().write_all(text.as_bytes());
    Ok(ExitCode::FAILURE)
}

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

pub fn print(text: impl AsRef<str>) -> Outcome {
    write(text.as_ref().as_bytes())?;
    DONE
}

pub fn json(value: &impl Serialize) -> Outcome {
    print(khv_units::escape_json(&serde_json::to_string_pretty(value)?) + "\n")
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

    pub fn row(&mut self, cells: &[&dyn Display]) {
        self.0.push(
            cells
                .iter()
                .map(|cell| escape(&cell.to_string(), &[]))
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
