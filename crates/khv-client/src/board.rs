//! `/dev/khv`: the board's harts, its pool of memory, and the making of guests.

use std::fs::File;
use std::io;
use std::path::Path;

use khv_abi::ABI_VERSION;
use khv_abi::ioctl::{self, Commit, Features, Harts, Info, NOTE_SIZE, Plain, ReadNote, Refusable};
use khv_abi::refusal::{REFUSED_NOT_BUILT, Refusal};
use khv_abi::sbi::{HART_ABSENT, HART_GUEST, HART_PARKED, HART_ROOT};
use nix::libc::{ENODEV, ENXIO};
use serde::Serialize;

use crate::paths::BOARD_NODE;
use crate::refusal::{explain, outcome};
use crate::{Context, Error, ErrorKind, Result};

/// Where a hart is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Place {
    /// The root has it.
    Root,
    /// It waits in the pool, for any guest.
    Spare,
    /// It waits for one guest.
    Reserved,
    /// It runs a guest.
    Guest,
    /// It cannot be lent.
    Unusable,
}

/// One hart of the board.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Hart {
    /// Its ID.
    pub hart: u32,
    /// Where it is.
    pub place: Place,
    /// The guest that it runs.
    pub guest: Option<u32>,
    /// The guest for which it is always there.
    pub reserved_for: Option<u32>,
    /// The root's CPU number for it.
    pub cpu: Option<u32>,
}

/// An open `/dev/khv`.
#[derive(Debug)]
pub struct BoardNode(File);

impl BoardNode {
    /// Opens the node, or says why the board cannot run guests.
    pub fn open() -> Result<Self> {
        let board = Self::open_unchecked()?;
        let info = board.info()?;
        if info.abi_version != ABI_VERSION {
            let theirs = info.abi_version;
            let problem =
                format!("the module has ABI version {theirs}, and this program has {ABI_VERSION}");
            return Err(Error::new(ErrorKind::Unsupported, problem)
                .remedy("install the module and the tools from the same release"));
        }
        explain(info.problem).map_or(Ok(board), Err)
    }

    /// Opens the node, whatever the state of the firmware.
    pub fn open_unchecked() -> Result<Self> {
        if let Some(file) = open(Path::new(BOARD_NODE))? {
            return Ok(Self(file));
        }
        let (problem, remedy) = if !cfg!(target_arch = "riscv64") {
            let machine = std::env::consts::ARCH;
            let problem = format!(
                "there is no {BOARD_NODE}: guests need a RISC-V machine, and this is {machine}"
            );
            (problem, "`cargo xtask run` boots an emulated one")
        } else if Path::new("/sys/module/khv").exists() {
            let problem = format!("the khv module is loaded, but {BOARD_NODE} is missing");
            (
                problem,
                "mount devtmpfs on /dev, and look in `dmesg` for the module's complaint",
            )
        } else {
            let problem = format!("the khv module is not loaded: there is no {BOARD_NODE}");
            (problem, "load it with `modprobe khv`")
        };
        Err(Error::new(ErrorKind::Unsupported, problem).remedy(remedy))
    }

    /// The open node. A guest that is created on it, and not committed, ends when it is closed.
    pub fn file(&self) -> &File {
        &self.0
    }

    /// Makes a request, and puts a refusal into words.
    pub fn ask<R: Plain + Refusable>(&self, mut request: R) -> Result<R> {
        outcome(ioctl::call(&self.0, &mut request), request)
    }

    /// Makes a request that only describes the board.
    pub fn query<R: Plain>(&self) -> Result<R> {
        let mut request = R::default();
        ioctl::call(&self.0, &mut request).context(|| format!("cannot query {BOARD_NODE}"))?;
        Ok(request)
    }

    /// The pool's size and what is free of it, among other things.
    pub fn info(&self) -> Result<Info> {
        self.query()
    }

    /// Whether the firmware and the module both have this `FEATURE_` of [`khv_abi`].
    pub fn has(&self, feature: u64) -> bool {
        let features = self.query().map(|features: Features| features.bits);
        features.unwrap_or(khv_abi::FEATURES_UNASKED) & feature != 0
    }

    /// Refuses, with the remedy, unless the board [`has`](Self::has) this feature.
    pub fn require(&self, feature: u64) -> Result<()> {
        let refusal = Refusal {
            reason: REFUSED_NOT_BUILT,
            detail: feature,
        };
        explain(refusal)
            .filter(|_| !self.has(feature))
            .map_or(Ok(()), Err)
    }

    /// The harts that exist.
    pub fn harts(&self) -> Result<Vec<Hart>> {
        let all = (0..).zip(self.query::<Harts>()?.harts);
        let number = |guest| (guest != 0).then_some(guest);
        let harts = all
            .filter(|(_, info)| info.place != HART_ABSENT)
            .map(|(hart, info)| Hart {
                hart,
                place: match info.place {
                    HART_ROOT => Place::Root,
                    HART_PARKED if info.reserved_for == 0 => Place::Spare,
                    HART_PARKED => Place::Reserved,
                    HART_GUEST => Place::Guest,
                    _ => Place::Unusable,
                },
                guest: number(info.runs),
                reserved_for: number(info.reserved_for),
                cpu: info.cpu.try_into().ok(),
            });
        Ok(harts.collect())
    }

    /// The note that was last stored on a guest.
    pub fn read_note(&self, guest: u32) -> Result<Vec<u8>> {
        let mut note = vec![0; NOTE_SIZE as usize];
        let mut request = ReadNote {
            guest,
            length: NOTE_SIZE,
            note: note.as_mut_ptr() as u64,
            ..Default::default()
        };
        // SAFETY: the address and length are those of `note`.
        let called = unsafe { ioctl::call_unchecked(&self.0, &mut request) };
        note.truncate(outcome(called, request)?.length as usize);
        Ok(note)
    }

    /// Stores a note on a guest, and makes a new guest last.
    pub fn commit(&self, guest: u32, note: &[u8]) -> Result<()> {
        let mut request = Commit {
            guest,
            length: note.len() as u32,
            note: note.as_ptr() as u64,
            ..Default::default()
        };
        // SAFETY: the address and length are those of `note`, which the module only reads.
        outcome(
            unsafe { ioctl::call_unchecked(&self.0, &mut request) },
            request,
        )
        .map(drop)
    }
}

/// Opens one of the module's nodes, if it is there.
pub(crate) fn open(path: &Path) -> Result<Option<File>> {
    let error = match File::options().read(true).write(true).open(path) {
        Err(error) if !is_gone(&error) => Error::from(error),
        opened => return Ok(opened.ok()),
    };
    let error = error.context(format!("cannot open {}", path.display()));
    Err(match error.kind() {
        ErrorKind::Denied => error.remedy("run as root, or as a member of the group that owns it"),
        _ => error,
    })
}

pub(crate) fn is_gone(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound || matches!(error.raw_os_error(), Some(ENODEV | ENXIO))
}
