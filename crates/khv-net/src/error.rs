//! Why a device could not be set up.

use std::io;

use khv_client::Error;

/// A system call for `action` has failed.
pub(crate) fn cannot(action: &str, cause: impl Into<io::Error>, remedy: &str) -> Error {
    Error::from(cause.into())
        .context(format!("cannot {action}"))
        .remedy(remedy)
}
