//! The lints that keep dependencies pointing down, between crates and between the modules of one.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::command::Run;
use crate::workspace::{self, Workspace, cargo};

/// The folders of the checkout's Cargo workspaces.
const WORKSPACES: [&str; 3] = ["", "fuzz", "tests/guests"];
/// khv-transport's ways to reach a driver, each of which is a feature.
const TRANSPORTS: [&str; 4] = ["runner", "vhost-user", "slot", "forward"];
/// The libraries that are only for daemons.
const DAEMON_LIBRARIES: [&str; 2] = ["khv-daemon", "khv-transport"];

/// Fails, and prints the edges, if the modules of any crate depend on each other in a circle.
pub fn module_cycles() -> Result<()> {
    let top = workspace::path("");
    let mut check = cargo(&["run", "--quiet", "--package=khv-cycles", "--"]);
    for folder in WORKSPACES {
        let workspace = Workspace::load_from(folder)?;
        let roots = workspace.crate_roots();
        check.args(roots.map(|root| root.strip_prefix(&top).unwrap_or(root)));
    }
    ensure!(
        check.status()?.success(),
        "move what the modules share into one that uses none of them (docs/development.md)"
    );
    Ok(())
}

/// Checks khv-transport with no feature and with each alone. A build of the workspace has them all.
pub fn transport_features() -> Result<()> {
    [""].iter().chain(&TRANSPORTS).try_for_each(|feature| {
        cargo(&["clippy", "--quiet", "--locked", "--package=khv-transport"])
            .args(["--no-default-features", "--features", feature])
            .args(["--", "--deny", "warnings"])
            .show()
    })
}

/// Checks each crate of `crates/` by itself, where no other turns on a feature that it needs.
pub fn crates_alone(workspace: &Workspace) -> Result<()> {
    let check = |package| cargo(&["check", "--quiet", "--locked", "--package", package]).show();
    (workspace.packages_in("crates").into_iter()).try_for_each(check)
}

/// Fails if any crate of `crates/` but `khv` links tokio, or if `khv` links a daemon.
pub fn dependencies(workspace: &Workspace) -> Result<()> {
    let programs = Vec::from_iter(workspace.targets("bin").iter().map(|it| it.package));
    let mut faults = Vec::new();
    for package in workspace.packages_in("crates") {
        let linked = linked_by(package)?;
        for used in linked
            .iter()
            .filter(|used| is_forbidden(package, used, &programs))
        {
            faults.push(format!("{package} must not link {used}; `cargo tree -p {package} -i {used}` shows why it does"));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

/// Whether `package` may not link `used`. `programs` are the packages that have a program.
fn is_forbidden(package: &str, used: &str, programs: &[&str]) -> bool {
    match package {
        "khv" => used != "khv" && (DAEMON_LIBRARIES.contains(&used) || programs.contains(&used)),
        _ => used == "tokio",
    }
}

/// The names of a package and of all that it links, with any features and on any target.
fn linked_by(package: &str) -> Result<BTreeSet<String>> {
    let tree = cargo(&["tree", "--locked", "--edges=normal", "--prefix=none"])
        .args(["--all-features", "--target=all", "--package", package])
        .capture()?;
    let names = tree.lines().filter_map(|line| line.split(' ').next());
    Ok(names.map(String::from).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_program_links_is_found_and_is_forbidden_to_the_other() {
        let forbidden = |package, tree_of| {
            let mut linked = linked_by(tree_of).unwrap();
            linked.retain(|used| is_forbidden(package, used, &["khv", "khv-rng"]));
            Vec::from_iter(linked)
        };
        assert_eq!(forbidden("khv-rng", "khv"), ["tokio"]);
        assert_eq!(
            forbidden("khv", "khv-rng"),
            ["khv-daemon", "khv-rng", "khv-transport"]
        );
    }
}
