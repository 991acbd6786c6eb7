//! The daemons that put a guest's own PCI functions on its bus.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use khv_abi::traits::TRAIT_PCI;
use khv_abi::{MAX_SLOTS, ioctl::Status};
use khv_client::{Context, Error, ErrorKind, Result, Slot, SlotState, paths};
use khv_options::{FUNCTION, pci};

use super::handle::Guest;
use crate::board::Board;
use crate::board::owned::Owned;

impl Owned {
    /// The slot in which a daemon has put it on the guest's bus.
    pub(super) fn slot(&self, status: &Status) -> Option<Slot> {
        let identity = pci::identity(&self.path);
        Slot::all(status)
            .into_iter()
            .find(|it| it.identity == identity)
    }
}

impl Guest {
    /// The address of each function that belongs on the guest's bus, and a slot for it that is not
    /// `taken`. They take the last ones, so that they move no other device.
    pub(crate) fn functions(&self, board: &Board, taken: &[u32]) -> Result<Vec<(String, u32)>> {
        let (record, status) = (board.record(self.number())?, self.status()?);
        let has_bus = record.traits(board)? & TRAIT_PCI != 0;
        let mut chosen: Vec<(String, u32)> = Vec::new();
        for function in record.owned.iter().filter(|it| has_bus && it.is_function()) {
            let is_open =
                |slot: &u32| !taken.contains(slot) && chosen.iter().all(|it| it.1 != *slot);
            let is_free = |slot: &u32| is_open(slot) && status.slots[*slot as usize].held == 0;
            let own = function.slot(&status).map(|it| it.slot).filter(is_open);
            let slot = own
                .or((0..MAX_SLOTS as u32).rfind(is_free))
                .ok_or_else(|| {
                    let problem =
                        format!("it has no slot left for the PCI function {}", function.path);
                    Error::new(ErrorKind::Exhausted, problem).remedy("remove one of its devices")
                })?;
            chosen.push((function.path.clone(), slot));
        }
        Ok(chosen)
    }

    /// For a guest with no supervisor: starts those daemons that are missing. They end with the guest.
    pub(super) fn serve_functions(&self, board: &Board) -> Result<()> {
        for (address, slot) in self.functions(board, &[])? {
            if self.status()?.slots[slot as usize].held == 0 {
                (self.serve_function(&address, slot))
                    .context(|| format!("the PCI function {address}"))?;
            }
        }
        Ok(())
    }

    fn serve_function(&self, address: &str, slot: u32) -> Result<()> {
        let mut daemon = Command::new(paths::find_program(FUNCTION.program)?)
            .arg(format!("--guest={}", self.number()))
            .args([format!("--slot={slot}"), format!("--function={address}")])
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let is_ready = |it: &Slot| it.slot == slot && it.state == SlotState::Ready;
        while !self.slots()?.iter().any(is_ready) {
            if daemon.try_wait()?.is_some() {
                let mut said = String::new();
                daemon
                    .stderr
                    .iter_mut()
                    .try_for_each(|it| it.read_to_string(&mut said).map(drop))?;
                return Err(Error::new(ErrorKind::Other, said.trim()));
            }
            self.changed(Some(Duration::from_millis(5)));
        }
        std::thread::spawn(move || daemon.wait_with_output());
        Ok(())
    }
}
