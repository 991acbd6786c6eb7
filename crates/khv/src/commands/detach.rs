//! `khv detach`.

use khv::Context;

use super::output::{DONE, Outcome};
use super::target::{Target, find_slot};

#[derive(clap::Args)]
#[command(
    after_help = "A guest that runs needs the package khv-guest-tools, or to be the sample guest."
)]
pub struct Detach {
    #[command(flatten)]
    target: Target,
    /// Its slot, or its type (block, net ...) if the guest has only one such
    device: String,
    /// Do not ask the guest, which loses what it has not written to the device yet
    #[arg(long)]
    force: bool,
}

impl Detach {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        let slot = find_slot(&guest, &self.device)?;
        khv::agent::detach(&board, &guest, &slot, self.force).context(|| {
            format!(
                "cannot detach slot {} of {}",
                slot.slot,
                board.title(guest.number())
            )
        })?;
        DONE
    }
}
