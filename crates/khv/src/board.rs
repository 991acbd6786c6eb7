//! `/dev/khv`: the board's harts, its pool of memory, and the list of its guests.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use khv_abi::ioctl::{self, HartInfo, Harts, Info, NOTE_SIZE, SetPool};
use khv_abi::refusal::Refusal;
use khv_abi::sbi::{HART_ABSENT, HART_UNUSABLE};
use khv_abi::{ABI_VERSION, MAX_HARTS};

use crate::{Context, Error, Guest, GuestRef, Record, Result, harts, refusal, sys};

const DEVICE: &str = "/dev/khv";

/// The board, through the module.
#[derive(Debug)]
pub struct Board {
    pub(crate) file: File,
}

impl Board {
    /// Opens the board, or says why it cannot run guests.
    pub fn open() -> Result<Self> {
        let board = Self::open_unchecked()?;
        let info = board.info()?;
        check_abi(&info)?;
        if let Some(problem) = refusal::explain(&board, info.problem, None) {
            return Err(problem);
        }

        Ok(board)
    }

    /// Opens the module's device, whatever the state of the firmware.
    pub(crate) fn open_unchecked() -> Result<Self> {
        let error = match File::options().read(true).write(true).open(DEVICE) {
            Ok(file) => return Ok(Self { file }),
            Err(error) => error,
        };
        let absent = error.kind() == ErrorKind::NotFound
            || matches!(error.raw_os_error(), Some(libc::ENODEV | libc::ENXIO));
        Err(if !absent {
            open_failed(DEVICE, error)
        } else if !cfg!(target_arch = "riscv64") {
            Error::new(format!(
                "guests need a RISC-V machine, and this is {}",
                std::env::consts::ARCH
            ))
            .remedy("`cargo xtask run` boots an emulated one")
        } else if Path::new("/sys/module/khv").exists() {
            Error::new(format!("the khv module is loaded, but {DEVICE} is missing"))
                .remedy("mount devtmpfs on /dev, and look in `dmesg` for the module's complaint")
        } else {
            Error::new(format!(
                "the khv module is not loaded: there is no {DEVICE}"
            ))
            .remedy("load it with `modprobe khv`")
        })
    }

    /// The pool's size and what is free of it, among other things.
    pub fn info(&self) -> Result<Info> {
        let mut info = Info::default();
        ioctl::call(&self.file, &mut info).context(|| format!("cannot query {DEVICE}"))?;
        Ok(info)
    }

    /// The harts that exist, each with its ID.
    pub fn harts(&self) -> Result<Vec<(u32, HartInfo)>> {
        let mut list = Harts::default();
        ioctl::call(&self.file, &mut list).context(|| "cannot list the harts")?;
        let harts = (0..MAX_HARTS as u32).zip(list.harts);
        Ok(harts
            .filter(|(_, hart)| hart.place != HART_ABSENT)
            .collect())
    }

    /// The mask of the harts that could run a guest.
    pub fn usable_harts(&self) -> Result<u64> {
        let usable = self
            .harts()?
            .into_iter()
            .filter(|(_, hart)| hart.place != HART_UNUSABLE);
        Ok(usable.fold(0, |mask, (id, _)| mask | 1 << id))
    }

    /// Moves harts between the root and the pool until `spare` wait there for any guest.
    pub fn set_pool(&self, spare: u32) -> Result<()> {
        let mut request = SetPool {
            spare: spare.into(),
            ..Default::default()
        };
        let outcome = ioctl::call(&self.file, &mut request);
        self.check(outcome, request.refusal)
            .context(|| format!("cannot keep {} in the pool", harts::count(spare)))
    }

    /// Every guest, by number.
    pub fn guests(&self) -> Result<Vec<Guest>> {
        let numbers = harts::ids(self.info()?.guests.into());
        numbers
            .filter_map(|number| Guest::open(number).transpose())
            .collect()
    }

    /// The guest with this number or name, if there is one.
    pub fn find(&self, wanted: &GuestRef) -> Result<Option<Guest>> {
        let name = match wanted {
            GuestRef::Number(number) => return Guest::open(*number),
            GuestRef::Name(name) => Some(name),
        };
        // The guest is opened first, so that it cannot be a successor of the one that was named.
        let named = |guest: &Guest| {
            self.record(guest.number())
                .is_ok_and(|record| record.name.as_ref() == name)
        };
        Ok(self.guests()?.into_iter().find(named))
    }

    /// The guest with this number or name.
    pub fn guest(&self, wanted: &GuestRef) -> Result<Guest> {
        if let Some(guest) = self.find(wanted)? {
            return Ok(guest);
        }
        let known: Vec<_> = self
            .guests()?
            .iter()
            .map(|guest| self.title(guest.number()))
            .collect();
        Err(
            Error::new(format!("there is no guest {wanted}")).remedy(match known.is_empty() {
                true => "there are no guests; make one with `khv create` or `khv run`".into(),
                false => format!(
                    "the board has {}; `khv create` makes another",
                    known.join(", ")
                ),
            }),
        )
    }

    /// Such as `guest 1` or `guest 2 (web)`.
    pub fn title(&self, guest: u32) -> String {
        match self.record(guest).ok().and_then(|record| record.name) {
            Some(name) => format!("guest {guest} ({name})"),
            None => format!("guest {guest}"),
        }
    }

    /// The tools' note on a guest.
    pub fn record(&self, guest: u32) -> Result<Record> {
        let note =
            sys::read_note(&self.file, guest).context(|| "cannot read the guest's record")?;
        serde_json::from_slice(&note).map_err(|error| {
            Error::new(format!(
                "its record was not written by this version of khv ({error})"
            ))
            .remedy("destroy the guest, and create it again")
        })
    }

    pub(crate) fn commit(&self, guest: u32, record: &Record) -> Result<()> {
        let note = serde_json::to_vec(record)
            .map_err(|error| Error::new(error).remedy("rename the file"))?;
        if note.len() > NOTE_SIZE as usize {
            return Err(Error::new(format!(
                "its paths and command line exceed {NOTE_SIZE} bytes"
            ))
            .remedy("shorten them"));
        }
        let (outcome, request) = sys::commit(&self.file, guest, &note);
        self.check(outcome, request.refusal)
    }

    /// Puts an ioctl's failure into words.
    pub(crate) fn check(&self, outcome: io::Result<()>, refusal: Refusal) -> Result<()> {
        outcome.map_err(|error| refusal::explain(self, refusal, None).unwrap_or(error.into()))
    }
}

pub(crate) fn check_abi(info: &Info) -> Result<()> {
    match info.abi_version {
        ABI_VERSION => Ok(()),
        other => Err(Error::new(format!(
            "the module has ABI version {other}, and this khv has version {ABI_VERSION}"
        ))
        .remedy("install the module and the tools from the same release")),
    }
}

pub(crate) fn open_failed(path: &str, error: io::Error) -> Error {
    let denied = error.kind() == ErrorKind::PermissionDenied;
    let error = Error::from(error).context(format!("cannot open {path}"));
    if denied {
        error.remedy("run khv as root, or as a user who may write to it")
    } else {
        error
    }
}
