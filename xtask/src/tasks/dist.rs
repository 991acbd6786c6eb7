//! `cargo xtask dist`: the Debian packages and the tarballs.

use std::path::{PathBuf, absolute};

use anyhow::{Context, Result, bail, ensure};
use lexopt::{Arg, Parser, ValueExt};

use crate::dist::{Architecture, Dist};
use crate::workspace::Workspace;

/// Builds them, and prints their paths.
pub fn main(mut args: Parser) -> Result<()> {
    let mut dist = Dist::default();
    let mut out: Option<PathBuf> = None;
    while let Some(arg) = args.next()? {
        match arg {
            Arg::Long("arch") => {
                dist.architectures = vec![match args.value()?.string()?.as_str() {
                    "riscv64" => Architecture::Riscv64,
                    "amd64" | "x86_64" => Architecture::Amd64,
                    other => bail!("--arch takes riscv64 or amd64, not {other:?}"),
                }]
            }
            Arg::Long("opensbi-src") => dist.opensbi = Some(absolute(args.value()?)?),
            Arg::Long("kernel-headers") => dist.kernel_headers = Some(absolute(args.value()?)?),
            Arg::Long("revision") => dist.revision = args.value()?.parse().context("--revision")?,
            Arg::Long("out") => out = Some(absolute(args.value()?)?),
            _ => return Err(arg.unexpected().into()),
        }
    }
    ensure!(
        dist.architectures.contains(&Architecture::Riscv64)
            || (dist.opensbi.is_none() && dist.kernel_headers.is_none()),
        "firmware and module are built only for riscv64; leave out --arch"
    );
    let out = match out {
        Some(out) => out,
        None => Workspace::load()?.work("dist"),
    };
    for file in dist.build(&out)? {
        println!("{}", file.display());
    }
    Ok(())
}
