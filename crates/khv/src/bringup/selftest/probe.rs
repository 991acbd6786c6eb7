//! Running the test's guest.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;

use khv_client::{Context, Error, ErrorKind, Result, State, Stopped};

use crate::board::Board;
use crate::boot::Boot;
use crate::guest::{Guest, Spec};

/// From the package, or else from the tarball.
const PROGRAMS: [&str; 2] = ["/usr/lib/khv/selftest", "/usr/local/lib/khv/selftest"];
/// For one step. It takes a second or so on a board.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Probe<'a> {
    pub board: &'a Board,
    /// For the test's files. It is removed with this.
    pub folder: PathBuf,
}

/// A guest that is destroyed when this is dropped.
pub struct Created<'a>(&'a Board, Option<Guest>);

impl<'a> Probe<'a> {
    pub fn new(board: &'a Board, within: &Path) -> Result<Self> {
        let folder = nix::unistd::mkdtemp(&within.join("khv-selftest-XXXXXX"));
        let folder = folder.context(|| format!("cannot make a folder in {}", within.display()));
        Ok(Self {
            board,
            folder: folder.map_err(|it| it.remedy("name another with --dir"))?,
        })
    }

    /// A guest that will do this step.
    pub fn create(&self, step: &str, change: impl FnOnce(&mut Spec)) -> Result<Created<'a>> {
        let program = PROGRAMS.into_iter().find(|it| Path::new(it).exists());
        let mut spec = Spec::new(Boot::new(program.unwrap_or(PROGRAMS[0])));
        (spec.memory, spec.boot.append) = (4 << 20, format!("step={step}"));
        spec.name = Some("selftest".parse()?);
        change(&mut spec);
        Ok(Created(self.board, Some(self.board.create(&spec)?)))
    }

    /// Does a step, and gives the guest's log.
    pub fn run(&self, step: &str, change: impl FnOnce(&mut Spec)) -> Result<String> {
        self.create(step, change)?.finish()
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

impl Created<'_> {
    /// Starts it, waits until it has powered off, and gives what it has logged meanwhile.
    pub fn finish(&self) -> Result<String> {
        let from = self.log(0)?.end;
        self.start(self.0)?;
        let state = self.wait(Some(PATIENCE))?;
        let log = String::from_utf8_lossy(&self.log(from)?.bytes).into_owned();
        match state {
            State::Stopped(Stopped::PowerOff) => Ok(log),
            _ => Err(Error::new(
                ErrorKind::State,
                format!("the guest {state}, after logging {log:?}"),
            )),
        }
    }
}

impl Deref for Created<'_> {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        self.1.as_ref().expect("it is there until the drop")
    }
}

impl Drop for Created<'_> {
    fn drop(&mut self) {
        let guest = self.1.take().expect("it is there until the drop");
        // A sealed one cannot be destroyed while it runs.
        if guest.status().is_ok_and(|it| it.sealed != 0) {
            let _ = guest.stop(self.0, PATIENCE);
        }
        let _ = guest.destroy(self.0);
    }
}
