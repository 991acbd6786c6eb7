//! `khv stats`.

use khv::{Counters, Slot};
use serde::Serialize;

use super::output::{self, Table};
use super::{Outcome, Target};

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    totals: Counters,
    slots: Vec<Slot>,
}

#[derive(clap::Args)]
pub struct Stats {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Stats {
    pub fn run(self) -> Outcome {
        let (_, guest) = self.target.open()?;
        let report = Report {
            totals: guest.counters()?,
            slots: Slot::all(&guest.status()?),
        };
        if self.json {
            return output::json(&report);
        }
        let mut table = Table::default();
        table.row(&[&"traps", &report.totals.traps]);
        table.row(&[&"doorbells", &report.totals.doorbells]);
        table.row(&[&"interrupts", &report.totals.interrupts]);
        table.row(&[&"sync_accesses", &report.totals.sync_accesses]);
        output::print(table.render())
    }
}
