//! Parses the command line of each of KHV's programs.
//!
//! `PROGRAM --write-manuals DIR` writes man pages and shell completions, from the program's own
//! flags. `DIR` is laid out like `/usr/share`, so it can be that or `~/.local/share`.

use std::io::{self, Write};
use std::path::Path;
use std::{env, fs, process};

use clap::error::{ContextKind, ContextValue};
use clap::{Command, Parser};
use clap_complete::Shell;
use khv_client::Error;

const FLAG: &str = "--write-manuals";

/// Like [`Parser::parse`], but it knows `--write-manuals`, and quotes a wrong argument as text.
pub fn parse<P: Parser>() -> P {
    write_if_asked(P::command);
    P::try_parse().unwrap_or_else(|mut error| {
        if !error.use_stderr() {
            error.exit();
        }
        // The message has lines of its own, and an argument must add none.
        for part in [
            ContextKind::InvalidArg,
            ContextKind::InvalidValue,
            ContextKind::InvalidSubcommand,
        ] {
            if let Some(ContextValue::String(text)) = error.get(part) {
                error.insert(part, ContextValue::String(khv_units::escape(text, &[])));
            }
        }
        let text = khv_units::escape(&error.render().to_string(), &['\n']);
        let _ = match text.strip_prefix("error: ") {
            Some(text) => write!(io::stderr(), "{}: {text}", P::command().get_name()),
            None => write!(io::stderr(), "{text}"),
        };
        process::exit(2)
    })
}

/// If the command line asks for the manuals of `command`, writes them and exits.
fn write_if_asked(command: impl FnOnce() -> Command) {
    let mut arguments = env::args_os().skip(1);
    if arguments.next().is_none_or(|first| first != FLAG) {
        return;
    }
    let command = command();
    let name = command.get_name().to_owned();
    let (status, complaint) = match (arguments.next(), arguments.next()) {
        (Some(folder), None) => match write(command, folder.as_ref()) {
            Ok(()) => process::exit(0),
            Err(error) => (
                1,
                Error::from(error)
                    .context(format!("cannot write into {folder:?}"))
                    .remedy("choose another folder"),
            ),
        },
        _ => (
            2,
            Error::invalid(format!("{FLAG} takes one folder")).remedy("such as ~/.local/share"),
        ),
    };
    let _ = writeln!(io::stderr(), "{name}: {complaint}");
    process::exit(status)
}

fn write(mut command: Command, share: &Path) -> io::Result<()> {
    let name = command.get_name().to_owned();
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(command.clone(), pages)?;

    for (shell, folder, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/site-functions", format!("_{name}")),
        (
            Shell::Fish,
            "fish/vendor_completions.d",
            format!("{name}.fish"),
        ),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        fs::create_dir_all(share.join(folder))?;
        fs::write(share.join(folder).join(file), script)?;
    }
    Ok(())
}
