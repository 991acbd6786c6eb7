//! Whether a guest gets its harts' interrupt files, or a PLIC.

use std::mem::offset_of;

use khv_abi::FEATURE_IMSIC;
use khv_abi::ioctl::{AddFiles, Status};
use khv_abi::pages::GuestPage;
use khv_client::{Error, ErrorKind, Result};

use super::handle::Guest;
use super::record::Record;
use super::spec::Spec;
use crate::board::Board;
use crate::board::files::Imsics;
use crate::boot::image::Loaded;
use crate::boot::{Interrupts, Profile};

/// What a kernel names if it has drivers for both.
const DRIVERS: [&str; 2] = ["riscv,imsics\0", "riscv,aplic\0"];
const NO_DRIVER: &str = "its kernel is not a Linux with drivers for IMSICs";

/// The board's IMSICs, or why this guest cannot have its files whatever it runs.
fn imsics_for(board: &Board, spec: &Spec) -> Result<Imsics, &'static str> {
    let imsics = Imsics::find().ok_or("the board has no IMSICs")?;
    let is_vm = spec.cluster.is_some();
    let obstacles = [
        (
            !board.has(FEATURE_IMSIC),
            "the firmware or the module is without IMSICs",
        ),
        (
            spec.sealed,
            "it is sealed, and the root can write to every interrupt file",
        ),
        (
            spec.boot.machine == Profile::Virt,
            "the machine virt has a PLIC",
        ),
        (
            is_vm && !imsics.have_guest_files(),
            "the board's harts have no guest interrupt files",
        ),
        (
            !is_vm && spec.hart_ids == 0,
            "its harts are not pinned with hart_ids",
        ),
        (
            spec.max_harts.is_some_and(|it| it > spec.harts),
            "it can borrow harts, up to max_harts",
        ),
    ];
    obstacles
        .into_iter()
        .find(|it| it.0)
        .map_or(Ok(imsics), |it| Err(it.1))
}

/// Refuses a guest that asks for interrupt files, if it cannot have them.
pub(crate) fn check_interrupts(board: &Board, spec: &Spec) -> Result<()> {
    match spec.boot.interrupts {
        Interrupts::Imsic => imsics_for(board, spec).map(drop).map_err(refusal),
        _ => Ok(()),
    }
}

fn refusal(reason: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("it cannot have interrupt files: {reason}"),
    )
    .remedy("leave `interrupts` out, so that it gets a PLIC (docs/pci.md)")
}

impl Guest {
    /// Gives a new guest its files if it can have them and use them, and else notes why not.
    pub(super) fn choose_interrupts(
        &self,
        board: &Board,
        spec: &Spec,
        record: &mut Record,
    ) -> Result<()> {
        let (wish, status) = (spec.boot.interrupts, self.status()?);
        let mut try_files = || {
            let imsics = imsics_for(board, spec).map_err(Error::invalid)?;
            if let Some(loaded) = record.loaded.as_mut().filter(|_| wish == Interrupts::Auto) {
                self.look_for_drivers(&status, loaded)?;
                if !loaded.knows_files {
                    return Err(Error::invalid(NO_DRIVER));
                }
            }
            board.ask(AddFiles {
                guest: self.number(),
                ..Default::default()
            })?;
            let page = self.page()?;
            let address = |hart| page.word(offset_of!(GuestPage, files) + 8 * hart);
            let addresses = (0..status.max_harts as usize).map(address).collect();
            Ok(imsics.describe(addresses, status.cluster != 0))
        };
        match (wish != Interrupts::Plic).then(&mut try_files) {
            None => {}
            Some(Ok(files)) => record.files = Some(files),
            Some(Err(error)) if wish == Interrupts::Auto => {
                record.plic_because = Some(error.message())
            }
            Some(Err(error)) => return Err(refusal(error.message())),
        }
        Ok(())
    }

    pub(super) fn look_for_drivers(&self, status: &Status, loaded: &mut Loaded) -> Result<()> {
        loaded.knows_files =
            loaded.linux && loaded.kernel_has(self.file(), status.memory_base, DRIVERS)?;
        Ok(())
    }
}

impl Record {
    /// Why the guest has a PLIC, unless it uses its harts' interrupt files.
    pub fn plic_reason(&self) -> Option<&str> {
        let knows_files = self.loaded.as_ref().is_some_and(|it| it.knows_files);
        match (&self.files, self.boot.interrupts) {
            (_, Interrupts::Plic) => Some("it asks for one"),
            (None, _) => Some(
                self.plic_because
                    .as_deref()
                    .unwrap_or("an older khv created it"),
            ),
            (Some(_), Interrupts::Auto) if !knows_files => Some(NO_DRIVER),
            (Some(_), _) => None,
        }
    }
}
