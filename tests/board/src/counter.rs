//! Counting the board's instructions between the marks that a program on it makes.

use std::io::Read;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Builder, must};

/// What the board did between two marks.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    /// The instructions of all harts.
    pub instructions: u64,
    /// Those of them that were the firmware's.
    pub firmware: u64,
    /// The same, on the hart that made the marks.
    pub own_firmware: u64,
    /// Traps into the firmware.
    pub traps: u64,
    /// Exits to KHV's hypervisor, or to KVM.
    pub exits: u64,
    /// All instructions of the hart that made the marks.
    pub own: u64,
    /// How often a hart waited for an interrupt.
    pub sleeps: u64,
}

/// Instructions that run one after the other, and how often they did between marks.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The virtual address of the first.
    pub address: u64,
    /// How many they are.
    pub length: u64,
    /// The runs on the hart that made the marks.
    pub own_runs: u64,
    /// The runs on all other harts.
    pub other_runs: u64,
}

/// The plugin in `tests/counter`, and its output.
pub struct Counter {
    plugin: PathBuf,
    file: NamedTempFile,
    profile: Option<NamedTempFile>,
}

impl Counter {
    /// Builds the plugin, if need be.
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Self {
            plugin: must(xtask::board::counter_plugin()),
            file: NamedTempFile::new().unwrap(),
            profile: None,
        }
    }

    /// The same, but it also keeps [`blocks`](Self::blocks), which slows the board down.
    pub fn with_profile() -> Self {
        Self {
            profile: Some(NamedTempFile::new().unwrap()),
            ..Self::new()
        }
    }

    /// Has the board count.
    pub fn watch(&self, board: Builder) -> Builder {
        let escape = |path: &Path| path.to_string_lossy().replace(',', ",,");
        let [plugin, file] = [&self.plugin, self.file.path()].map(escape);
        let mut argument = format!("file={plugin},out={file}");
        if let Some(profile) = &self.profile {
            argument += &format!(",profile={}", escape(profile.path()));
        }
        board.qemu_args(&["-plugin", &argument])
    }

    /// What ran between each pair of marks since the last call.
    pub fn blocks(&self) -> Vec<Vec<Block>> {
        let text = self.profile.as_ref().map(read_on).unwrap_or_default();
        let block = |&[address, length, own_runs, other_runs]: &[u64; 4]| Block {
            address,
            length,
            own_runs,
            other_runs,
        };
        let blocks = |line| numbers(line).as_chunks().0.iter().map(block).collect();
        text.lines().map(blocks).collect()
    }

    /// The counts for each pair of marks since the last call.
    pub fn take(&self) -> Vec<Counts> {
        let numbers = numbers(&read_on(&self.file));
        let between = |[from, to]: &[[u64; 7]; 2]| {
            // A process may have moved to another hart.
            let [
                instructions,
                firmware,
                own_firmware,
                traps,
                exits,
                own,
                sleeps,
            ] = std::array::from_fn(|index| to[index].saturating_sub(from[index]));
            Counts {
                instructions,
                firmware,
                own_firmware,
                traps,
                exits,
                own,
                sleeps,
            }
        };
        numbers
            .as_chunks()
            .0
            .as_chunks()
            .0
            .iter()
            .map(between)
            .collect()
    }
}

/// Goes on where the last call ended.
fn read_on(file: &NamedTempFile) -> String {
    let mut text = String::new();
    file.as_file().read_to_string(&mut text).unwrap();
    text
}

fn numbers(text: &str) -> Vec<u64> {
    Vec::from_iter(text.split_whitespace().map(|it| it.parse().unwrap()))
}
