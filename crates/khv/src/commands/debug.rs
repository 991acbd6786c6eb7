//! `khv pause`, `resume` and `gdb`.

use std::path::PathBuf;

use khv::Context;
use khv::guest::debugger::Server;

use super::output::{DONE, Outcome, note};
use super::target::Target;

#[derive(clap::Args)]
pub struct Pause {
    #[command(flatten)]
    target: Target,
}

impl Pause {
    pub fn pause(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        guest.pause(&board).and(DONE)
    }

    pub fn resume(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        guest.resume(&board).and(DONE)
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "It serves one connection. However that or this command ends, the breakpoints \
    are taken out and the guest goes on."
)]
pub struct Gdb {
    #[command(flatten)]
    target: Target,
    /// The Unix socket to listen on [default: /run/khv/debuggers/NUMBER.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Gdb {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        let title = board.title(guest.number());
        let failed = || format!("cannot debug {title}");
        let server = Server::listen(&board, guest, self.socket).context(failed)?;
        note(format!(
            "in gdb, type: target remote {}",
            server.socket().display()
        ));
        if let Some(state) = server.serve(&board).context(failed)? {
            note(format!("{title} {state}"));
        }
        DONE
    }
}
