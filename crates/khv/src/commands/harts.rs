//! `khv harts`.

use khv::{Board, Result};
use khv_abi::sbi::{HART_GUEST, HART_PARKED, HART_ROOT};
use serde::Serialize;

use super::output::{self, Table, or_dash};
use super::{DONE, Outcome};

#[derive(Serialize)]
pub struct Hart {
    hart: u32,
    /// `root`, `spare`, `reserved`, `guest` or `unusable`.
    place: &'static str,
    /// The guest that it runs.
    guest: Option<u32>,
    reserved_for: Option<u32>,
    /// The root's CPU number for it.
    cpu: Option<u32>,
}

impl Hart {
    pub fn all(board: &Board) -> Result<Vec<Self>> {
        let number = |guest| (guest != 0).then_some(guest);
        let harts = board.harts()?.into_iter().map(|(hart, info)| Self {
            hart,
            place: match info.place {
                HART_ROOT => "root",
                HART_PARKED if info.reserved_for == 0 => "spare",
                HART_PARKED => "reserved",
                HART_GUEST => "guest",
                _ => "unusable",
            },
            guest: number(info.runs),
            reserved_for: number(info.reserved_for),
            cpu: info.cpu.try_into().ok(),
        });
        Ok(harts.collect())
    }

    pub fn table(board: &Board) -> Result<String> {
        let mut table = Table::new(&["HART", "CPU", "PLACE"]);
        for hart in Self::all(board)? {
            let place = match (hart.guest, hart.reserved_for) {
                (Some(guest), None) => format!("runs {}, borrowed", board.title(guest)),
                (Some(guest), Some(_)) => format!("runs {}", board.title(guest)),
                (None, Some(guest)) => format!("reserved for {}", board.title(guest)),
                (None, None) => hart.place.into(),
            };
            table.row(&[&hart.hart, &or_dash(hart.cpu), &place]);
        }
        Ok(table.render())
    }
}

#[derive(clap::Args)]
pub struct Harts {
    /// Move harts between the root and the pool until this many are spare
    #[arg(long, value_name = "COUNT")]
    pool: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Harts {
    pub fn run(self) -> Outcome {
        let board = Board::open()?;
        self.pool.map(|spare| board.set_pool(spare)).transpose()?;
        match (self.json, self.pool) {
            (true, _) => output::json(&Hart::all(&board)?),
            (false, None) => output::print(Hart::table(&board)?),
            (false, Some(_)) => DONE,
        }
    }
}
