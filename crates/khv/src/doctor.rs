//! Examines the board from the module down, and says how to fix what is wrong.

use std::fs;
use std::path::Path;

use khv_abi::ABI_VERSION;
use khv_abi::ioctl::Info;
use khv_abi::refusal::{
    REFUSED_ABI_VERSION, REFUSED_NO_FIRMWARE, REFUSED_NO_H, REFUSED_NO_HYPERVISOR, REFUSED_NO_PMP,
    Refusal,
};
use khv_units::Size;
use serde::Serialize;

use crate::config::DEVICES;
use crate::cpu::{Cpus, ROOT_TREE};
use crate::run::find_program;
use crate::{Board, Error, Result, board, harts, refusal};

/// How a part fares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// All is well.
    Ok,
    /// Guests run, with less than they could have.
    Warning,
    /// No guest can run.
    Failed,
}

/// One part of the board.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Which.
    pub part: &'static str,
    /// How it fares.
    pub verdict: Verdict,
    /// What was found, and on a second line any remedy.
    pub text: String,
}

/// Examines each part, up to the first that hides the rest.
pub fn examine() -> Vec<Finding> {
    let mut findings = Findings(Vec::new());
    if let Err((part, error)) = findings.examine() {
        findings.add(part, Verdict::Failed, error);
    }
    findings.0
}

struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, part: &'static str, verdict: Verdict, text: impl ToString) {
        self.0.push(Finding {
            part,
            verdict,
            text: text.to_string(),
        });
    }

    fn examine(&mut self) -> std::result::Result<(), (&'static str, Error)> {
        let module = |error| ("module", error);
        let board = Board::open_unchecked().map_err(module)?;
        let info = board.info().map_err(module)?;
        board::check_abi(&info).map_err(|error| ("ABI", error))?;
        self.add("module", Verdict::Ok, "loaded");
        if let Some(problem) = refusal::explain(&board, info.problem, None) {
            return Err(match info.problem.reason {
                REFUSED_NO_FIRMWARE => ("firmware", problem),
                REFUSED_ABI_VERSION => ("ABI", problem),
                REFUSED_NO_PMP => ("PMP", problem),
                _ => ("pool", problem),
            });
        }
        self.add("firmware", Verdict::Ok, "has the KHV extension");
        self.add(
            "ABI",
            Verdict::Ok,
            format!("version {ABI_VERSION} in firmware, module and tools"),
        );
        self.add(
            "PMP",
            Verdict::Ok,
            format!("{} entries for each guest", info.pmp_entries),
        );
        self.pool(&board, &info).map_err(|error| ("pool", error))?;
        match info.doorbell {
            0 => self.add(
                "doorbell",
                Verdict::Warning,
                Error::new("none, so the module polls, and I/O is slower")
                    .remedy("name one in the device tree's khv,root node (docs/boards.md)"),
            ),
            _ => self.add("doorbell", Verdict::Ok, "an interrupt"),
        }
        self.daemons();
        self.harts(&board).map_err(|error| ("harts", error))?;
        self.clusters(&board).map_err(|error| ("clusters", error))
    }

    fn pool(&mut self, board: &Board, info: &Info) -> Result<()> {
        let mut held: u64 = board.clusters()?.iter().map(|cluster| cluster.memory).sum();
        for guest in board.guests()? {
            let status = guest.status()?;
            held += if status.cluster == 0 {
                status.memory_size
            } else {
                0
            };
        }
        let [size, free, largest] = [info.pool_size, info.pool_free, info.largest_free].map(Size);
        let text = format!("{size}, with {free} free and {largest} in one range");
        match info.pool_size.saturating_sub(info.pool_free + held) {
            0 => self.add("pool", Verdict::Ok, text),
            lingering => self.add(
                "pool",
                Verdict::Warning,
                Error::new(format!(
                    "{text}; {} of destroyed guests is still in use",
                    Size(lingering)
                ))
                .remedy("end their daemons, and any vhost-user backend that they had"),
            ),
        }
        Ok(())
    }

    fn harts(&mut self, board: &Board) -> Result<()> {
        let usable = board.usable_harts()?;
        if usable.count_ones() < 2 {
            return Err(Error::new("none can be lent, since the root keeps one")
                .remedy("use a board with at least two harts that have S-mode and PMP"));
        }
        let lendable = usable.count_ones() - 1;
        self.add(
            "harts",
            Verdict::Ok,
            format!("any {lendable} of {} can be lent", harts::list(usable)),
        );
        Ok(())
    }

    fn clusters(&mut self, board: &Board) -> Result<()> {
        let cpus = Cpus::read(Path::new(ROOT_TREE), board.usable_harts()?)?;
        let own =
            fs::read_to_string("/sys/module/firmware_class/parameters/path").unwrap_or_default();
        let folders = [own.trim(), "/lib/firmware", "/lib/firmware/updates"];
        let installed = folders
            .iter()
            .any(|folder| Path::new(&format!("{folder}/khv-hypervisor.bin")).exists());
        let reason = match (cpus.extensions.iter().any(|name| name == "h"), installed) {
            (false, _) => REFUSED_NO_H,
            (true, false) => REFUSED_NO_HYPERVISOR,
            (true, true) => 0,
        };
        match refusal::explain(board, Refusal { reason, detail: 0 }, None) {
            Some(lack) => self.add("clusters", Verdict::Warning, lack),
            None => self.add(
                "clusters",
                Verdict::Ok,
                "the harts have H, and the hypervisor is installed",
            ),
        }
        Ok(())
    }

    fn daemons(&mut self) {
        let mut missing: Vec<_> = DEVICES.iter().map(|kind| kind.command[0]).collect();
        missing.retain(|name| find_program(name).is_err());
        missing.dedup();
        match missing.is_empty() {
            true => self.add("daemons", Verdict::Ok, "all installed"),
            false => self.add(
                "daemons",
                Verdict::Warning,
                Error::new(format!("missing: {}", missing.join(", ")))
                    .remedy("put them beside khv, or on the PATH"),
            ),
        }
    }
}
