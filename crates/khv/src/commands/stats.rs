//! `khv stats` and `khv set`, which talk to the daemons' control sockets.

use khv::cluster::Backing;
use khv::{Counters, Error, Guest, Result, Slot};
use khv_daemon::control;
use serde::Serialize;
use serde_json::Value;

use super::output::{self, Table};
use super::{DONE, Outcome, Target};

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
    /// What the daemon says of itself, or null.
    pub daemon: Value,
    /// Why it said nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    daemon_error: Option<String>,
}

impl Report {
    pub fn of(guest: &Guest) -> Result<Self> {
        let totals = guest.counters()?;
        let ask = |slot: Slot| {
            let answer = match slot.state {
                "no-daemon" => Ok(Value::Null),
                _ => control::stats(&control::slot_path(guest.number(), slot.slot)),
            };
            let daemon_error = answer
                .as_ref()
                .err()
                .map(|error| error.to_string().replace("\n  ", "; "));
            SlotReport {
                slot,
                daemon: answer.unwrap_or_default(),
                daemon_error,
            }
        };
        // All at once, so that stuck daemons cost one time-out between them.
        let slots = Slot::all(&guest.status()?);
        let slots = std::thread::scope(|scope| {
            let asking: Vec<_> = slots
                .into_iter()
                .map(|slot| scope.spawn(|| ask(slot)))
                .collect();
            asking
                .into_iter()
                .filter_map(|thread| thread.join().ok())
                .collect()
        });
        Ok(Self {
            totals,
            backing: guest.backing(),
            slots,
        })
    }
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
        let report = Report::of(&guest)?;
        if self.json {
            return output::json(&report);
        }
        let mut totals = Table::default();
        flatten(&mut totals, "", &serde_json::json!(report.totals));
        flatten(&mut totals, "backing.", &serde_json::json!(report.backing));
        let mut text = totals.render();
        for SlotReport {
            slot,
            daemon,
            daemon_error,
        } in &report.slots
        {
            let mut table = Table::default();
            table.row(&[&"  notifies", &slot.notifies]);
            table.row(&[&"  interrupts", &slot.interrupts]);
            flatten(&mut table, "  ", &daemon["device"]);
            let queues = daemon["queues"].as_array().into_iter().flatten();
            for queue in queues.filter(|queue| queue["requests"] != 0) {
                let mut figures = queue.clone();
                figures["queue"] = Value::Null;
                flatten(&mut table, &format!("  queue{}.", queue["queue"]), &figures);
            }
            daemon_error
                .iter()
                .for_each(|error| table.row(&[&"  error", error]));
            let title = format!(
                "slot {}: {} {} ({})",
                slot.slot, slot.kind, slot.identity, slot.state
            );
            text += &format!("\n{}\n{}", output::visible(&title, &[]), table.render());
        }
        output::print(text)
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

#[derive(clap::Args)]
pub struct Set {
    #[command(flatten)]
    target: Target,
    /// The device's slot, or its type (block, net ...) if the guest has only one such
    device: String,
    /// Such as size=2G or bps=50M; without any, the device's settings are listed
    #[arg(value_name = "NAME=VALUE", value_parser = parse_setting)]
    settings: Vec<(String, String)>,
}

fn parse_setting(text: &str) -> Result<(String, String)> {
    let (name, value) = text
        .split_once('=')
        .ok_or(Error::new("write a setting as NAME=VALUE"))?;
    Ok((name.replace('_', "-"), value.into()))
}

impl Set {
    pub fn run(self) -> Outcome {
        let (_, guest) = self.target.open()?;
        let slots = Slot::all(&guest.status()?);
        let wanted = if self.device == "disk" {
            "block"
        } else {
            &self.device
        };
        let fits = |slot: &&Slot| {
            wanted
                .parse()
                .map_or(slot.kind == wanted, |number: u32| slot.slot == number)
        };
        let slot = match slots.iter().filter(fits).collect::<Vec<_>>()[..] {
            [slot] => slot.slot,
            ref others => {
                let how_many = if others.is_empty() {
                    "no"
                } else {
                    "more than one"
                };
                return Err(Error::new(format!(
                    "guest {} has {how_many} device {wanted:?}",
                    guest.number()
                ))
                .remedy(format!("name a slot from `khv show {}`", guest.number())));
            }
        };
        let path = control::slot_path(guest.number(), slot);
        if self.settings.is_empty() {
            let stats = control::stats(&path).map_err(Error::new)?;
            let names = stats["settings"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str);
            return output::print(
                names
                    .map(|name| output::visible(name, &[]) + "\n")
                    .collect::<String>(),
            );
        }
        let settings: Vec<_> = self
            .settings
            .iter()
            .map(|(name, value)| (&name[..], &value[..]))
            .collect();
        control::set(&path, &settings).map_err(Error::new)?;
        DONE
    }
}
