//! `khv channel`.

use khv::board::channels::parse_channel_size;
use khv::{Board, Name};
use khv_units::{Size, parse_size};

use super::output::{self, DONE, Outcome, Table, or_dash};

#[derive(clap::Subcommand)]
pub enum Channel {
    /// Set zeroed memory of the pool aside, which guests can then share with --channel
    Create {
        name: Name,
        /// A multiple of 4 KiB. A power of two takes the fewest PMP entries
        #[arg(long, value_name = "SIZE", value_parser = parse_channel_size)]
        size: u64,
        /// The physical address at which it starts [default: anywhere in the pool]
        #[arg(long, value_name = "ADDRESS", value_parser = parse_size)]
        base: Option<u64>,
    },
    /// Zero a channel that no guest is a member of, and return its memory to the pool
    Destroy { name: Name },
    /// List the channels and their members
    #[command(visible_alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

impl Channel {
    pub fn run(self) -> Outcome {
        let board = Board::open()?;
        match self {
            Self::Create { name, size, base } => board.create_channel(&name, size, base).and(DONE),
            Self::Destroy { name } => board.destroy_channel(&name).and(DONE),
            Self::List { json: true } => output::json(&board.channels()?),
            Self::List { json: false } => list(&board),
        }
    }
}

fn list(board: &Board) -> Outcome {
    let mut table = Table::new(&["CHANNEL", "SIZE", "BASE", "GUESTS"]);
    for channel in board.channels()? {
        let members = channel
            .members
            .iter()
            .map(|it| format!("{}{}", it.guest, if it.read_only { ":ro" } else { "" }));
        table.row(&[
            &channel.name,
            &Size(channel.size),
            &format!("{:#x}", channel.base),
            &or_dash(members.reduce(|all, next| all + "," + &next)),
        ]);
    }
    output::print(table.render())
}
