//! Taking a slot through `/dev/khvN`.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use khv_abi::ioctl::{self, Attach, Bind, IDENTITY_SIZE, Info, SlotInfo, Status};
use khv_abi::pages::SLOT_SIZE;
use khv_abi::{
    ABI_VERSION, MAX_GUESTS, MAX_QUEUES, MAX_SLOTS, STATE_CREATED, STATE_STOPPED, refusal,
};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};

use super::state::hash;
use super::{Slot, State};
use crate::area::Area;
use crate::error::Doing;
use crate::signal::wait_for;
use crate::{Error, History, Memory, Result, Signal};

/// How long a dead predecessor's I/O may take to end.
const PATIENCE: Duration = Duration::from_secs(5);

impl Slot {
    /// Takes slot `slot` of `guest`; or else the one that has this `identity`, or a free one.
    ///
    /// The identity names the device, such as `blk:/srv/root.img`, so that a restarted daemon finds
    /// its slot. This waits a few seconds for a predecessor that is still dying.
    pub fn open(guest: u32, slot: Option<u32>, identity: &str) -> Result<Self> {
        let refuse = |(reason, remedy)| Error::Attach {
            guest,
            reason,
            remedy,
        };
        if let Some(slot) = slot.filter(|&slot| slot as usize >= MAX_SLOTS) {
            let remedy = format!("slots are numbered from 0 to {}", MAX_SLOTS - 1);
            return Err(refuse((format!("there is no slot {slot}"), remedy)));
        }
        let path = format!("/dev/khv{guest}");
        let open = || match OpenOptions::new().read(true).write(true).open(&path) {
            Ok(file) => Ok(Arc::new(file)),
            Err(error) => Err(refuse(explain_open(guest, &path, &error))),
        };
        let (file, memory_file) = (open()?, open()?);
        let attached = attach(&file, guest, slot, identity).map_err(refuse)?;

        let mut status = Status::default();
        ioctl::call(&file, &mut status).doing("read the guest's status")?;
        if status.shared_size == 0 {
            let remedy = "create it with --shared-memory".into();
            return Err(refuse((
                "it is sealed, and shares no memory".into(),
                remedy,
            )));
        }
        let private = status.memory_size - status.shared_size;
        let (base, start) = (status.memory_base + private, ioctl::MAP_MEMORY + private);
        let source = FileOffset::from_arc(memory_file.clone(), start);
        let range = (
            GuestAddress(base),
            status.shared_size as usize,
            Some(source),
        );
        let memory = GuestMemoryMmap::from_ranges_with_files([range]).map_err(io::Error::other);
        let memory = memory.and_then(|memory| Memory::guarded(memory, None));

        let offset = ioctl::MAP_SLOTS + u64::from(attached.slot) * SLOT_SIZE;
        let pages = Area::map(&file, offset, SLOT_SIZE as usize, None).doing("map the slot")?;
        let bound = |what, index| {
            let signal = Signal::new().doing("create an eventfd")?;
            let fd = signal.as_fd().as_raw_fd();
            ioctl::call(&file, &mut Bind { what, index, fd })
                .doing("bind an eventfd to the slot")?;
            Ok::<_, Error>(signal)
        };
        let state = State::new(pages);
        let idle = [STATE_CREATED, STATE_STOPPED].contains(&status.state);
        Ok(Self {
            guest,
            number: attached.slot,
            memory: memory.doing("map the guest's memory")?,
            memory_file,
            memory_range: (base, status.shared_size),
            memory_offset: start,
            sealed: private != 0,
            notes: state.notes(),
            history: match attached.resumed != 0 && !idle {
                true => History::Running,
                false => History::Fresh,
            },
            state,
            announced: Signal::new().doing("create an eventfd")?,
            control: bound(ioctl::BIND_CONTROL, 0)?,
            interrupts: [
                bound(ioctl::BIND_INTERRUPT, 0)?,
                bound(ioctl::BIND_INTERRUPT, 1)?,
            ],
            notifies: (0..MAX_QUEUES)
                .map(|queue| bound(ioctl::BIND_NOTIFY, queue))
                .collect::<Result<_>>()?,
            file,
        })
    }

    /// The number and the identity of each other slot of the guest that has a device or a daemon.
    pub fn neighbours(&self) -> Vec<(u32, String)> {
        let mut status = Status::default();
        // It fails only for a guest that has been destroyed, and so has no slots.
        let _ = ioctl::call(&self.memory_file, &mut status);
        let slots = (0..).zip(status.slots.iter().map(unpack));
        slots
            .filter(|(number, identity)| *number != self.number && !identity.is_empty())
            .collect()
    }

    /// The notifies of a device with `count` queues.
    pub(super) fn notifies(&self, count: u16) -> Result<&[Signal]> {
        self.notifies
            .get(..count.into())
            .ok_or_else(|| Error::Attach {
                guest: self.guest,
                reason: format!("the device has {count} queues"),
                remedy: format!("a slot carries at most {MAX_QUEUES}; ask for fewer"),
            })
    }
}

/// A reason and a remedy.
type Explanation = (String, String);

fn attach(
    file: &File,
    guest: u32,
    slot: Option<u32>,
    identity: &str,
) -> Result<Attach, Explanation> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        // Reading the status first makes the file readable at the next change of a holder.
        let mut status = Status::default();
        let mut request = Attach {
            slot: slot.unwrap_or(ioctl::SLOT_ANY),
            identity: pack(identity),
            ..Attach::default()
        };
        let attached =
            ioctl::call(file, &mut status).and_then(|()| ioctl::call(file, &mut request));
        let Err(error) = attached else {
            return Ok(request);
        };
        let left = deadline.saturating_duration_since(Instant::now());
        if request.refusal.reason == refusal::REFUSED_SLOT_HELD && !left.is_zero() {
            let _ = wait_for([Some(file.as_fd())], Some(left));
            continue;
        }
        let number = request.refusal.detail;
        let holder = status.slots.get(number as usize);
        return Err(match (request.refusal.reason, holder) {
            (refusal::REFUSED_SLOT_HELD, Some(holder)) if holder.pid != 0 => (
                format!(
                    "process {} serves {:?} in slot {number}",
                    holder.pid,
                    unpack(holder)
                ),
                "stop that daemon first".into(),
            ),
            (refusal::REFUSED_SLOT_HELD, Some(holder)) => (
                format!(
                    "a daemon, or its last I/O, holds {:?} in slot {number}",
                    unpack(holder)
                ),
                "stop that daemon, or wait for its storage to answer".into(),
            ),
            (refusal::REFUSED_SLOT_OTHER, Some(holder)) => (
                format!("slot {number} holds another device, {:?}", unpack(holder)),
                format!("choose another slot, or stop the guest first: khv stop {guest}"),
            ),
            (refusal::REFUSED_NO_SLOT, _) => (
                format!("all of its {MAX_SLOTS} slots hold devices"),
                format!("see them with `khv show {guest}`; stop the guest and one of its daemons"),
            ),
            _ => (
                error.to_string(),
                "see whether it still exists: khv list".into(),
            ),
        });
    }
}

/// An identity that is too long keeps its start, and ends in a hash of the whole.
fn pack(identity: &str) -> [u8; IDENTITY_SIZE] {
    let mut text = identity.replace('\0', " ");
    if text.len() >= IDENTITY_SIZE {
        text.truncate(text.floor_char_boundary(IDENTITY_SIZE - 18));
        text = format!("{text}~{:016x}", hash(identity.as_bytes()));
    }
    let mut packed = [0; IDENTITY_SIZE];
    packed[..text.len()].copy_from_slice(text.as_bytes());
    packed
}

fn unpack(slot: &SlotInfo) -> String {
    let text = slot.identity.split(|&byte| byte == 0).next();
    String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
}

fn explain_open(guest: u32, path: &str, error: &io::Error) -> Explanation {
    if error.kind() == ErrorKind::PermissionDenied {
        let remedy = "run as root, or as a member of the group that owns it";
        return (format!("this user may not open {path}"), remedy.into());
    }
    if error.kind() != ErrorKind::NotFound {
        return (
            format!("{path}: {error}"),
            "check the board: khv doctor".into(),
        );
    }
    if !Path::new("/dev/khv").exists() {
        let reason = "/dev/khv is missing, so the khv module is not loaded";
        return (reason.into(), "load it: modprobe khv".into());
    }
    let mut info = Info::default();
    let known = File::open("/dev/khv")
        .and_then(|khv| ioctl::call(&khv, &mut info))
        .is_ok();
    if info.problem.reason == refusal::REFUSED_NO_FIRMWARE {
        let remedy = "boot the board with KHV's build of OpenSBI (docs/boards.md)";
        ("the firmware has no KHV extension".into(), remedy.into())
    } else if info.problem.reason != 0 || (known && info.abi_version != ABI_VERSION) {
        (
            "this board cannot run guests".into(),
            "find out why: khv doctor".into(),
        )
    } else if !(1..=MAX_GUESTS).contains(&guest) {
        let remedy =
            format!("guests are numbered from 1 to {MAX_GUESTS}; see them with `khv list`");
        ("there is no such guest".into(), remedy)
    } else {
        let remedy = format!("create it first with `khv create {guest}`, or see `khv list`");
        ("there is no such guest".into(), remedy)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_identity_is_packed_alike_by_every_build() {
        let packed = format!("{}~bd62f1ecfb466f85\0", "é".repeat(119));
        assert_eq!(super::pack(&"é".repeat(200)), packed.as_bytes());
    }
}
