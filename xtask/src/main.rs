//! `cargo xtask`: picks the task.

use std::process::ExitCode;

use anyhow::{Result, bail};
use lexopt::{Arg, Parser, ValueExt};
use xtask::tasks;

const USAGE: &str = "\
Usage: cargo xtask TASK

Each task first installs and builds what it needs. See docs/development.md.

  run [BOARD]          Boot the emulated board and a guest, and open the guest's shell
  exec [BOARD] SCRIPT  Run a shell script in the board's root, and exit with its status.
                       SCRIPT is a file, the script itself, or - for standard input
      --copy FILE      Copy a file or folder into its working folder first (repeatable)
  test [FILTER]        Lint, and run the tests; or run only one test file, the tests
                       whose names hold FILTER, or `firmware`
      --all            Also run the slow tests that have passed with the same inputs
  lint                 Check formatting, warnings, dependencies and licences
  fuzz [NAME]          Run a fuzz target, or each in turn
      --seconds N      For how long each runs (600)
  soak [NAME]          Run the long tests
  bench [NAME]         Run the benchmarks
      --quick          Scale `paper` down from hours to about ten minutes
  dist                 Build the Debian packages and the tarballs (docs/install.md)
      --arch NAME           Only for riscv64, or only for amd64
      --opensbi-src DIR     Another OpenSBI tree
      --kernel-headers DIR  The headers of another kernel, to build the module for
      --revision N          The packages' Debian revision (1)
      --out DIR             Where to put them (target/khv/dist)

BOARD:
  --harts N            Harts (4)
  --memory SIZE        Memory (2G). Guests get half, or all but 1G if that is more
  --cpu MODEL          QEMU's CPU, such as sifive-u54 or rv64,h=false (rv64)
  --interrupts KIND    aplic, imsic or plic; or sifive-u for that machine (aplic)
  --package NAME       Add a Debian package to the root (repeatable)
  --opensbi-src DIR    Build the firmware from another OpenSBI tree
";

/// Tells our own failure from that of a script, as `env` and `timeout` do.
const FAILED: u8 = 125;

fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        FAILED
    }))
}

fn dispatch() -> Result<u8> {
    let mut args = Parser::from_env();
    let help = std::env::args_os().any(|arg| arg == "--help" || arg == "-h");
    let task = if help { None } else { word(&mut args)? };
    match task.as_deref().unwrap_or("help") {
        "run" => return tasks::run::main(args),
        "exec" => return tasks::exec::main(args),
        "fuzz" => tasks::fuzz::main(args)?,
        "test" => {
            let (filter, all) = word_and_flag(args, "all")?;
            tasks::test::main(filter.as_deref(), all)?;
        }
        "lint" => end(args).and_then(|()| tasks::lint::main())?,
        "soak" => tasks::soak::main(last_word(args)?.as_deref())?,
        "bench" => {
            let (name, quick) = word_and_flag(args, "quick")?;
            tasks::bench::main(name.as_deref(), quick)?;
        }
        "dist" => tasks::dist::main(args)?,
        "help" => print!("{USAGE}"),
        other => bail!("there is no task {other:?}\n\n{USAGE}"),
    }
    Ok(0)
}

/// A task's one word, if it has one, and whether `--flag` is there.
fn word_and_flag(mut args: Parser, flag: &str) -> Result<(Option<String>, bool)> {
    let (mut name, mut set) = (None, false);
    while let Some(arg) = args.next()? {
        match arg {
            Arg::Long(option) if option == flag => set = true,
            Arg::Value(word) if name.is_none() => name = Some(word.string()?),
            other => return Err(other.unexpected().into()),
        }
    }
    Ok((name, set))
}

fn word(args: &mut Parser) -> Result<Option<String>> {
    match args.next()? {
        Some(Arg::Value(word)) => Ok(Some(word.string()?)),
        Some(option) => Err(option.unexpected().into()),
        None => Ok(None),
    }
}

fn last_word(mut args: Parser) -> Result<Option<String>> {
    let word = word(&mut args)?;
    end(args).map(|()| word)
}

fn end(mut args: Parser) -> Result<()> {
    args.next()?
        .map_or(Ok(()), |extra| Err(extra.unexpected().into()))
}
