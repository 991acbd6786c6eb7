//! `khv check`.

use std::path::PathBuf;

use khv::Board;
use khv::board::harts;
use khv::config::{self, Config};
use khv_units::{Size, escape};
use serde_json::{Value, json};

use super::output::{self, Outcome, report};

#[derive(clap::Args)]
pub struct Check {
    /// Guests' files, checked as if all were to run at once
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print how each file was understood, as JSON
    #[arg(long)]
    json: bool,
    /// Leave out what the board has free now, and what runs on it
    #[arg(long)]
    no_board: bool,
}

impl Check {
    pub fn run(self) -> Outcome {
        let (mut guests, mut problems) = (Vec::new(), Vec::new());
        for file in &self.files {
            match Config::read(file) {
                Ok(config) => guests.push((file.display().to_string(), config)),
                Err(mistakes) => problems.extend(mistakes),
            }
        }
        let board = match (!self.no_board).then(Board::open).transpose() {
            Ok(board) => board,
            // Files are often written on another machine than the one that runs them.
            Err(_) if !cfg!(target_arch = "riscv64") => None,
            Err(error) => {
                problems.push(error);
                None
            }
        };
        // A guest is no rival of its own file.
        let running = board
            .iter()
            .flat_map(|board| guests.iter().map(|(_, it)| it.running(board).transpose()));
        let own = running.flatten().collect::<khv::Result<Vec<_>>>()?;
        problems.extend(config::check(&guests, board.as_ref(), &own)?);
        if !problems.is_empty() {
            return report(&problems);
        }
        if self.json {
            return output::json(
                &guests
                    .iter()
                    .map(|(_, config)| describe(config))
                    .collect::<Vec<_>>(),
            );
        }
        let scope = if board.is_some() {
            ""
        } else {
            " (not checked against a board)"
        };
        let lines = guests.iter().map(|(file, Config { spec, devices, .. })| {
            let devices: String = devices
                .iter()
                .map(|device| match device.changed_serial() {
                    Some(serial) => format!(", disk with the serial {serial:?}"),
                    None => format!(", {}", device.kind.table),
                })
                .collect();
            format!(
                "{}: ok{scope}: {}, {}{devices}\n",
                escape(file, &[]),
                harts::count(spec.harts),
                Size(spec.memory)
            )
        });
        output::print(lines.collect::<String>())
    }
}

fn describe(config: &Config) -> Value {
    let mut guest = serde_json::to_value(config).unwrap_or_default();
    guest["hart_ids"] = harts::ids(config.spec.hart_ids).collect();
    let devices = config.devices.iter();
    guest["devices"] = devices
        .map(|it| json!({ "slot": it.slot, "kind": it.kind.table, "command": it.command("GUEST") }))
        .collect();
    guest
}
