//! Making a guest.
//!
//! Until the commit at the end, closing the board's node undoes everything. The command can
//! therefore be killed at any point.

use std::time::{Duration, Instant};

use khv_abi::ioctl::{
    CREATE_FIXED_BASE, CREATE_SEAL_OFF, CREATE_SEALED, CREATE_TRAITS_SHIFT, Create,
};
use khv_abi::refusal::*;
use khv_abi::vm::{VM_MEMORY_BASE, VM_MEMORY_MAX};
use khv_abi::{FEATURE_TRAITS, MAX_GUESTS};
use khv_client::{Context, Error, ErrorKind, GuestRef, Name, Result, paths};
use khv_units::Size;

use super::digest::Measure;
use super::handle::Guest;
use super::record::Record;
use super::spec::Spec;
use crate::board::files::Imsics;
use crate::board::layout::{check_governors, check_resets};
use crate::board::owned::Device;
use crate::board::{Board, Lock, harts};
use crate::boot::Interrupts;

impl Board {
    /// Makes a guest, and loads its images. On failure nothing has changed.
    pub fn create(&self, spec: &Spec) -> Result<Guest> {
        let mut channels = Vec::new();
        let mut make = |crowded| Self::open()?.create_on_own_file(spec, crowded, &mut channels);
        let made = make(false).or_else(|error| match error.refusal().reason {
            // Interrupt files that it did not ask for may have taken the entry that it lacks.
            REFUSED_PMP_ENTRIES | REFUSED_CHANNEL_ENTRIES
                if spec.boot.interrupts == Interrupts::Auto && Imsics::find().is_some() =>
            {
                make(true)
            }
            _ => Err(error),
        });
        // By now the guest that failed has gone. A channel that another has joined meanwhile stays.
        for name in channels.iter().filter(|_| made.is_err()) {
            let _ = self.destroy_channel(name);
        }
        made.context(|| match (spec.number, &spec.name) {
            (Some(number), _) => format!("cannot create guest {number}"),
            (None, Some(name)) => format!("cannot create guest {name}"),
            (None, None) => "cannot create the guest".into(),
        })
    }

    fn create_on_own_file(
        &self,
        spec: &Spec,
        crowded: bool,
        new_channels: &mut Vec<Name>,
    ) -> Result<Guest> {
        let images = spec.validate().map_err(|mut problems| problems.remove(0))?;
        spec.boot.check_whole()?;
        let wanted_base = images
            .wanted_base()
            .filter(|_| spec.cluster.is_none() && spec.memory_base.is_none());
        let spec = Spec {
            memory_base: spec.memory_base.or(wanted_base),
            ..spec.clone()
        };
        let devices = spec.devices.iter().map(|name| Device::find(self, name));
        let devices = devices.collect::<Result<Vec<_>>>()?;
        let mut record = Record::new(self, &spec)?;
        let traits = spec
            .boot
            .traits(images.is_linux(), self.has(FEATURE_TRAITS))?;

        let _names = Lock::exclusive(self.file())?;
        self.check_name(&spec, harts::ids(self.info()?.guests.into()))?;
        let created = self
            .reserve(&spec, traits)
            .map_err(|error| match wanted_base {
                Some(base) if error.refusal().reason == REFUSED_RANGE => {
                    misplaced(error, images.name(), base, &spec, &record)
                }
                _ => error,
            })?;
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
        let status = guest.status()?;
        if status.sealed != 0 {
            check_resets(self).and_then(|()| check_governors())?;
        }
        record.loaded = Some(images.load(guest.file(), created.memory_base)?);
        match crowded {
            true => {
                record.plic_because =
                    Some("its devices and channels leave no PMP entry for interrupt files".into())
            }
            false => guest.choose_interrupts(self, &spec, &mut record)?,
        }
        let has_files = record.files.is_some();
        for device in devices {
            let owned =
                self.pass_through(guest.number(), &status, device, spec.trusted, has_files)?;
            record.owned.push(owned);
        }
        for wish in &spec.channels {
            record
                .channels
                .push(self.join(guest.number(), wish, new_channels)?);
        }
        record.map(self, guest.number(), &status)?;
        if let Some(wanted) = spec.boot.digest.as_ref().filter(|_| !spec.seal_off) {
            Measure::new(self, guest.file(), &status, &record)?
                .check_new(self, &status, &record, wanted)?;
        }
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

    fn reserve(&self, spec: &Spec, traits: u32) -> Result<Create> {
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
                    | match (spec.sealed, spec.seal_off) {
                        (false, _) => 0,
                        (true, false) => CREATE_SEALED,
                        (true, true) => CREATE_SEAL_OFF,
                    }
                    | traits << CREATE_TRAITS_SHIFT,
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

/// Explains that a bare-metal guest cannot have memory where its kernel is linked.
fn misplaced(error: Error, kernel: &str, base: u64, spec: &Spec, record: &Record) -> Error {
    let message = format!("{kernel} is linked for {base:#x}, and {}", error.message());
    let mut remedy = "link it for the address that `khv show --header` prints for a guest that is \
                      created with this kernel and --flat, or make it position-independent (docs/guests.md)"
        .to_owned();
    let offset = base
        .checked_sub(VM_MEMORY_BASE)
        .filter(|&it| it < VM_MEMORY_MAX);
    if let Some(offset) = offset.filter(|_| record.cpus.has("h") && !spec.sealed) {
        // The hypervisor takes 1/128 of a cluster, and at least 512 KiB.
        let mebibytes = (spec.memory + offset) >> 20;
        let cluster = mebibytes + 2 * mebibytes.div_ceil(128);
        remedy = format!(
            "run it as a VM guest: `khv cluster create vms --memory {cluster}M`, and then give it \
             `--cluster vms --machine virt --memory {mebibytes}M`; or {remedy}"
        );
    }
    error.reworded(message).remedy(remedy)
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
