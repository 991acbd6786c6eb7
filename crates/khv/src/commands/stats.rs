//! `khv stats`.

use std::path::PathBuf;

use khv::{Backing, Board, Counters, Guest, Result, Slot, SlotState};
use khv_client::{control, paths};
use khv_units::escape;
use serde::Serialize;
use serde_json::{Value, json};

use super::output::{self, Outcome, Table, word};
use super::target::GuestOrSocket;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub totals: Counters,
    #[serde(skip_serializing_if = "Option::is_none")]
    backing: Option<Backing>,
    pub slots: Vec<SlotReport>,
}

#[derive(Serialize)]
pub struct SlotReport {
    #[serde(flatten)]
    pub slot: Slot,
    /// What the daemon says of itself.
    pub daemon: Option<control::Stats>,
    /// Why it said nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    daemon_error: Option<String>,
}

impl Report {
    pub fn of(board: &Board, guest: &Guest) -> Result<Self> {
        let (totals, slots) = (guest.counters(board)?, guest.slots()?);
        let sockets: Vec<_> = slots
            .iter()
            .map(|it| paths::control_socket(guest.number(), it.slot))
            .collect();
        let slots = slots
            .into_iter()
            .zip(control::stats_of_all(sockets.iter()))
            .map(|(slot, answer)| {
                let error = answer
                    .as_ref()
                    .err()
                    .filter(|_| slot.state != SlotState::NoDaemon);
                let daemon_error = error.map(|it| {
                    [it.message()]
                        .into_iter()
                        .chain(it.advice())
                        .collect::<Vec<_>>()
                        .join("; ")
                });
                SlotReport {
                    slot,
                    daemon: answer.ok(),
                    daemon_error,
                }
            });
        Ok(Self {
            totals,
            backing: guest.backing(),
            slots: slots.collect(),
        })
    }

    fn render(&self) -> String {
        let mut totals = Table::default();
        flatten(&mut totals, "", &json!(self.totals));
        flatten(&mut totals, "backing.", &json!(self.backing));
        let mut text = totals.render();
        for SlotReport {
            slot,
            daemon,
            daemon_error,
        } in &self.slots
        {
            let mut table = Table::default();
            table.row(&[&"  notifies", &slot.notifies]);
            table.row(&[&"  interrupts", &slot.interrupts]);
            daemon
                .iter()
                .for_each(|stats| add_daemon(&mut table, "  ", stats));
            daemon_error
                .iter()
                .for_each(|error| table.row(&[&"  error", error]));
            let identity = escape(&slot.identity, &[]);
            text += &format!(
                "\nslot {}: {} {identity} ({})\n{}",
                slot.slot,
                slot.kind,
                word(slot.state),
                table.render()
            );
        }
        text
    }
}

#[derive(clap::Args)]
pub struct Stats {
    /// The guest's number or name, or the path of a daemon's socket
    #[arg(value_name = "GUEST|SOCKET")]
    target: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Stats {
    pub fn run(self) -> Outcome {
        match (GuestOrSocket::open(&self.target)?, self.json) {
            (GuestOrSocket::Guest(board, guest), true) => {
                output::json(&Report::of(&board, &guest)?)
            }
            (GuestOrSocket::Guest(board, guest), false) => {
                output::print(Report::of(&board, &guest)?.render())
            }
            (GuestOrSocket::Socket(socket), true) => output::json(&control::stats(&socket)?),
            (GuestOrSocket::Socket(socket), false) => {
                let (stats, mut table) = (control::stats(&socket)?, Table::default());
                table.row(&[&"daemon", &stats.daemon]);
                table.row(&[&"identity", &stats.identity]);
                table.row(&[&"pid", &stats.pid]);
                add_daemon(&mut table, "", &stats);
                output::print(table.render())
            }
        }
    }
}

/// Adds the device's own figures, and those of each queue that has been used.
fn add_daemon(table: &mut Table, indent: &str, stats: &control::Stats) {
    flatten(table, indent, &stats.device);
    for queue in stats.queues.iter().filter(|queue| queue.requests != 0) {
        let mut figures = json!(queue);
        figures["queue"] = Value::Null;
        flatten(table, &format!("{indent}queue{}.", queue.queue), &figures);
    }
}

/// Adds a row for each figure in `value`, named by the path to it.
fn flatten(table: &mut Table, prefix: &str, value: &Value) {
    let members: Vec<(String, &Value)> = match value {
        Value::Object(members) => members
            .iter()
            .map(|(name, value)| (name.clone(), value))
            .collect(),
        Value::Array(members) => (0..)
            .map(|index: u32| index.to_string())
            .zip(members)
            .collect(),
        Value::Null => Vec::new(),
        Value::String(text) => return table.row(&[&prefix.trim_end_matches('.'), text]),
        figure => return table.row(&[&prefix.trim_end_matches('.'), figure]),
    };
    for (name, member) in members {
        flatten(table, &format!("{prefix}{name}."), member);
    }
}
