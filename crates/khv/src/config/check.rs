//! Finds what would keep guests from running together, and changes nothing.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use khv_abi::MAX_GUESTS;
use khv_abi::refusal::*;
use khv_abi::sbi::{HART_ROOT, HART_UNUSABLE};
use khv_backing::Layer;
use khv_units::Size;
use rustix::fs::Access;

use super::{Config, Device};
use crate::run::find_program;
use crate::{Board, Error, Name, Result, Slot, Spec, harts, refusal};

/// Something that only one device or guest may have, unless all who have it only read it.
struct Claim {
    /// Equal for two claims on the same thing.
    key: String,
    what: String,
    holder: String,
    shared: bool,
}

/// Every problem of these guests, each with the label beside its guest: their own, their conflicts
/// with each other, and given a board, with what is on it now.
pub fn check(guests: &[(String, Config)], board: Option<&Board>) -> Result<Vec<Error>> {
    let mut problems = Vec::new();
    let mut claims = board.map(running_claims).transpose()?.unwrap_or_default();
    for (index, (label, config)) in guests.iter().enumerate() {
        let mut own = config.guest().validate().err().unwrap_or_default();
        if config.spec.cluster.is_none()
            && config.devices.iter().any(|it| it.kind.table == "balloon")
        {
            own.push(Error::new("only a VM guest can have a balloon").remedy("name a cluster"));
        }
        let mut backing = Vec::new();
        for device in &config.devices {
            match check_device(device).and_then(|()| device.backing_files()) {
                Ok(layers) => {
                    backing.extend(layers.iter().filter_map(|it| backing_claim(label, it)))
                }
                Err(error) => own.push(error.context(device)),
            }
            // Without a board, this may not be the machine that is to run the daemons.
            let share = (device.kind.table == "share").then_some("virtiofsd");
            let passt = device.get("user").map(|_| "passt");
            let programs = [device.kind.command[0]]
                .into_iter()
                .chain(share)
                .chain(passt);
            own.extend(
                programs
                    .filter(|_| board.is_some())
                    .filter_map(|name| find_program(name).err()),
            );
        }
        for claim in claims_of(index, label, config).into_iter().chain(backing) {
            let clashes =
                |other: &&Claim| other.key == claim.key && !(other.shared && claim.shared);
            own.extend(
                claims
                    .iter()
                    .find(clashes)
                    .map(|other| clash(&claim, other)),
            );
            claims.push(claim);
        }
        if let Some(board) = board {
            own.extend(check_room(board, &config.spec)?);
        }
        own.dedup();
        problems.extend(own.into_iter().map(|problem| problem.context(label)));
    }
    if let Some(board) = board.filter(|_| guests.len() > 1) {
        problems.extend(check_totals(board, guests)?);
    }
    Ok(problems)
}

fn clash(claim: &Claim, other: &Claim) -> Error {
    let error = Error::new(match claim.holder == other.holder {
        true => format!("{} is used twice", claim.what),
        false => format!("{} is also used by {}", claim.what, other.holder),
    });
    match claim.key.starts_with("file ") {
        true => error.remedy("give each its own copy, or make every use read_only"),
        false => error.remedy("change one of the two"),
    }
}

fn check_device(device: &Device) -> Result<()> {
    if let Some(folder) = device
        .get("uds_path")
        .and_then(|socket| Path::new(socket).parent())
        && !folder.is_dir()
    {
        return Err(
            Error::new(format!("there is no folder {}", folder.display())).remedy("make it"),
        );
    }
    if device
        .get("mount")
        .is_some_and(|mount| mount != "off" && !mount.starts_with('/'))
    {
        return Err(Error::new(
            "mount must be an absolute path in the guest, or \"off\"",
        ));
    }
    let Some(path) = device.get("path") else {
        return Ok(());
    };
    let found = fs::metadata(path).map_err(|error| {
        Error::from(error).remedy(match device.kind.table {
            "vhost_user" => "start its backend first",
            _ => "check its path; a relative one starts at the folder of the guest's file",
        })
    });
    let found = found?.file_type();
    let (fits, wanted) = match device.kind.table {
        "share" => (found.is_dir(), "a folder"),
        "vhost_user" => (found.is_socket(), "a socket"),
        _ => (
            found.is_file() || found.is_block_device(),
            "a file or a block device",
        ),
    };
    if !fits {
        return Err(Error::new(format!("it is not {wanted}")));
    }
    rustix::fs::access(path, Access::READ_OK)?;
    if device.kind.table == "disk" && device.get("read_only").is_none() {
        rustix::fs::access(path, Access::WRITE_OK)
            .map_err(|error| Error::from(error).remedy("make it writable, or set read_only"))?;
    }
    Ok(())
}

/// The same for every path to one file.
fn file_key(path: impl AsRef<Path>) -> Option<String> {
    fs::metadata(path)
        .ok()
        .map(|file| format!("file {} {}", file.dev(), file.ino()))
}

/// A write to a backing file would corrupt every image above it.
fn backing_claim(label: &str, layer: &Layer) -> Option<Claim> {
    Some(Claim {
        key: file_key(&layer.real)?,
        what: format!("the backing file {:?}", layer.real),
        holder: label.into(),
        shared: true,
    })
}

fn claims_of(index: usize, label: &str, config: &Config) -> Vec<Claim> {
    let claim = |key, what, shared| Claim {
        key,
        what,
        holder: label.into(),
        shared,
    };
    let global = |what: String| claim(what.clone(), what, false);
    let local = |what: String| claim(format!("{index} {what}"), what, false);

    let spec = &config.spec;
    let mut claims: Vec<_> = harts::ids(spec.hart_ids)
        .map(|id| global(format!("hart {id}")))
        .collect();
    claims.extend(
        spec.name
            .iter()
            .map(|name| global(format!("the name {name}"))),
    );
    claims.extend(
        spec.number
            .map(|number| global(format!("the number {number}"))),
    );
    for device in &config.devices {
        claims.push(local(format!("slot {}", device.slot)));
        for name in ["tag", "serial", "mount"] {
            let value = device
                .get(name)
                .filter(|value| (name, *value) != ("mount", "off"));
            claims.extend(value.map(|value| local(format!("the {name} {value}"))));
        }
        for name in ["tap", "mac", "uds_path", "guest_cid"] {
            claims.extend(
                device
                    .get(name)
                    .map(|value| global(format!("the {name} {value}"))),
            );
        }
        match (device.kind.table, device.get("path")) {
            ("disk", Some(path)) => claims.extend(file_key(path).map(|key| {
                claim(
                    key,
                    format!("the disk {path}"),
                    device.get("read_only").is_some(),
                )
            })),
            ("vhost_user", Some(path)) => claims.push(global(format!("the socket {path}"))),
            _ => {}
        }
    }
    claims
}

/// What the guests on the board have, as far as their slots' identities tell.
fn running_claims(board: &Board) -> Result<Vec<Claim>> {
    let mut claims = Vec::new();
    for guest in board.guests()? {
        for slot in Slot::all(&guest.status()?)
            .into_iter()
            .filter(|slot| slot.state != "no-daemon")
        {
            let (key, shared) = match slot.identity.split_once(':') {
                // Whether its daemon writes is not known here; if so, the disk's lock will refuse us.
                Some(("blk", path)) => (file_key(path), true),
                Some(("net", tap)) => (Some(format!("the tap {tap}")), false),
                Some(("vsock", path)) => (Some(format!("the uds_path {path}")), false),
                Some(("vhost-user", path)) => (Some(format!("the socket {path}")), false),
                _ => continue,
            };
            let holder = board.title(guest.number());
            claims.extend(key.map(|key| Claim {
                key,
                what: String::new(),
                holder,
                shared,
            }));
        }
    }
    Ok(claims)
}

/// How many harts a new guest could be given.
fn harts_to_be_had(board: &Board) -> Result<u32> {
    let harts = board.harts()?;
    let free = harts.iter().filter(|(_, hart)| {
        hart.place != HART_UNUSABLE && hart.runs == 0 && hart.reserved_for == 0
    });
    Ok((free.count() as u32).saturating_sub(1))
}

/// The refusals that creating this guest would meet.
fn check_room(board: &Board, spec: &Spec) -> Result<Vec<Error>> {
    let (info, list) = (board.info()?, board.harts()?);
    let mut refusals = Vec::new();
    let taken = |number: u32| info.guests >> number & 1 != 0;
    if spec.number.map_or((1..=MAX_GUESTS).all(taken), taken) {
        refusals.push((REFUSED_GUEST_EXISTS, 0));
    }
    let cluster = spec.cluster.as_ref().map(|name| board.cluster(name));
    match &cluster {
        None if spec.memory > info.largest_free => {
            refusals.push((REFUSED_NO_MEMORY, info.largest_free))
        }
        Some(Ok(cluster)) if assured(spec) > cluster.unpromised => {
            refusals.push((REFUSED_CLUSTER_FULL, cluster.unpromised))
        }
        _ => {}
    }
    for guest in board.guests()? {
        let other = guest.status()?;
        if other.cluster == 0 && overlaps(spec, other.memory_base, other.memory_size) {
            refusals.push((REFUSED_RANGE, 0));
        }
    }
    for id in harts::ids(spec.hart_ids) {
        let reason = match list
            .iter()
            .find(|(other, _)| *other == id)
            .map(|(_, hart)| hart)
        {
            Some(hart) if hart.runs != 0 || hart.reserved_for != 0 => REFUSED_HART_IN_USE,
            Some(hart) if hart.place != HART_UNUSABLE => continue,
            _ => REFUSED_HART_UNUSABLE,
        };
        refusals.push((reason, id.into()));
    }
    let roots = list.iter().filter(|(_, hart)| hart.place == HART_ROOT);
    let roots = roots.fold(0, |mask: u64, (id, _)| mask | 1 << id);
    if spec.hart_ids != 0 && roots & !spec.hart_ids == 0 {
        refusals.extend(
            harts::ids(roots)
                .last()
                .map(|id| (REFUSED_HART_LAST, id.into())),
        );
    } else if spec.hart_ids == 0 && spec.harts > harts_to_be_had(board)? {
        refusals.push((REFUSED_NO_HARTS, harts_to_be_had(board)?.into()));
    }
    let explain =
        |(reason, detail)| refusal::explain(board, Refusal { reason, detail }, Some(spec));
    Ok(board
        .check_name(spec)
        .err()
        .into_iter()
        .chain(cluster.and_then(Result::err))
        .chain(refusals.into_iter().filter_map(explain))
        .collect())
}

/// The memory that must be there for a guest.
fn assured(spec: &Spec) -> u64 {
    spec.min_memory.unwrap_or(spec.memory)
}

fn overlaps(spec: &Spec, base: u64, size: u64) -> bool {
    spec.cluster.is_none()
        && spec.memory_base.is_some_and(|own| {
            own < base.saturating_add(size) && base < own.saturating_add(spec.memory)
        })
}

fn check_totals(board: &Board, guests: &[(String, Config)]) -> Result<Vec<Error>> {
    let specs = || guests.iter().map(|(_, config)| &config.spec);
    let memory_in = |cluster: Option<&str>| {
        let there = specs().filter(|spec| spec.cluster.as_ref().map(Name::as_str) == cluster);
        there.fold(0, |sum: u64, spec| sum.saturating_add(assured(spec)))
    };
    let memory = memory_in(None);
    let harts: u32 = specs().map(|spec| spec.harts).sum();
    let (info, to_be_had) = (board.info()?, harts_to_be_had(board)?);
    let numbers = (MAX_GUESTS - info.guests.count_ones()) as usize;

    let mut problems = Vec::new();
    let mut lack = |asked: String, there: String| {
        problems.push(Error::new(format!(
            "together they ask for {asked}, but only {there} can be had"
        )));
    };
    if memory > info.pool_free {
        lack(
            format!("{} of memory", Size(memory)),
            Size(info.pool_free).to_string(),
        );
    }
    for cluster in board.clusters()? {
        let memory = memory_in(Some(&cluster.name));
        if memory > cluster.unpromised {
            lack(
                format!("{} of cluster {}", Size(memory), cluster.name),
                Size(cluster.unpromised).to_string(),
            );
        }
    }
    if harts > to_be_had {
        lack(harts::count(harts), to_be_had.to_string());
    }
    if guests.len() > numbers {
        lack(
            format!("{} guest numbers", guests.len()),
            numbers.to_string(),
        );
    }
    for (index, (label, config)) in guests.iter().enumerate() {
        let Some(base) = config.spec.memory_base else {
            continue;
        };
        let later = guests[index + 1..].iter();
        let clashing = later.filter(|(_, other)| overlaps(&other.spec, base, config.spec.memory));
        problems.extend(clashing.map(|(other, _)| {
            Error::new(format!("the memory of {other} overlaps that of {label}"))
                .remedy("move one memory_base")
        }));
    }
    Ok(problems)
}
