//! Why a disk cannot be opened or changed.

use std::io;
use std::path::{Path, PathBuf};

/// Why a disk cannot be opened or changed. Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused an operation on the image.
    #[error("cannot {action} {}: {cause}{}", path.display(), remedy(cause))]
    Io {
        /// What was being done.
        action: &'static str,
        /// The image, or one of its backing files.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
    /// Another process uses the image.
    #[error(
        "cannot lock {}: another process {holder}\n  stop it (`fuser {}` names it); \
         for the target of a live migration, add --migratable",
        path.display(), path.display()
    )]
    Locked {
        /// The image, or one of its backing files.
        path: PathBuf,
        /// What the other process does with it.
        holder: &'static str,
    },
    /// The image cannot be served as it is.
    #[error("cannot serve {}: {reason}\n  {remedy}", path.display())]
    Image {
        /// The image, or one of its backing files.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
        /// What to do about it.
        remedy: String,
    },
    /// A setting is out of range, or contradicts another.
    #[error("{0}")]
    Setting(String),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            action,
            path: path.into(),
            cause,
        }
    }

    pub(crate) fn image(path: &Path, reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Image {
            path: path.into(),
            reason: reason.into(),
            remedy: remedy.into(),
        }
    }
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::NotFound => {
            "\n  check the path, or create an empty disk with `truncate -s SIZE FILE`"
        }
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            "\n  give this user access to it; with --read-only, reading is enough"
        }
        io::ErrorKind::ResourceBusy => {
            "\n  it or one of its partitions is mounted, is swap, or is held by md, LVM or another \
             program; release it (`lsblk` shows what uses it), or add --read-only"
        }
        io::ErrorKind::StorageFull => "\n  make room on its file system",
        _ => "",
    }
}
