//! Connecting to a guest's agent, and saying why that cannot be done.

use std::time::{Duration, Instant};

use khv_abi::MAX_SLOTS;
use khv_client::{Error, ErrorKind, Result, Slot, State, paths};
use khv_exec::{Agent, PORT};

use crate::board::Board;
use crate::guest::Guest;

/// Long enough for an agent to find a device that has just been attached, and to load its driver.
const PATIENCE: Duration = Duration::from_secs(5);
/// Between two calls that the guest refuses.
pub(super) const PAUSE: Duration = Duration::from_millis(250);

pub(super) const INSTALL: &str = "install khv-guest-tools in the guest (docs/guest-package.md)";

/// Connects to the agent of a guest that runs.
pub fn reach(board: &Board, guest: &Guest) -> Result<Agent> {
    let (number, mut began) = (guest.number(), None);
    loop {
        let state = guest.state()?;
        if !state.is_active() {
            return Err(Error::new(ErrorKind::State, format!("it {state}"))
                .remedy(format!("start it, and `khv wait --ready {number}`")));
        }
        check_device(board, guest)?;
        let left = PATIENCE.saturating_sub(began.get_or_insert_with(Instant::now).elapsed());
        if left.is_zero() {
            return Err(no_answer(guest));
        }
        match Agent::call(&paths::privileged_vsock(number), PORT, left)? {
            Some(agent) => return Ok(agent),
            None => std::thread::sleep(PAUSE),
        }
    }
}

fn no_answer(guest: &Guest) -> Error {
    let (number, slots) = (guest.number(), guest.slots().unwrap_or_default());
    match slots.iter().any(|it| it.is_vsock() && it.pid.is_some()) {
        true => Error::new(ErrorKind::TimedOut, "no agent answers").remedy(format!(
            "if it is still booting, `khv wait --ready {number}`; otherwise {INSTALL}"
        )),
        false => Error::new(ErrorKind::NotFound, "its vsock device has no daemon").remedy(format!(
            "start khv-vsock as before, or run `khv-vsock --guest {number} &`"
        )),
    }
}

/// Refuses a running guest that has no way to its agent.
pub(super) fn check_device(board: &Board, guest: &Guest) -> Result<()> {
    let (number, mut status) = (guest.number(), guest.status()?);
    if !Slot::all(&status).iter().any(Slot::is_vsock) {
        // A script may have started the daemon in its last line.
        guest.await_launches(board, |_| false)?;
        status = guest.status()?;
    }
    let slots = Slot::all(&status);
    let lacks = |problem: &str| Error::new(ErrorKind::NotFound, problem);
    let daemon = format!("`khv-vsock --guest {number} &`");
    Err(match slots.iter().find(|it| it.is_vsock()) {
        _ if !State::of(&status).is_active() => return Ok(()),
        Some(slot) if slot.identity == "vsock" => return Ok(()),
        Some(_) => {
            lacks("its vsock device is another program's, and only khv-vsock reaches an agent")
                .remedy("give the guest khv-vsock in its place")
        }
        None if status.sealed != 0 => Error::new(ErrorKind::Sealed, "it is sealed").remedy(
            format!("the guest must opt in with `khv-agent --allow-sealed`; then run {daemon}"),
        ),
        None if slots.len() == MAX_SLOTS => {
            lacks("it has no vsock device, and no slot for one").remedy("remove one of its devices")
        }
        None => lacks("it has no vsock device, through which its agent is reached")
            .remedy(format!("run {daemon}")),
    })
}
