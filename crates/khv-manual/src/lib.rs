//! `PROGRAM --write-manuals DIR`: man pages and shell completions, from the program's own flags.
//!
//! `DIR` is laid out like `/usr/share`, so it can be that or `~/.local/share`.

use std::io::{self, Write};
use std::path::Path;
use std::{env, fs, process};

use clap::Command;
use clap_complete::Shell;

const FLAG: &str = "--write-manuals";

/// If the command line asks for the manuals of `command`, writes them and exits.
pub fn write_if_asked(command: impl FnOnce() -> Command) {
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
                format!("cannot write into {folder:?}: {error}\n  choose another folder"),
            ),
        },
        _ => (
            2,
            format!("{FLAG} takes one folder\n  such as ~/.local/share"),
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
