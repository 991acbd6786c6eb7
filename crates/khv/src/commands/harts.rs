//! `khv harts`.

use khv::{Board, Result};

use super::output::{self, DONE, Outcome, Table, or_dash, word};

pub fn table(board: &Board) -> Result<String> {
    let mut table = Table::new(&["HART", "CPU", "PLACE"]);
    for hart in board.harts()? {
        let place = match (hart.guest, hart.reserved_for) {
            (Some(guest), None) => format!("runs {}, borrowed", board.title(guest)),
            (Some(guest), Some(_)) => format!("runs {}", board.title(guest)),
            (None, Some(guest)) => format!("reserved for {}", board.title(guest)),
            (None, None) => word(hart.place),
        };
        table.row(&[&hart.hart, &or_dash(hart.cpu), &place]);
    }
    Ok(table.render())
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
            (true, _) => output::json(&board.harts()?),
            (false, None) => output::print(table(&board)?),
            (false, Some(_)) => DONE,
        }
    }
}
