//! The checkout, as Cargo sees it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::Run;

/// A path in the checkout.
pub fn path(relative: &str) -> PathBuf {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask).join(relative)
}

/// Cargo with these arguments, run at the top of the checkout.
pub fn cargo(args: &[&str]) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(args).current_dir(path(""));
    // Cargo sets these for the program that it runs. Some build scripts watch them, and would be
    // run again, with all that depends on them, each time that Cargo is started in another way.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    // The same goes for this, which test programs are given so that they print their times.
    cargo.env_remove("RUSTC_BOOTSTRAP");
    cargo
}

/// The workspace's packages, and where it builds.
pub struct Workspace {
    packages: Vec<Value>,
    target: PathBuf,
}

/// A binary, test or benchmark of a package.
pub(crate) struct Target<'a> {
    pub package: &'a str,
    pub name: &'a str,
    pub manifest: &'a Path,
    metadata: &'a Value,
}

impl Target<'_> {
    /// The Debian packages under this key of its own package's `[package.metadata.khv]`.
    pub fn needs(&self, key: &str) -> impl Iterator<Item = &str> {
        needs(self.metadata, key)
    }
}

impl Workspace {
    /// Asks Cargo.
    pub fn load() -> Result<Self> {
        Self::load_from("")
    }

    /// The same for the workspace in another folder of the checkout.
    pub(crate) fn load_from(folder: &str) -> Result<Self> {
        let mut ask = cargo(&["metadata", "--no-deps", "--format-version=1"]);
        let json = ask.current_dir(path(folder)).capture()?;
        let metadata: Value = serde_json::from_str(&json)?;
        let target = metadata["target_directory"].as_str();
        Ok(Self {
            packages: items(&metadata["packages"]).cloned().collect(),
            target: target
                .context("`cargo metadata` names no target folder")?
                .into(),
        })
    }

    /// A path in this checkout's own work folder, `target/khv`.
    pub fn work(&self, name: &str) -> PathBuf {
        self.target.join("khv").join(name)
    }

    /// The Debian packages under this key of every `[package.metadata.khv]`.
    pub(crate) fn needs(&self, key: &str) -> Vec<&str> {
        self.packages
            .iter()
            .flat_map(|package| needs(package, key))
            .collect()
    }

    /// The files and folders that a package is built from, with those of the packages it uses.
    pub(crate) fn sources(&self, name: &str) -> BTreeSet<PathBuf> {
        let mut sources = BTreeSet::new();
        for package in self
            .packages
            .iter()
            .filter(|package| package["name"] == name)
        {
            let dir = package["manifest_path"]
                .as_str()
                .and_then(|path| Path::new(path).parent());
            let own = dir
                .into_iter()
                .flat_map(|dir| ["Cargo.toml", "build.rs", "src"].map(|part| dir.join(part)));
            sources.extend(own.filter(|path| path.exists()));
            let binaries = items(&package["targets"]).filter(|target| target["kind"][0] == "bin");
            sources.extend(binaries.filter_map(|binary| Some(binary["src_path"].as_str()?.into())));
            let used = items(&package["dependencies"]).filter(|used| used["kind"] != "dev");
            sources.extend(
                used.filter_map(|used| used["name"].as_str())
                    .flat_map(|name| self.sources(name)),
            );
        }
        sources
    }

    /// The names of the packages below a folder of the checkout.
    pub(crate) fn packages_in(&self, folder: &str) -> Vec<&str> {
        let inside = self.packages.iter().filter(|package| {
            let manifest = package["manifest_path"].as_str();
            manifest.is_some_and(|it| Path::new(it).starts_with(path(folder)))
        });
        inside.filter_map(|it| it["name"].as_str()).collect()
    }

    /// The first file of every library, program, test, benchmark and example.
    pub(crate) fn crate_roots(&self) -> impl Iterator<Item = &Path> {
        let targets = self.packages.iter().flat_map(|it| items(&it["targets"]));
        targets.filter_map(|target| target["src_path"].as_str().map(Path::new))
    }

    /// Every target of a kind, such as `bin` or `bench`.
    pub(crate) fn targets(&self, kind: &str) -> Vec<Target<'_>> {
        let mut found = Vec::new();
        for package in &self.packages {
            let targets = items(&package["targets"]).filter(|target| target["kind"][0] == kind);
            found.extend(targets.filter_map(|target| {
                Some(Target {
                    package: package["name"].as_str()?,
                    name: target["name"].as_str()?,
                    manifest: Path::new(package["manifest_path"].as_str()?),
                    metadata: package,
                })
            }));
        }
        found
    }
}

fn needs<'a>(package: &'a Value, key: &str) -> impl Iterator<Item = &'a str> {
    items(&package["metadata"]["khv"][key]).filter_map(Value::as_str)
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// The programs of the packages that have these files of tests, for another package's tests.
///
/// Cargo gives a test only its own package's programs. These are asked for with the whole
/// workspace's features, so that within the suite nothing is left to build.
pub fn programs_of_tests(tests: &[&str]) -> Result<Vec<PathBuf>> {
    let messages = cargo(&["test", "--quiet", "--workspace", "--no-run"])
        .args(tests.iter().map(|test| format!("--test={test}")))
        .arg("--message-format=json-render-diagnostics")
        .capture()?;
    let messages = serde_json::Deserializer::from_str(&messages).into_iter::<serde_json::Value>();
    let program = |message: serde_json::Value| Some(message["executable"].as_str()?.into());
    Ok(messages.flatten().filter_map(program).collect())
}
