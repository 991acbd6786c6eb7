//! `khv-agent`, which runs the root's commands in a guest.

mod devices;
mod listener;
mod machine;
mod session;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use khv_client::{Error, ErrorKind, Result};

/// Runs the commands of `khv exec` in a KHV guest, and answers `khv wait --ready`.
#[derive(Parser)]
#[command(name = "khv-agent", version)]
struct Arguments {
    /// Obey the root even if this guest is sealed, which gives the root all that the seal withholds
    #[arg(long)]
    allow_sealed: bool,
    /// Serve the one connection that is standard input. The agent starts itself so for each command
    #[arg(long, conflicts_with = "allow_sealed")]
    session: bool,
}

fn main() -> ExitCode {
    match run(khv_manual::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "khv-agent: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: Arguments) -> Result<()> {
    if arguments.session {
        return session::serve();
    }
    // Elsewhere, the other end of vsock is some other host, which nobody meant to let in.
    if !machine::is_guest() {
        return Err(
            Error::new(ErrorKind::Unsupported, "this is not a KHV guest")
                .remedy("the agent belongs in the guest; in the root, use `khv exec`"),
        );
    }
    let obeys = arguments.allow_sealed || !machine::is_sealed()?;
    devices::watch();
    listener::serve(obeys)
}
