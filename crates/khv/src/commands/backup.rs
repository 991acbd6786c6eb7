//! `khv backup`.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use khv::{Error, ErrorKind, Result, SlotKind};
use khv_backup::{Export, Options};
use khv_client::{DeviceType, paths, service};
use khv_units::Size;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::output::{self, DONE, Outcome, Table, note, or_dash};
use super::progress::Progress;
use super::target::GuestOrSocket;

/// Unlike /tmp, it is seldom in memory.
const SCRATCH: &str = "/var/tmp";

static TOLD_TO_END: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("way").required(true))]
pub struct Backup {
    /// The guest's number or name, or the socket of each disk's daemon
    #[arg(value_name = "GUEST|SOCKET", required = true)]
    targets: Vec<PathBuf>,
    /// Write a new folder in this one, with a qcow2 file for each disk
    #[arg(long, value_name = "DIR", group = "way")]
    to: Option<PathBuf>,
    /// Copy only what has changed since the last backup in that folder
    #[arg(long, conflicts_with = "nbd")]
    incremental: bool,
    /// Export the disks read-only over NBD at this socket, until interrupted
    #[arg(long, value_name = "SOCKET", group = "way")]
    nbd: Option<PathBuf>,
    /// Where to keep what the guest overwrites meanwhile [default: the folder of --to, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Backup {
    pub fn run(self) -> Outcome {
        let sockets = self.targets.iter().map(|target| disks_of(target));
        let sockets = sockets.collect::<Result<Vec<_>>>()?.concat();
        catch_signals()?;
        match (&self.to, &self.nbd) {
            (Some(to), _) => self.copy(&sockets, to),
            (_, Some(at)) => self.export(&sockets, at),
            (None, None) => unreachable!("clap requires one of them"),
        }
    }

    fn copy(&self, sockets: &[PathBuf], to: &Path) -> Outcome {
        let mut options = Options::default();
        (options.incremental, options.scratch) = (self.incremental, self.scratch.clone());
        let backup = khv_backup::Backup::start(sockets, to, &options)?;
        for disk in &backup.report().disks {
            if let Some(reason) = &disk.full_because {
                note(format!(
                    "the backup of {} is a full one: {reason}",
                    disk.name
                ));
            }
        }
        let mut bar = Progress::new();
        let report = backup.finish(move |done, total| {
            bar.show(done, total);
            match TOLD_TO_END.load(Relaxed) {
                true => Err(Error::new(
                    ErrorKind::Other,
                    "interrupted, so there is no backup",
                )),
                false => Ok(()),
            }
        })?;
        if self.json {
            return output::json(&report);
        }
        let mut table = Table::new(&["DISK", "KIND", "SIZE", "READ", "FILE"]);
        for disk in &report.disks {
            let kind = disk.base.as_ref().map_or("full", |_| "incremental");
            let (size, read) = (Size(disk.size), Size(disk.bytes_read));
            table.row(&[&disk.name, &kind, &size, &read, &disk.file.display()]);
        }
        output::print(table.render())
    }

    fn export(&self, sockets: &[PathBuf], at: &Path) -> Outcome {
        let export = Export::start(
            sockets,
            at,
            self.scratch.as_deref().unwrap_or(SCRATCH.as_ref()),
        )?;
        let report = export.report();
        let mut table = Table::new(&["EXPORT", "SIZE", "CHECKPOINT", "BITMAPS"]);
        for disk in &report.disks {
            if let Some(reason) = &disk.lost_because {
                note(format!("{} has no bitmaps: {reason}", disk.name));
            }
            let bitmaps = or_dash(Some(disk.bitmaps.join(" ")).filter(|it| !it.is_empty()));
            table.row(&[&disk.name, &Size(disk.size), &report.name, &bitmaps]);
        }
        match self.json {
            true => output::json(report),
            false => output::print(table.render()),
        }?;
        note(format!("serving at {} until interrupted", at.display()));
        export.serve(|| TOLD_TO_END.load(Relaxed))?;
        DONE
    }
}

/// The control sockets of a guest's disks, or the one socket that `target` is.
fn disks_of(target: &Path) -> Result<Vec<PathBuf>> {
    let guest = match GuestOrSocket::open(target)? {
        GuestOrSocket::Socket(socket) => return Ok(vec![socket]),
        GuestOrSocket::Guest(_, guest) => guest,
    };
    let (number, slots) = (guest.number(), guest.slots()?);
    let disks = slots
        .iter()
        .filter(|it| it.kind == SlotKind::Virtio(DeviceType::BLOCK));
    let sockets = Vec::from_iter(disks.map(|it| paths::control_socket(number, it.slot)));
    if sockets.is_empty() {
        let error = Error::new(ErrorKind::NotFound, format!("guest {number} has no disk"));
        return Err(error.remedy(format!("`khv show {number}` lists its devices")));
    }
    Ok(sockets)
}

/// The first ending signal lets the backup clean up, and a second ends the process.
fn catch_signals() -> Result<()> {
    extern "C" fn note_signal(_: i32) {
        TOLD_TO_END.store(true, Relaxed);
    }
    let flags = SaFlags::SA_RESTART | SaFlags::SA_RESETHAND;
    let ending = service::ending_signals().map(|it| (it, SigHandler::Handler(note_signal)));
    // A write past `ulimit -f` then fails like any other.
    for (signal, handler) in ending.chain([(Signal::SIGXFSZ, SigHandler::SigIgn)]) {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &SigAction::new(handler, flags, SigSet::empty()))? };
    }
    Ok(())
}
