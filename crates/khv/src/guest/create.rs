//! Making a guest.
//!
//! Until the commit at the end, closing the board's node undoes everything. The command can
//! therefore be killed at any point.

use std::path::Path;
use std::time::{Duration, Instant};

use khv_abi::MAX_GUESTS;
use khv_abi::ioctl::{CREATE_FIXED_BASE, CREATE_SEALED, Create};
use khv_abi::records::NOTE_VERSION;
use khv_abi::refusal::*;
use khv_client::{Context, Error, ErrorKind, GuestRef, Result, paths};
use khv_units::Size;

use super::handle::Guest;
use super::record::Record;
use super::spec::Spec;
use crate::board::cpus::{Cpus, ROOT_TREE};
use crate::board::owned::Device;
use crate::board::{Board, Lock, harts};

impl Board {
    /// Makes a guest, and loads its images. On failure nothing has changed.
    pub fn create(&self, spec: &Spec) -> Result<Guest> {
        let made = Self::open().and_then(|board| board.create_on_own_file(spec));
        made.context(|| match (spec.number, &spec.name) {
            (Some(number), _) => format!("cannot create guest {number}"),
            (None, Some(name)) => format!("cannot create guest {name}"),
            (None, None) => "cannot create the guest".into(),
        })
    }

    fn create_on_own_file(&self, spec: &Spec) -> Result<Guest> {
        let images = spec.validate().map_err(|mut problems| problems.remove(0))?;
        spec.boot.check_whole()?;
        let wanted_base = images.wanted_base().filter(|_| spec.cluster.is_none());
        let spec = Spec {
            memory_base: spec.memory_base.or(wanted_base),
            ..spec.clone()
        };
        let devices = spec.devices.iter().map(|name| Device::find(name));
        let devices = devices.collect::<Result<Vec<_>>>()?;
        let cpus = Cpus::read(Path::new(ROOT_TREE), self.usable_harts()?)?;
        let mut record = Record {
            version: NOTE_VERSION,
            file: spec.file.clone(),
            name: spec.name.clone(),
            boot: spec.boot.absolute()?,
            on_reboot: spec.on_reboot,
            on_crash: spec.on_crash,
            owned: Vec::new(),
            cpus: if spec.cluster.is_some() {
                cpus.in_vm()
            } else {
                cpus
            },
            creator: std::process::id(),
            loaded: None,
        };

        let _names = Lock::exclusive(self.file())?;
        self.check_name(&spec, harts::ids(self.info()?.guests.into()))?;
        let created = self.reserve(&spec)?;
        let guest = self
            .find(&GuestRef::Number(created.guest))?
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::NotFound,
                    format!("/dev/khv{} did not appear", created.guest),
                )
                .remedy("mount devtmpfs on /dev")
            })?;
        let lock = Lock::exclusive(guest.file())?;
        for device in devices {
            let owned = self.pass_through(guest.number(), device, spec.trusted)?;
            record.owned.push(owned);
        }
        record.loaded = Some(images.load(guest.file(), created.memory_base)?);
        paths::link_name(guest.number(), record.name.as_ref())?;
        self.store(guest.number(), &record).inspect_err(|_| {
            let _ = paths::link_name(guest.number(), None);
        })?;
        drop(lock);
        Ok(guest)
    }

    /// Refuses a name that one of these guests has.
    pub(crate) fn check_name(
        &self,
        spec: &Spec,
        mut guests: impl Iterator<Item = u32>,
    ) -> Result<()> {
        let Some(name) = &spec.name else {
            return Ok(());
        };
        match guests.find(|&number| self.name(number).as_ref() == Some(name)) {
            Some(other) => Err(Error::new(
                ErrorKind::Exists,
                format!("guest {other} is already named {name}"),
            )
            .remedy(format!("pick another name, or `khv destroy {name}` first"))),
            None => Ok(()),
        }
    }

    fn reserve(&self, spec: &Spec) -> Result<Create> {
        let cluster = spec
            .cluster
            .as_ref()
            .map(|name| self.cluster(name))
            .transpose()?;
        let began = Instant::now();
        loop {
            let request = Create {
                guest: spec.number.unwrap_or(0),
                flags: spec.memory_base.map_or(0, |_| CREATE_FIXED_BASE)
                    | if spec.sealed { CREATE_SEALED } else { 0 },
                shared_size: spec.shared_size(),
                min_harts: spec.harts,
                max_harts: spec.max_harts.unwrap_or(spec.harts),
                hart_ids: spec.hart_ids,
                memory_base: spec.memory_base.unwrap_or(0),
                memory_size: spec.memory,
                cluster: cluster.as_ref().map_or(0, |cluster| cluster.number),
                min_memory: spec.min_memory.unwrap_or(0),
                ..Default::default()
            };
            match self.ask(request) {
                // The last guest's daemons may be on their way out.
                Err(error)
                    if error.refusal().reason == REFUSED_GUEST_LINGERS
                        && began.elapsed().as_secs() < 5 =>
                {
                    std::thread::sleep(Duration::from_millis(20));
                }
                created => return created.map_err(|error| explain_for(spec, error)),
            }
        }
    }
}

/// Adds to a refusal what the guest asked for.
pub(crate) fn explain_for(spec: &Spec, error: Error) -> Error {
    let (Refusal { reason, detail }, lack) = (error.refusal(), error.message());
    let message = match (reason, spec.memory_base) {
        (REFUSED_GUEST_EXISTS, _) if spec.number.is_none() => {
            return error
                .reworded(format!("all {MAX_GUESTS} guest numbers are taken"))
                .remedy("destroy a guest");
        }
        (REFUSED_NO_MEMORY, _) => format!("it asks for {}, but {lack}", Size(spec.memory)),
        (REFUSED_RANGE, Some(base)) => format!(
            "{} of memory at {base:#x} is in use or outside the pool",
            Size(spec.memory)
        ),
        (REFUSED_NO_HARTS, _) => format!(
            "it asks for {}, but only {detail} can be had",
            harts::count(spec.harts)
        ),
        (REFUSED_CLUSTER_FULL, _) => format!(
            "it needs {} of its cluster's memory, but {lack}",
            Size(spec.assured())
        ),
        _ => return error,
    };
    error.reworded(message)
}
