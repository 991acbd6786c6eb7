//! Taking a device out of a guest.

use std::io;
use std::mem::offset_of;
use std::time::Duration;

use khv_abi::ioctl::MAP_SLOTS;
use khv_abi::pages::{SLOT_SIZE, SlotPage};
use khv_client::{Context, Error, ErrorKind, Result, Slot, SlotKind, sys};
use nix::poll::PollFlags;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::reach::reach;
use crate::board::Board;
use crate::boot::Memory;
use crate::guest::Guest;
use crate::supervise::release;

/// A daemon gives up on its I/O well within this.
const PATIENCE: Duration = Duration::from_secs(30);
/// Of what the guest says, only this much is kept.
const SAID: usize = 1000;

/// Has the guest let go of a device, unless `force` is given, then ends its daemon and empties its slot.
pub fn detach(board: &Board, guest: &Guest, slot: &Slot, force: bool) -> Result<()> {
    if guest.state()?.is_active() {
        check_kind(slot, force)?;
        if !force {
            ask_guest(board, guest, slot.slot)?;
        }
    }
    release(guest.number(), slot.slot)?;
    // Whatever holds it now was started by hand.
    let holder = guest.slots()?.into_iter().find(|it| it.slot == slot.slot);
    if let Some((pid, process)) = holder
        .and_then(|it| it.pid)
        .and_then(|it| Some((it, sys::pidfd(it)?)))
    {
        kill(Pid::from_raw(pid as i32), Signal::SIGTERM).doing("end its daemon")?;
        sys::poll_one(&process, PollFlags::POLLIN, Some(PATIENCE));
    }
    // The module empties a slot whose holder leaves no device in it.
    let node = guest.reopen()?;
    node.attach(Some(slot.slot), &slot.identity)?;
    let _pinned = node.pin()?;
    let offset = MAP_SLOTS + u64::from(slot.slot) * SLOT_SIZE;
    Memory::writable_at(node.file(), offset, SLOT_SIZE)?.set_word(offset_of!(SlotPage, kind), 0);
    Ok(())
}

fn check_kind(slot: &Slot, force: bool) -> Result<()> {
    let (problem, remedy) = match slot.kind {
        SlotKind::Function => ("the guest owns that PCI function", "destroy the guest"),
        SlotKind::Uart => (
            "a UART is part of the guest's device tree",
            "stop the guest first",
        ),
        _ if slot.is_vsock() && !force => {
            ("the guest is asked through that very device", "add --force")
        }
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::Unsupported, problem).remedy(remedy))
}

fn ask_guest(board: &Board, guest: &Guest, slot: u32) -> Result<()> {
    let agent = reach(board, guest).map_err(|error| {
        let remedy = format!(
            "{}; or remove the device in the guest, and add --force",
            error.advice().unwrap_or_default()
        );
        error.context("cannot ask the guest").remedy(remedy)
    })?;
    let place = guest.describe_machine(board, |machine| machine.name_in_guest(slot))?;
    let (command, mut said) = (
        ["khv-rescan", "--remove", &place].map(Into::into),
        [0; SAID],
    );
    let status = agent.run(&command, io::empty(), io::sink(), &mut said[..]);
    let said = String::from_utf8_lossy(&said);
    match (status, said.trim_end_matches(['\0', '\n'])) {
        (Ok(0), _) => Ok(()),
        (Err(error), "") => Err(error),
        (_, said) => Err(Error::new(
            ErrorKind::Busy,
            format!("the guest keeps it: {}", khv_units::escape(said, &[])),
        )
        .remedy("stop using it there, or add --force and lose what the guest has not written yet")),
    }
}
