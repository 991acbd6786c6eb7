//! `khv reload`.

use khv::{Context, supervise};
use khv_units::escape;

use super::output::{self, Outcome};
use super::target::Target;

#[derive(clap::Args)]
pub struct Reload {
    #[command(flatten)]
    target: Target,
}

impl Reload {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        let title = board.title(guest.number());
        let report =
            supervise::reload(guest.number()).context(|| format!("cannot reload {title}"))?;
        if !report.problems.is_empty() {
            let status = output::report(&report.problems);
            output::note(format!("{title} keeps the settings that it had"));
            return status;
        }
        let applied = report.applied.iter().map(|it| ("applied", it));
        let changes = applied.chain(
            report
                .waiting
                .iter()
                .map(|it| ("waits for the next boot", it)),
        );
        let text: String = changes
            .map(|(fate, change)| format!("{fate}: {}\n", escape(change, &[])))
            .collect();
        output::print(if text.is_empty() {
            "nothing has changed\n"
        } else {
            &text
        })
    }
}
