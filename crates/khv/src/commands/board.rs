//! `khv board`.

use std::fs;
use std::path::{Path, PathBuf};

use khv::board::layout::Layout;
use khv::board::tree::ROOT_TREE;
use khv::bringup::{firmware, overlay};
use khv::{Context, Result};
use khv_client::BoardNode;
use khv_units::parse_size;

use super::output::{self, DONE, Outcome};

#[derive(clap::Subcommand)]
pub enum Board {
    /// Write a copy of the firmware that sets aside another amount of memory for guests
    Firmware {
        /// The size of the pool, or 0 for none. The packaged firmware takes a quarter of the memory
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        pool: u64,
        /// The firmware to copy
        #[arg(
            long,
            value_name = "FILE",
            default_value = "/usr/lib/khv/fw_dynamic.bin"
        )]
        from: PathBuf,
        /// The file to write
        output: PathBuf,
    },
    /// Make a device-tree overlay that reserves the firmware's memory, and guards the board's resets
    Overlay {
        /// The .dtbo file to write [default: print its source]
        output: Option<PathBuf>,
    },
}

impl Board {
    pub fn run(self) -> Outcome {
        match self {
            Self::Firmware { pool, from, output } => {
                let mut image =
                    fs::read(&from).context(|| format!("cannot read {}", from.display()))?;
                firmware::set_pool(&mut image, pool)
                    .context(|| format!("cannot set the pool of {}", from.display()))?;
                write(&output, &image).and(DONE)
            }
            Self::Overlay { output } => {
                let layout = Layout::read(&BoardNode::open_unchecked()?)?;
                if layout.pool.is_empty() {
                    // This says why.
                    BoardNode::open()?;
                }
                let tree = Path::new(ROOT_TREE);
                match output {
                    Some(path) => write(&path, &overlay::blob(tree, &layout)?).and(DONE),
                    None => output::print(overlay::source(tree, &layout)),
                }
            }
        }
    }
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    fs::write(path, bytes).context(|| format!("cannot write {}", path.display()))
}
