//! `khv doctor`.

use std::process::ExitCode;

use khv::board::doctor::{Verdict, examine};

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
        if self.json {
            output::json(&findings)?;
        } else {
            let lines = findings.iter().map(|finding| {
                let head = format!("{:9}{:10}", output::word(finding.verdict), finding.part);
                let remedy = finding
                    .remedy
                    .as_ref()
                    .map(|it| format!("{:1$}{it}\n", "", head.len()));
                format!("{head}{}\n{}", finding.text, remedy.unwrap_or_default())
            });
            output::print(lines.collect::<String>())?;
        }
        let failed = findings
            .iter()
            .any(|finding| finding.verdict == Verdict::Failed);
        Ok(ExitCode::from(u8::from(failed)))
    }
}
