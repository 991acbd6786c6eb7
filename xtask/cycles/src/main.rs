//! `khv-cycles ROOT...`: fails if the modules of a crate depend on each other in a circle.
//!
//! Each argument is a crate's first file, such as `src/lib.rs`. A module depends on another if it
//! names an item that is defined there, whatever re-exports the name goes through. Code under
//! `#[cfg(test)]` does not count. Types are not inferred, so a method call alone is not seen.

mod graph;
mod parse;
mod resolve;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::process::ExitCode;

fn main() -> anyhow::Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for root in std::env::args_os().skip(1).map(PathBuf::from) {
        for cycle in graph::cycles(&parse::modules(&root)?) {
            println!("{}: {cycle}", root.display());
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
