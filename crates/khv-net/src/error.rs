//! Why a device could not be set up.

use std::io;

/// What could not be done, why, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{problem}\n  {remedy}")]
pub struct Error {
    problem: String,
    remedy: String,
    #[source]
    cause: Option<io::Error>,
}

/// The result of setting a device up.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            problem: problem.into(),
            remedy: remedy.into(),
            cause: None,
        }
    }

    pub(crate) fn cannot(action: &str, cause: impl Into<io::Error>, remedy: &str) -> Self {
        let cause = cause.into();
        Self {
            problem: format!("cannot {action}: {cause}"),
            remedy: remedy.into(),
            cause: Some(cause),
        }
    }
}
