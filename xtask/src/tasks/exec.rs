//! `cargo xtask exec`: runs a shell script in the root of a fresh board.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use lexopt::{Arg, Parser, ValueExt};

use crate::board::Config;
use crate::files;

/// Returns the script's exit status.
pub fn main(mut args: Parser) -> Result<u8> {
    let mut config = Config::default();
    let (mut script, mut copies) = (None, Vec::new());
    while let Some(arg) = args.next()? {
        match arg {
            Arg::Long("copy") => copies.push(PathBuf::from(args.value()?)),
            Arg::Long(option) => {
                super::board_option(&mut config, &String::from(option), &mut args)?
            }
            Arg::Value(value) if script.is_none() => script = Some(value.string()?),
            _ => return Err(arg.unexpected().into()),
        }
    }
    let script =
        load(&script.context("exec needs a script: a file, its text, or - for standard input")?)?;
    for path in &copies {
        ensure!(
            path.exists(),
            "cannot copy {}: there is no such file",
            path.display()
        );
    }

    let mut machine = config.boot()?;
    for path in &copies {
        machine.copy_in(path)?;
    }
    machine.run(&script, &[], None, super::print)
}

/// The text of the script that the argument names, or is.
fn load(argument: &str) -> Result<String> {
    let path = Path::new(argument);
    let text = if argument == "-" {
        io::read_to_string(io::stdin())?
    } else if path.exists() && !path.is_dir() {
        String::from_utf8(files::read(path)?)
            .with_context(|| format!("{argument} is not UTF-8 text"))?
    } else {
        let file_name = argument.ends_with(".sh") && !argument.contains(char::is_whitespace);
        ensure!(
            !file_name,
            "cannot run {argument}: there is no such file (to run a copied one, say `sh {argument}`)"
        );
        argument.to_owned()
    };
    // The shell would take a byte order mark or a carriage return for part of a word.
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}
