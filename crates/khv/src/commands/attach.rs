//! `khv attach`, which becomes the daemon `khv-attach`.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use khv::Error;
use khv_client::paths::find_program;
use khv_options::attach::Options;

use super::output::Outcome;

/// The daemon's arguments. They are this subcommand's, but that the guest needs no flag here.
pub struct Attach(Vec<OsString>);

impl Args for Attach {
    fn augment_args(command: Command) -> Command {
        let command = Options::augment_args(command).version(None);
        command.mut_arg("guest", |guest| {
            let guest = guest.long(None).index(1).value_name("GUEST");
            guest.help("The guest's number or name").help_heading(None)
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Attach {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let daemon = Options::augment_args(Command::new(""));
        let mut words = Vec::new();
        for flag in daemon.get_arguments() {
            let (id, long) = (flag.get_id().as_str(), flag.get_long().unwrap_or_default());
            let given = matches
                .get_raw(id)
                .filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine));
            words.extend(given.into_iter().flatten().map(|value| {
                match flag.get_action().takes_values() {
                    true => OsString::from_iter([OsStr::new(&format!("--{long}=")), value]),
                    false => format!("--{long}").into(),
                }
            }));
        }
        Ok(Self(words))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl Attach {
    pub fn run(self) -> Outcome {
        become_program("khv-attach", self.0)
    }
}

/// Replaces this process by another of KHV's programs, and so returns only an error.
pub fn become_program(name: &str, arguments: impl IntoIterator<Item = OsString>) -> Outcome {
    let error = std::process::Command::new(find_program(name)?)
        .args(arguments)
        .exec();
    Err(Error::from(error).context(format!("cannot run {name}")))
}
