//! `khv digest`.

use std::path::PathBuf;

use khv::Board;
use khv::config::{Config, GuestOptions};
use khv_abi::MAX_SLOTS;
use khv_options::within;

use super::output::{self, Outcome, report};

#[derive(clap::Args)]
pub struct Digest {
    /// The guest's file, for `khv run` or systemd. Without one, give the options of `khv create`
    #[arg(required_unless_present = "kernel")]
    file: Option<PathBuf>,
    #[command(flatten)]
    options: GuestOptions,
    /// Without a file: the slot in which the guest will have a UART when it starts
    #[arg(long, value_name = "N", conflicts_with = "file", value_parser = within(0..=MAX_SLOTS as u32 - 1))]
    uart_slot: Option<u32>,
}

impl Digest {
    pub fn run(self) -> Outcome {
        let (spec, uart) = match self.file.as_deref().map(Config::read) {
            Some(Err(mistakes)) => return report(&mistakes),
            Some(Ok(mut config)) => {
                self.options.apply(&mut config.spec);
                (config.guest(), config.uart())
            }
            None => (self.options.spec(), self.uart_slot),
        };
        output::print(Board::open()?.digest(&spec, uart)? + "\n")
    }
}
