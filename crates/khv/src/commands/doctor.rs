//! `khv doctor`.

use std::process::ExitCode;

use khv::doctor::{Verdict, examine};

use super::{Outcome, output};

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
                let indent = format!("\n{}", " ".repeat(head.len()));
                format!("{head}{}\n", finding.text.replace("\n  ", &indent))
            });
            output::print(lines.collect::<String>())?;
        }
        let failed = findings
            .iter()
            .any(|finding| finding.verdict == Verdict::Failed);
        Ok(ExitCode::from(u8::from(failed)))
    }
}
