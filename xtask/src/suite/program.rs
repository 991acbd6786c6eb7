//! The test programs that Cargo builds.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::command::Run;
use crate::workspace::{self, cargo};

/// A file of a package's `tests`, or the unit tests of its library or of one of its programs.
pub(crate) struct Program {
    /// The name of its Cargo target, such as `board`.
    pub target: String,
    /// Its package's folder and its target, such as `tests/board board`.
    pub name: String,
    folder: PathBuf,
    executable: PathBuf,
}

impl Program {
    /// Builds them all. Fewer packages would give the dependencies other features, and so build
    /// them again.
    pub fn build_all() -> Result<Vec<Self>> {
        let mut build = cargo(&["test", "--workspace", "--no-run"]);
        build.arg("--message-format=json-render-diagnostics");
        let output = build.stderr(Stdio::inherit()).output();
        let output = output.context("cannot run Cargo")?;
        ensure!(output.status.success(), "the tests do not compile");
        let messages = String::from_utf8(output.stdout)?;
        let messages = (messages.lines()).filter_map(|line| serde_json::from_str(line).ok());
        let mut programs = Vec::from_iter(messages.filter_map(Self::from_message));
        programs.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(programs)
    }

    fn from_message(message: Value) -> Option<Self> {
        if message["profile"]["test"] != true {
            return None;
        }
        let folder = Path::new(message["manifest_path"].as_str()?).parent()?;
        let package = folder.strip_prefix(workspace::path("")).unwrap_or(folder);
        let target = message["target"]["name"].as_str()?;
        Some(Self {
            target: target.into(),
            name: format!("{} {target}", package.display()),
            folder: folder.into(),
            executable: message["executable"].as_str()?.into(),
        })
    }

    /// Whether its tests boot boards. They then keep the host busy, and get it to themselves.
    pub fn boots_boards(&self) -> bool {
        self.name.starts_with("tests/board ") || self.name.starts_with("tests/install ")
    }

    /// The names of its soaks, or else of its other tests.
    pub fn tests(&self, soaks: bool) -> Result<Vec<String>> {
        let list = |flag| -> Result<Vec<String>> {
            let mut list = self.command();
            let text = list.args(["--list", "--format=terse", flag]).capture()?;
            let names = text.lines().filter_map(|line| line.strip_suffix(": test"));
            Ok(names.map(String::from).collect())
        };
        let ignored = list("--ignored")?;
        let mut tests = list("--include-ignored")?;
        tests.retain(|test| ignored.contains(test) == soaks);
        Ok(tests)
    }

    /// The command that runs just these tests, and prints the time of each.
    pub fn timed(&self, tests: &[String]) -> Command {
        let mut command = self.command();
        // The harness calls `--report-time` unstable.
        command.env("RUSTC_BOOTSTRAP", "1");
        command.args(["-Zunstable-options", "--report-time", "--color=never"]);
        command.args(["--include-ignored", "--exact"]).args(tests);
        command
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.executable);
        command.current_dir(&self.folder);
        command.env("CARGO_MANIFEST_DIR", &self.folder);
        command
    }
}
