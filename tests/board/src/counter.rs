//! Counting the board's instructions between the marks that a program on it makes.

use std::io::Read;
use std::path::PathBuf;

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
}

/// The plugin in `tests/counter`, and its output.
pub struct Counter {
    plugin: PathBuf,
    file: NamedTempFile,
}

impl Counter {
    /// Builds the plugin, if need be.
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Self {
            plugin: must(xtask::board::counter_plugin()),
            file: NamedTempFile::new().unwrap(),
        }
    }

    /// Has the board count.
    pub fn watch(&self, board: Builder) -> Builder {
        let [plugin, file] =
            [&self.plugin, self.file.path()].map(|it| it.to_string_lossy().replace(',', ",,"));
        board.qemu_args(&["-plugin", &format!("file={plugin},out={file}")])
    }

    /// The counts for each pair of marks since the last call.
    pub fn take(&self) -> Vec<Counts> {
        let mut text = String::new();
        self.file.as_file().read_to_string(&mut text).unwrap();
        let numbers = Vec::from_iter(text.split_whitespace().map(|it| it.parse::<u64>().unwrap()));
        let between = |[from, to]: &[[u64; 6]; 2]| {
            // A process may have moved to another hart.
            let [instructions, firmware, own_firmware, traps, exits, own] =
                std::array::from_fn(|index| to[index].saturating_sub(from[index]));
            Counts {
                instructions,
                firmware,
                own_firmware,
                traps,
                exits,
                own,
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
