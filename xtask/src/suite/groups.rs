//! The groups of slow tests that run only when something that they test has changed.
//!
//! A group's key is a hash of all that can change its result. When the group passes, the cache gets
//! an empty entry for that key.

use std::collections::BTreeMap;
use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use anyhow::Result;

use crate::cache::{self, fingerprint};
use crate::command::{Run, tool};
use crate::workspace::{self, Workspace};
use crate::{cross, files};

/// The board's programs that only some tests use.
const DAEMONS: &[&str] = &[
    "dice",
    "khv-attach",
    "khv-balloon",
    "khv-blk",
    "khv-console",
    "khv-net",
    "khv-pci",
    "khv-rng",
    "khv-vsock",
];

/// The modules of the board's tests that are about the firmware, the hypervisor, the kernel module,
/// `khv` or the board itself, each with the daemons that it uses. The harness keeps it from running
/// any other. The modules that are not here always run.
const BOARD_MODULES: &[(&str, &[&str])] = &[
    ("agent", &["khv-blk", "khv-console", "khv-vsock"]),
    ("attach", &["khv-attach", "khv-console", "khv-rng"]),
    ("balloon", &["khv-balloon", "khv-blk"]),
    ("boards", &["khv-blk", "khv-rng"]),
    ("c_kit", &["khv-console"]),
    ("channels", &[]),
    ("control_loop", &["khv-vsock"]),
    ("debugging", &["khv-console"]),
    (
        "disk_boot",
        &["khv-blk", "khv-console", "khv-pci", "khv-vsock"],
    ),
    ("dma", &["khv-balloon"]),
    ("every_key", DAEMONS),
    ("exec", &[]),
    ("fifo", &["khv-rng"]),
    ("functions", DAEMONS),
    ("harness", &[]),
    ("harts", &["khv-console"]),
    ("hostile", &["khv-blk"]),
    ("imsic", DAEMONS),
    ("isolation", &["khv-rng"]),
    ("kexec", &["khv-blk"]),
    ("lifecycle", &["khv-rng"]),
    ("machine", &["khv-blk", "khv-console", "khv-vsock"]),
    ("many", &["khv-blk"]),
    ("module", &[]),
    ("pci", DAEMONS),
    ("platforms", &["khv-blk"]),
    ("random_steps", &["khv-blk", "khv-rng"]),
    ("reports", &[]),
    ("run", DAEMONS),
    ("runtime", &["khv-console", "khv-rng", "khv-vsock"]),
    ("sample_guest", &["khv-blk"]),
    ("sealed", &["khv-blk", "khv-rng"]),
    ("service", &["khv-blk", "khv-net", "khv-rng", "khv-vsock"]),
    ("tasks", DAEMONS),
    ("vm", &["khv-blk", "khv-net"]),
    ("watchdog", &["khv-console"]),
];

const BOARD_TESTS: &str = "tests/board/tests/board";
/// What every group's result depends on.
const COMMON: &[&str] = &[".cargo", "Cargo.lock", "Cargo.toml", "xtask"];
/// What a board and its harness are made from, apart from the programs.
const BOARD: &[&str] = &[
    "c-kit",
    "crates/khv-abi",
    "crates/khv-channel",
    "crates/khv-guest",
    "crates/khv-units",
    "firmware/hypervisor",
    "firmware/khv",
    "firmware/patches",
    "firmware/u-boot",
    "kernel-module",
    "packaging/guest",
    "tests/board/Cargo.toml",
    "tests/board/intruder",
    "tests/board/src",
    "tests/guests",
    "tests/rig",
];
const FIRMWARE: &[&str] = &["crates/khv-abi", "firmware/khv", "firmware/tests"];
const PACKAGES: &[&str] = &[
    "CHANGELOG.md",
    "LICENSE",
    "LICENSES",
    "README.md",
    "docs",
    "packaging",
    "tests/install",
];

/// The daemons that a board test, given by its full name, must not run: its group's key does not
/// cover them. A soak is in no group.
pub fn withheld_daemons(test: &str) -> Vec<&'static str> {
    let Some((_, used)) = board_module(test).filter(|_| !test.contains("::soak_")) else {
        return Vec::new();
    };
    let others = DAEMONS.iter().filter(|daemon| !used.contains(daemon));
    others.copied().collect()
}

fn board_module(test: &str) -> Option<(&'static str, &'static [&'static str])> {
    let (module, _) = test.split_once("::")?;
    BOARD_MODULES.iter().find(|it| it.0 == module).copied()
}

/// Tests that run, or are passed over, together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    /// The firmware's logic, on the host.
    Firmware,
    /// The models that spin checks.
    Models,
    /// The packages in a Debian root.
    Packages,
    /// A module of the board's tests, and the daemons that it uses.
    Board(&'static str, &'static [&'static str]),
}

impl Group {
    /// The group of a test, by its program's name and its own. A test that has none always runs.
    pub fn of(program: &str, test: &str) -> Option<Self> {
        match program {
            "tests/models models" => Some(Self::Models),
            "tests/install systemd" => Some(Self::Packages),
            "tests/board board" => board_module(test).map(|(name, used)| Self::Board(name, used)),
            _ => None,
        }
    }

    /// Its name, and what its key covers, for the user.
    pub fn describe(self) -> (&'static str, String) {
        match self {
            Self::Firmware => ("firmware", "the firmware".into()),
            Self::Models => ("models", "the models".into()),
            Self::Packages => ("systemd", "the board and the packages".into()),
            Self::Board(name, used) => (name, [&["the board", "khv"], used].concat().join(", ")),
        }
    }
}

/// The hashes of the checkout's parts and of its surroundings, at one moment.
pub(crate) struct Inputs {
    /// Rust, the host's Debian packages, and the variables that steer tests.
    surroundings: u64,
    /// By their paths in the checkout.
    sources: BTreeMap<String, u64>,
    /// By their names. They are hashed as built, so an edit that does not reach one does not count.
    programs: BTreeMap<String, u64>,
}

impl Inputs {
    /// Builds the board's programs if they are out of date, and hashes everything.
    pub fn read(workspace: &Workspace) -> Result<Self> {
        let mut sources = BTreeMap::new();
        let others = ["tests/models", BOARD_TESTS];
        for path in [COMMON, BOARD, FIRMWARE, PACKAGES, &others].concat() {
            sources.insert(path.to_owned(), fingerprint(&workspace::path(path))?);
        }
        for (module, _) in BOARD_MODULES {
            let file = workspace::path(&format!("{BOARD_TESTS}/{module}.rs"));
            let text = String::from_utf8(files::read(&file)?)?;
            // One that reaches into other modules depends on them all.
            let own = match text.contains("crate::") || text.contains("super::") {
                true => sources[BOARD_TESTS],
                false => hash((text, fingerprint(&file.with_file_name("main.rs"))?)),
            };
            sources.insert(format!("{BOARD_TESTS}/{module}.rs"), own);
        }
        let mut programs = BTreeMap::new();
        for path in cross::build_programs(workspace)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            programs.insert(name.into_owned(), fingerprint(&path)?);
        }
        Ok(Self {
            surroundings: surroundings(workspace)?,
            sources,
            programs,
        })
    }

    fn key(&self, group: Group) -> u64 {
        let module;
        let (paths, daemons) = match group {
            Group::Firmware => (FIRMWARE.to_vec(), None),
            Group::Models => (vec!["tests/models"], None),
            Group::Packages => ([BOARD, PACKAGES].concat(), Some(DAEMONS)),
            Group::Board(name, used) => {
                module = format!("{BOARD_TESTS}/{name}.rs");
                ([BOARD, &[&module]].concat(), Some(used))
            }
        };
        let paths = COMMON.iter().chain(&paths);
        let sources = Vec::from_iter(paths.map(|path| (path, self.sources[*path])));
        let programs = self.programs.iter().filter(|(name, _)| {
            daemons.is_some_and(|used| used.contains(&&***name) || !DAEMONS.contains(&&***name))
        });
        hash((self.surroundings, sources, Vec::from_iter(programs)))
    }

    /// Whether the group has passed with these very inputs.
    pub fn has_passed(&self, group: Group) -> Result<bool> {
        Ok(cache::path("passed", self.key(group))?.exists())
    }

    /// Records whether the group passed, unless its inputs were edited while it ran, as `after` shows.
    pub fn record(&self, group: Group, passed: bool, after: &Self) -> Result<()> {
        let key = self.key(group);
        if !passed {
            files::remove_dir(&cache::path("passed", key)?)?;
        } else if key == after.key(group) {
            cache::entry("passed", key, |_| Ok(()))?;
        }
        Ok(())
    }
}

fn surroundings(workspace: &Workspace) -> Result<u64> {
    let mut versions = tool("dpkg-query");
    versions.arg("--show").args(workspace.needs("apt"));
    let versions = versions.args(workspace.needs("apt-backports")).capture()?;
    let variables = ["KHV_SEED", "RUSTFLAGS"].map(env::var_os);
    let opensbi = env::var_os("KHV_OPENSBI_SRC").map(|tree| fingerprint(Path::new(&tree)));
    let rust = cross::rustc(&["--version"])?;
    Ok(hash((rust, versions, variables, opensbi.transpose()?)))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of those of four groups whose keys an edit changes.
    fn disturbed_by(edit: impl Fn(&mut Inputs)) -> Vec<&'static str> {
        let modules = ["fifo", "kexec"].map(|name| format!("{BOARD_TESTS}/{name}.rs"));
        let paths = [COMMON, BOARD, FIRMWARE, PACKAGES].concat();
        let paths = paths.into_iter().map(String::from).chain(modules);
        let mut inputs = Inputs {
            surroundings: 0,
            sources: paths.map(|path| (path, 0)).collect(),
            programs: ["khv", "khv-blk"].map(|name| (name.into(), 0)).into(),
        };
        let board = |test| Group::of("tests/board board", test).unwrap();
        let (fifo, kexec) = (board("fifo::a"), board("kexec::a"));
        let groups = [Group::Firmware, Group::Packages, fifo, kexec];
        let before = groups.map(|group| (group, inputs.key(group)));
        edit(&mut inputs);
        let changed = before.iter().filter(|it| inputs.key(it.0) != it.1);
        changed.map(|it| it.0.describe().0).collect()
    }

    #[test]
    fn an_edit_changes_the_keys_of_just_the_groups_that_it_can_reach() {
        let source = |path: &str| disturbed_by(|it| _ = it.sources.insert(path.into(), 1));
        let program = |name: &str| disturbed_by(|it| _ = it.programs.insert(name.into(), 1));
        let all = ["firmware", "systemd", "fifo", "kexec"];
        assert_eq!(disturbed_by(|it| it.surroundings = 1), all);
        assert_eq!(source("firmware/khv"), all);
        assert_eq!(source("kernel-module"), all[1..]);
        assert_eq!(source("packaging"), ["systemd"]);
        assert_eq!(source("tests/board/tests/board/fifo.rs"), ["fifo"]);
        assert_eq!(program("khv"), all[1..]);
        assert_eq!(program("khv-new"), all[1..]);
        assert_eq!(program("khv-blk"), ["systemd", "kexec"]);
    }

    #[test]
    fn a_daemon_is_withheld_only_from_the_tests_whose_key_leaves_it_out() {
        assert!(withheld_daemons("fifo::a").contains(&"khv-blk"));
        assert!(!withheld_daemons("fifo::a").contains(&"khv-rng"));
        for test in ["blk::a", "net::fifo::a", "fifo::soak_a", "main"] {
            assert_eq!(withheld_daemons(test), [""; 0], "{test}");
        }
    }
}
