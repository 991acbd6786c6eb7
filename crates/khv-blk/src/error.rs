//! Why a disk cannot be opened or changed.

use std::fmt::Display;
use std::io;
use std::path::Path;

use khv_client::{Error, ErrorKind};

/// The system refused an operation on the image, or on one of its backing files.
pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        let remedy = remedy(&cause);
        let error = Error::from(cause).context(format!("cannot {action} {}", path.display()));
        remedy.into_iter().fold(error, Error::remedy)
    }
}

/// The image cannot be served as it is.
pub(crate) fn image(path: &Path, reason: impl Display, remedy: impl Display) -> Error {
    Error::invalid(format!("cannot serve {}: {reason}", path.display())).remedy(remedy)
}

/// Another process uses the image. `holder` is what it does with it.
pub(crate) fn locked(path: &Path, holder: &str) -> Error {
    let word = khv_backing::shell_word(path);
    Error::new(
        ErrorKind::Busy,
        format!("cannot lock {}: another process {holder}", path.display()),
    )
    .remedy(format!(
        "stop it (`fuser {word}` names it); for the target of a live migration, add --migratable"
    ))
}

fn remedy(cause: &io::Error) -> Option<&'static str> {
    Some(match cause.kind() {
        io::ErrorKind::NotFound => {
            "check the path, or create an empty disk with `truncate -s SIZE FILE`"
        }
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            "give this user access to it; with --read-only, reading is enough"
        }
        io::ErrorKind::ResourceBusy => {
            "it or one of its partitions is mounted, is swap, or is held by md, LVM or another \
             program; release it (`lsblk` shows what uses it), or add --read-only"
        }
        io::ErrorKind::StorageFull => "make room on its file system",
        _ => return None,
    })
}
