//! `khv dump`.

use std::fs::{self, File};
use std::io::IsTerminal;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use khv::{Context, Error, ErrorKind, Result};
use khv_client::paths;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::libc::{EOPNOTSUPP, O_TMPFILE};

use super::output::{DONE, Outcome, note};
use super::target::Target;

#[derive(clap::Args)]
pub struct Dump {
    #[command(flatten)]
    target: Target,
    /// A new file to write, or - for standard output. For a pipe, `khv pause` a running guest first,
    /// or its memory goes on changing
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
        if guest.state()?.is_active() && !board.has(khv_abi::FEATURE_DEBUGGING) {
            note("the guest runs, so the core has no registers and may be inconsistent");
        }
        if self.file == Path::new("-") {
            if std::io::stdout().is_terminal() {
                return Err(Error::invalid("a core is not for a terminal")
                    .remedy("name a file, or add a pipe"));
            }
            guest
                .dump(&std::io::stdout().as_fd().try_clone_to_owned()?.into())
                .context(failed)?;
            return DONE;
        }
        write_whole(&self.file, |file| guest.dump(file)).context(failed)?;
        DONE
    }
}

/// Makes a new file that has its name only once it is whole.
fn write_whole(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    if path.symlink_metadata().is_ok() {
        return Err(
            Error::new(ErrorKind::Exists, "File exists").remedy("remove it, or name another")
        );
    }
    // The core holds all the guest's secrets.
    let mut options = File::options();
    options.write(true).mode(0o600);
    match options
        .clone()
        .custom_flags(O_TMPFILE)
        .open(paths::folder(path))
    {
        // NFS and FAT have no files without a name. What a killed dump leaves there, the next replaces.
        Err(error) if error.raw_os_error() == Some(EOPNOTSUPP) => {
            let partial = paths::suffixed(path, ".partial");
            let _ = fs::remove_file(&partial);
            let written = write(&options.create_new(true).open(&partial)?);
            written
                .and_then(|()| Ok(fs::rename(&partial, path)?))
                .inspect_err(|_| drop(fs::remove_file(&partial)))
        }
        opened => {
            let file = opened?;
            write(&file)?;
            let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
            Ok(nix::unistd::linkat(
                AT_FDCWD,
                Path::new(&unnamed),
                AT_FDCWD,
                path,
                AtFlags::AT_SYMLINK_FOLLOW,
            )?)
        }
    }
}
