//! `khv service`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use khv::config::{self, Config};
use khv::supervise::{Ending, Launcher, Source, Supervisor, Units, complain, note, saved};
use khv::{Board, Context, Error, Guest, GuestRef, Name, Result};

use super::attach::become_program;
use super::output::Outcome;
use super::{run, runtime};

#[derive(clap::Subcommand)]
pub enum Service {
    /// Like `khv run`, but each daemon is a confined systemd unit
    Guest {
        /// The guest's name
        name: Name,
        /// Its file
        file: PathBuf,
    },
    /// Set a tap up, and leave it to one user. This runs `khv-net tap`
    #[command(disable_help_flag = true)]
    Tap {
        /// Its arguments
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

impl Service {
    pub fn run(self) -> Outcome {
        match self {
            Self::Guest { name, file } => {
                runtime::run(async |ending, _| guest(name, file, ending).await)
            }
            Self::Tap { arguments } => {
                become_program("khv-net", ["tap".into()].into_iter().chain(arguments))
            }
        }
    }
}

async fn guest(name: Name, file: PathBuf, ending: &mut Ending) -> Outcome {
    let (label, mut units) = (file.display().to_string(), Units::of(&name));
    let board = Board::open()?;
    let adopted = adopt(&board, &name, &mut units).await?;
    let source: Source = Arc::new(move || read(&name, &file));
    let refuse = |problems: Vec<Error>| {
        problems.iter().for_each(complain);
        Ok(ExitCode::FAILURE)
    };
    let in_effect = adopted
        .as_ref()
        .and_then(|guest| Some(saved(guest.number())?.0));
    let config = match source().or_else(|mistakes| in_effect.ok_or(mistakes)) {
        Ok(config) => config,
        Err(mistakes) => return refuse(mistakes),
    };
    let guest = match adopted {
        Some(guest) => guest,
        None => {
            units.make_ready_for(&config).context(|| &label)?;
            let problems = config::check(&[(label, config.clone())], Some(&board), &[])?;
            if !problems.is_empty() {
                return refuse(problems);
            }
            units.begin()?;
            match board.create(&config.guest()) {
                Ok(guest) => guest,
                Err(error) => {
                    units.finish(false).await;
                    return Err(error);
                }
            }
        }
    };
    run::to_the_end(
        Supervisor::new(board, guest, config, source, units, ending)?,
        None,
    )
    .await
}

fn read(name: &Name, file: &Path) -> Result<Config, Vec<Error>> {
    let mut config = Config::read(file)?;
    if let Some(other) = config
        .spec
        .name
        .replace(name.clone())
        .filter(|it| it != name)
    {
        let error = Error::invalid(format!("{} names its guest {other}", file.display()));
        return Err(vec![error.remedy(format!(
            "remove the name, or rename the file {other}.toml"
        ))]);
    }
    config
        .arrange()
        .map(|()| config)
        .map_err(|error| vec![error])
}

/// The guest that a killed predecessor left running. One that has stopped is cleared away.
async fn adopt(board: &Board, name: &Name, units: &mut Units) -> Result<Option<Guest>> {
    match board.find(&GuestRef::Name(name.clone()))? {
        // The checks will refuse the name.
        Some(_) if !units.exist() => return Ok(None),
        Some(guest) if guest.state()?.is_active() => {
            note(format!("taking over {}", board.title(guest.number())));
            return Ok(Some(guest));
        }
        Some(guest) => drop(guest.destroy(board)?),
        None => {}
    }
    units.dismiss().await;
    units.finish(false).await;
    Ok(None)
}
