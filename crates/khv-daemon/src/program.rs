//! What every daemon's `main` does around its own few lines.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Error, Result};
use clap::Parser;
use serde_json::json;

use crate::{log, signals, socket};

/// Parses the command line, calls `run`, and reports its error. No socket outlives it.
///
/// `kind` and `features` are the answer to `--print-capabilities`, in the words of QEMU's
/// `vhost-user.json`: `"block"` and `["read-only", "blk-file"]`, say.
pub fn main<A: Parser>(
    kind: &str,
    features: &[&str],
    run: impl FnOnce(A) -> Result<()>,
) -> ExitCode {
    khv_manual::write_if_asked(A::command);
    // The convention is that this flag makes all others irrelevant, even wrong ones.
    if std::env::args_os().any(|argument| argument == "--print-capabilities") {
        let capabilities = json!({ "type": kind, "features": features });
        return match writeln!(std::io::stdout(), "{capabilities}") {
            Ok(()) => ExitCode::SUCCESS,
            Err(_) => ExitCode::FAILURE,
        };
    }

    let mut command = A::command();
    log::install(command.get_name());
    signals::install();
    let parsed = command
        .try_get_matches_from_mut(std::env::args_os())
        .and_then(|mut matches| {
            A::from_arg_matches_mut(&mut matches).map_err(|error| error.format(&mut command))
        });
    let arguments = match parsed {
        Ok(arguments) => arguments,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            complain(error.to_string().trim_start_matches("error: ").trim_end());
            return ExitCode::from(2);
        }
    };

    let result = run(arguments);
    socket::remove_all();
    socket::remove_empty();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            complain(&describe(&error));
            ExitCode::FAILURE
        }
    }
}

pub(crate) fn complain(message: &str) {
    // Not `eprintln`, which panics if nobody reads standard error any more.
    let _ = std::io::stderr().write_all(format!("{}: {message}\n", log::program()).as_bytes());
}

/// An error, followed by those of its causes that it does not already tell.
pub(crate) fn describe(error: &Error) -> String {
    error
        .chain()
        .skip(1)
        .fold(error.to_string(), |text, cause| match cause.to_string() {
            told if text.contains(&told) => text,
            untold => format!("{text}: {untold}"),
        })
}
