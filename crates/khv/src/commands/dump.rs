//! `khv dump`.

use std::fs::{self, File};
use std::io::{ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use khv::{Context, Error, note};

use super::{DONE, Outcome, Target};

#[derive(clap::Args)]
pub struct Dump {
    #[command(flatten)]
    target: Target,
    /// A new file to write, or - for standard output
    file: PathBuf,
}

impl Dump {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        let failed = || {
            format!(
                "cannot dump {} to {}",
                board.title(guest.number()),
                self.file.display()
            )
        };
        if guest.state()?.is_active() {
            note("the guest runs, so the core has no registers and may be inconsistent");
        }
        if self.file == Path::new("-") {
            if std::io::stdout().is_terminal() {
                return Err(
                    Error::new("a core is not for a terminal").remedy("name a file, or add a pipe")
                );
            }
            guest
                .dump(&std::io::stdout().as_fd().try_clone_to_owned()?.into())
                .context(failed)?;
            return DONE;
        }
        // The core holds all the guest's secrets.
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&self.file);
        let file = file.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Error::from(error).remedy("remove it, or name another"),
            _ => error.into(),
        });
        guest
            .dump(&file.context(failed)?)
            .context(failed)
            .inspect_err(|_| {
                let _ = fs::remove_file(&self.file);
            })?;
        DONE
    }
}
