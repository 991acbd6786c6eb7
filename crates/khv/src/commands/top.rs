//! `khv top`.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use khv::config::parse_timeout;
use khv::{Board, Result};
use khv_client::control::QueueStats;
use khv_units::Size;

use super::harts;
use super::list::Description;
use super::output::{self, DONE, Outcome, Table, or_dash};
use super::stats::Report;

#[derive(clap::Args)]
pub struct Top {
    /// The time between two screens
    #[arg(long, short = 'd', value_name = "TIME", default_value = "1s", value_parser = parse_timeout)]
    interval: Duration,
    /// Stop after this many screens [default: at Ctrl-C]
    #[arg(long, short = 'n', value_name = "COUNT")]
    count: Option<usize>,
}

/// Turns counters into rates, by remembering each from the screen before.
#[derive(Default)]
struct Rates(HashMap<(u32, Option<u32>, &'static str), (Instant, u64)>);

impl Rates {
    /// None at first sight, and for a counter that has started again.
    fn of(&mut self, counter: (u32, Option<u32>, &'static str), value: Option<u64>) -> Option<u64> {
        let (then, before) = self.0.insert(counter, (Instant::now(), value?))?;
        Some((value?.checked_sub(before)? as f64 / then.elapsed().as_secs_f64()).round() as u64)
    }
}

impl Top {
    pub fn run(self) -> Outcome {
        let (board, mut rates) = (Board::open()?, Rates::default());
        let terminal = std::io::stdout().is_terminal();
        let clear = if terminal { "\x1b[H\x1b[2J" } else { "" };
        let first = screen(&board, &mut rates)?;
        if terminal {
            output::print(format!("{clear}{first}"))?;
        }
        for _ in 0..self.count.unwrap_or(usize::MAX) {
            std::thread::sleep(self.interval.max(Duration::from_millis(100)));
            if !output::write(format!("{clear}{}\n", screen(&board, &mut rates)?).as_bytes())? {
                break;
            }
        }
        DONE
    }
}

fn screen(board: &Board, rates: &mut Rates) -> Result<String> {
    let mut guests = Table::new(&[
        "GUEST",
        "NAME",
        "STATE",
        "HARTS",
        "ON",
        "MEMORY",
        "TRAPS/S",
        "SBI-CALLS/S",
        "DOORBELLS/S",
    ]);
    let mut devices = Table::new(&[
        "GUEST",
        "SLOT",
        "TYPE",
        "REQUESTS/S",
        "IN/S",
        "OUT/S",
        "INTERRUPTS/S",
        "DEVICE",
    ]);
    for guest in board.guests()? {
        // A guest may be destroyed at any moment.
        let (Ok(it), Ok(report)) = (Description::of(board, &guest), Report::of(board, &guest))
        else {
            continue;
        };
        let mut rate = |slot, name, value| rates.of((it.guest, slot, name), value);
        guests.row(&[
            &it.guest,
            &or_dash(it.name.as_ref()),
            &it.state(),
            &it.limits(),
            &it.running(),
            &it.memory(),
            &or_dash(rate(None, "traps", Some(report.totals.traps))),
            &or_dash(rate(None, "calls", report.totals.sbi_calls)),
            &or_dash(rate(None, "doorbells", Some(report.totals.doorbells))),
        ]);
        for device in &report.slots {
            let (slot, queues) = (&device.slot, device.daemon.as_ref().map(|it| &it.queues));
            let mut sum = |name, figure: fn(&QueueStats) -> u64| {
                let sum = queues
                    .filter(|all| !all.is_empty())
                    .map(|all| all.iter().map(figure).sum());
                rate(Some(slot.slot), name, sum)
            };
            let requests = sum("requests", |it| it.requests);
            let to_guest = sum("in", |it| it.bytes_to_guest);
            let from_guest = sum("out", |it| it.bytes_from_guest);
            devices.row(&[
                &it.guest,
                &slot.slot,
                &slot.kind,
                &or_dash(requests),
                &or_dash(to_guest.map(Size)),
                &or_dash(from_guest.map(Size)),
                &or_dash(rate(Some(slot.slot), "interrupts", Some(slot.interrupts))),
                &slot.identity,
            ]);
        }
    }
    let info = board.info()?;
    let pool = format!(
        "pool: {} free of {}\n",
        Size(info.pool_free),
        Size(info.pool_size)
    );
    Ok([
        pool,
        harts::table(board)?,
        guests.render(),
        devices.render(),
    ]
    .join("\n"))
}
