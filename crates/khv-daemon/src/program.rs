//! What every daemon's `main` does around its own few lines.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use serde_json::json;

use crate::{log, report, signals, socket};

/// Parses the command line, calls `run`, and reports its error. No socket outlives it.
///
/// `kind` and `features` are the answer to `--print-capabilities`, in the words of QEMU's
/// `vhost-user.json`: `"block"` and `["read-only", "blk-file"]`, say.
pub fn main<A: Parser>(
    kind: &str,
    features: &[&str],
    run: impl FnOnce(A) -> Result<()>,
) -> ExitCode {
    // The convention is that this flag makes all others irrelevant, even wrong ones.
    if std::env::args_os().any(|argument| argument == "--print-capabilities") {
        let capabilities = json!({ "type": kind, "features": features });
        return match writeln!(std::io::stdout(), "{capabilities}") {
            Ok(()) => ExitCode::SUCCESS,
            Err(_) => ExitCode::FAILURE,
        };
    }

    let arguments = khv_manual::parse();
    log::install(A::command().get_name());
    signals::install();
    let result = run(arguments);
    socket::remove_all();
    socket::remove_empty();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report::complain(&error);
            ExitCode::FAILURE
        }
    }
}
