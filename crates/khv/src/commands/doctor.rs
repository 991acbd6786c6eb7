//! `khv doctor` and `khv selftest`.

use std::path::PathBuf;
use std::process::ExitCode;

use khv::board::doctor::{Finding, Verdict, examine};
use khv::bringup::selftest;

use super::output::{self, Outcome};

#[derive(clap::Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self) -> Outcome {
        let findings = examine();
        if !self.json {
            output::print(findings.iter().map(lines).collect::<String>())?;
        }
        conclude(&findings, self.json)
    }
}

#[derive(clap::Args)]
pub struct Selftest {
    /// A folder on the storage that guests will use, for a disk image of 1 MiB
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Selftest {
    pub fn run(self) -> Outcome {
        let mut findings = Vec::new();
        selftest::run(&self.dir, |finding| {
            // At once, so that a board that hangs has shown how far it got.
            if !self.json {
                let _ = output::print(lines(&finding));
            }
            findings.push(finding);
        })?;
        conclude(&findings, self.json)
    }
}

fn lines(finding: &Finding) -> String {
    let head = format!("{:9}{:10}", output::word(finding.verdict), finding.part);
    let remedy = (finding.remedy.as_ref()).map(|it| format!("{:1$}{it}\n", "", head.len()));
    format!("{head}{}\n{}", finding.text, remedy.unwrap_or_default())
}

fn conclude(findings: &[Finding], json: bool) -> Outcome {
    if json {
        output::json(&findings)?;
    }
    let failed = findings.iter().any(|it| it.verdict == Verdict::Failed);
    Ok(ExitCode::from(u8::from(failed)))
}
