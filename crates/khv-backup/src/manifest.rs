//! The file `backup.json` of each backup, by which a later one finds what to build on.

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use khv_client::backup::{Checkpoint, Token, is_name};
use serde::{Deserialize, Serialize};

pub const FILE: &str = "backup.json";

/// The most files in a chain. khv-blk serves a few more, so overlays still fit on top.
const LONGEST_CHAIN: usize = 60;
const LONGEST_FILE: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub disks: Vec<Image>,
}

/// One disk's image in a backup.
#[derive(Serialize, Deserialize)]
pub struct Image {
    /// Its name in the backup's folder.
    pub file: String,
    /// The disk's.
    pub size: u64,
    /// The daemon's name for the instant. File names cannot tell one disk from another.
    pub token: Token,
    /// The backup that holds its backing file.
    pub base: Option<Checkpoint>,
    pub stamp: Stamp,
}

/// What changes if something writes to a file.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    length: u64,
    modified: (i64, i64),
}

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        Self {
            length: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
        }
    }
}

/// The image that a backup has of a disk.
pub struct Base {
    pub checkpoint: Checkpoint,
    pub image: Image,
}

impl Base {
    /// The latest backup in `folder` that was made at one of a disk's `checkpoints`.
    pub fn find(folder: &Path, checkpoints: &[Checkpoint]) -> Option<Self> {
        checkpoints.iter().rev().find_map(|it| Self::at(folder, it))
    }

    fn at(folder: &Path, checkpoint: &Checkpoint) -> Option<Self> {
        let name = Some(&checkpoint.name).filter(|name| is_name(name))?;
        let path = Some(folder.join(name).join(FILE)).filter(|path| path.is_file())?;
        let mut text = Vec::new();
        File::open(path)
            .ok()?
            .take(LONGEST_FILE)
            .read_to_end(&mut text)
            .ok()?;
        let images = serde_json::from_slice::<Manifest>(&text).ok()?.disks;
        let fits = |it: &Image| it.token == checkpoint.token && !it.file.contains('/');
        Some(Self {
            image: images.into_iter().find(fits)?,
            checkpoint: checkpoint.clone(),
        })
    }

    /// From the folder of backups.
    pub fn path(&self) -> PathBuf {
        Path::new(&self.checkpoint.name).join(&self.image.file)
    }

    /// Says why nothing may be built on it, unless it and all below it are as they were written.
    pub fn check(&self, folder: &Path) -> Result<(), String> {
        self.check_below(folder, 1)
    }

    fn check_below(&self, folder: &Path, above: usize) -> Result<(), String> {
        let path = folder.join(self.path());
        match fs::metadata(&path).map(Stamp::from) {
            Err(_) => return Err(format!("{} is missing", path.display())),
            Ok(stamp) if stamp != self.image.stamp => {
                return Err(format!("{} has been changed", path.display()));
            }
            Ok(_) if above == LONGEST_CHAIN => {
                return Err(format!("its chain has reached {LONGEST_CHAIN} files"));
            }
            Ok(_) => {}
        }
        let Some(below) = &self.image.base else {
            return Ok(());
        };
        let missing = || {
            format!(
                "the backup {} is missing",
                folder.join(&below.name).display()
            )
        };
        Self::at(folder, below)
            .ok_or_else(missing)?
            .check_below(folder, above + 1)
    }
}

/// Whether `folder` holds a whole backup, of any disk.
pub fn any_in(folder: &Path) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|it| it.file_name().to_str().is_some_and(is_name) && it.path().join(FILE).exists())
}
