//! Examines the board from the module down, and says how to fix what is wrong.

use std::fs;
use std::path::Path;

use khv_abi::refusal::*;
use khv_abi::{ABI_VERSION, FEATURE_LAYOUT, FEATURE_VM_GUESTS};
use khv_client::paths::find_program;
use khv_client::{BoardNode, Error, ErrorKind, Result};
use khv_units::Size;
use serde::Serialize;

use super::cpus::Cpus;
use super::handle::Board;
use super::layout::{Layout, check_resets};
use super::tree::ROOT_TREE;
use super::{harts, resets};

/// How a part fares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// All is well.
    Ok,
    /// Guests run, with less than they could have.
    Warning,
    /// No guest can run, or none should.
    Failed,
}

/// One part of the board.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Which.
    pub part: &'static str,
    /// How it fares.
    pub verdict: Verdict,
    /// What was found.
    pub text: String,
    /// What to do about it.
    pub remedy: Option<String>,
}

impl Finding {
    /// What was found, or else an error with the verdict `bad`.
    pub fn new(part: &'static str, found: Result<String>, bad: Verdict) -> Self {
        let (verdict, text, remedy) = match found {
            Ok(text) => (Verdict::Ok, text, None),
            Err(error) => (bad, error.message(), error.advice()),
        };
        Self {
            part,
            verdict,
            text,
            remedy,
        }
    }
}

/// What was found, or a warning.
type Found = Result<String>;

/// Examines each part, up to the first that hides the rest.
pub fn examine() -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |part, found, bad| findings.push(Finding::new(part, found, bad));
    if let Err((part, error)) = examine_parts(|part, found| add(part, found, Verdict::Warning)) {
        add(part, Err(error), Verdict::Failed);
    }
    findings
}

fn examine_parts(mut add: impl FnMut(&'static str, Found)) -> Result<(), (&'static str, Error)> {
    let info = BoardNode::open_unchecked().and_then(|node| node.info());
    let info = info.map_err(|error| ("module", error))?;
    add("module", Ok("loaded".into()));
    let board = Board::open().map_err(|error| match error.refusal().reason {
        REFUSED_NO_FIRMWARE => ("firmware", error),
        REFUSED_ABI_VERSION | 0 => ("ABI", error),
        REFUSED_NO_PMP | REFUSED_PMP_LOCKED => ("PMP", error),
        _ => ("pool", error),
    })?;
    add("firmware", Ok("has the KHV extension".into()));
    add(
        "ABI",
        Ok(format!(
            "version {ABI_VERSION} in firmware, module and tools"
        )),
    );
    add(
        "PMP",
        Ok(format!("{} entries for each guest", info.pmp_entries)),
    );
    add("pool", pool(&board));
    add(
        "doorbell",
        match info.doorbell {
            0 => Err(Error::new(
                ErrorKind::Unsupported,
                "none, so the module polls, and I/O is slower",
            )
            .remedy("upgrade the firmware (docs/install.md)")),
            _ => Ok("an interrupt".into()),
        },
    );
    add("daemons", daemons());
    add(
        "harts",
        Ok(lendable(&board).map_err(|error| ("harts", error))?),
    );
    add("clusters", clusters(&board));
    add("sealing", sealing(&board));
    Ok(())
}

fn pool(board: &Board) -> Found {
    let (info, guests) = (board.info()?, board.statuses()?.into_iter());
    let bare = guests
        .filter(|(_, it)| it.cluster == 0)
        .map(|(_, it)| it.memory_size);
    let held: u64 = board
        .clusters()?
        .iter()
        .map(|it| it.memory)
        .chain(bare)
        .sum();
    let [size, free, largest] = [info.pool_size, info.pool_free, info.largest_free].map(Size);
    let text = format!("{size}, with {free} free and {largest} in one range");
    match info.pool_size.saturating_sub(info.pool_free + held) {
        0 => Ok(text),
        lingering => Err(Error::new(
            ErrorKind::Busy,
            format!(
                "{text}; {} of destroyed guests is still in use",
                Size(lingering)
            ),
        )
        .remedy("end their daemons, and any vhost-user backend that they had")),
    }
}

fn lendable(board: &Board) -> Found {
    let usable = board.usable_harts()?;
    match usable.count_ones() {
        ..2 => Err(Error::new(
            ErrorKind::NoHarts,
            "none can be lent, since the root keeps one",
        )
        .remedy("use a board with at least two harts that have S-mode and PMP")),
        count => Ok(format!(
            "any {} of {} can be lent",
            count - 1,
            harts::list(usable)
        )),
    }
}

fn clusters(board: &Board) -> Found {
    let cpus = Cpus::read(Path::new(ROOT_TREE), board.usable_harts()?)?;
    let own = fs::read_to_string("/sys/module/firmware_class/parameters/path").unwrap_or_default();
    let mut folders = [own.trim(), "/lib/firmware", "/lib/firmware/updates"].into_iter();
    let reason = if !cpus.has("h") {
        REFUSED_NO_H
    } else if !board.has(FEATURE_VM_GUESTS) {
        REFUSED_NOT_BUILT
    } else if !folders.any(|it| Path::new(&format!("{it}/khv-hypervisor.bin")).exists()) {
        REFUSED_NO_HYPERVISOR
    } else {
        0
    };
    let fine = Ok("the harts have H, and the hypervisor is installed".into());
    khv_client::explain(Refusal { reason, detail: 0 }).map_or(fine, Err)
}

fn sealing(board: &Board) -> Found {
    if Layout::read(board).is_ok_and(|it| board.has(FEATURE_LAYOUT) && it.guarded.is_empty()) {
        khv_client::explain(Refusal {
            reason: REFUSED_NO_SEALING,
            detail: 0,
        })
        .map_or(Ok(()), Err)?;
    }
    check_resets(board)?;
    match &resets::unguardable(Path::new(ROOT_TREE)).join(", ")[..] {
        "" => Ok("every reset in the device tree is guarded".into()),
        open => {
            let problem = format!(
                "the board's resets are guarded, but the root can stop its harts through {open}"
            );
            Err(Error::new(ErrorKind::Unsupported, problem)
                .remedy("rely on a seal against a root that fails, not one that is hostile (docs/boards.md)"))
        }
    }
}

fn daemons() -> Found {
    let mut missing: Vec<_> = khv_options::KINDS.iter().map(|kind| kind.program).collect();
    missing.retain(|name| find_program(name).is_err());
    missing.dedup();
    match &missing.join(", ")[..] {
        "" => Ok("all installed".into()),
        missing => Err(
            Error::new(ErrorKind::NotFound, format!("missing: {missing}"))
                .remedy("put them beside khv, or on the PATH"),
        ),
    }
}
