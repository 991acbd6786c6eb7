//! How a daemon tells of the error that ends it.

use std::io::{self, Write};
use std::time::Duration;

use khv_client::{Error, ErrorKind, sys};
use khv_units::ParseError;
use nix::poll::PollFlags;

use crate::log;

/// A daemon that waited for ever to complain would keep its successor out of the slot.
const PATIENCE: Duration = Duration::from_secs(2);

/// Whether standard error can take some lines, now or soon.
pub(crate) fn can_be_heard() -> bool {
    !sys::poll_one(io::stderr(), PollFlags::POLLOUT, Some(PATIENCE)).is_empty()
}

pub(crate) fn complain(error: &anyhow::Error) {
    if can_be_heard() {
        // Not `eprintln`, which panics if nobody reads standard error any more.
        let _ =
            io::stderr().write_all(format!("{}: {}\n", log::program(), describe(error)).as_bytes());
    }
}

/// An error and its causes as one, with the kind and the remedy of the first that has them.
pub(crate) fn describe(error: &anyhow::Error) -> Error {
    let mut told = Vec::<String>::new();
    for cause in error.chain() {
        let inner = cause
            .downcast_ref::<io::Error>()
            .and_then(|it| it.get_ref()?.downcast_ref());
        if let Some(own) = cause.downcast_ref::<Error>().or(inner) {
            return told.iter().rfold(own.clone(), Error::context);
        } else if let Some(wrong) = cause.downcast_ref::<ParseError>() {
            return told.iter().rfold(wrong.clone().into(), Error::context);
        }
        let text = cause.to_string();
        if !told.iter().any(|it| it.contains(&text)) {
            told.push(text);
        }
    }
    Error::new(ErrorKind::Other, told.join(": "))
}
