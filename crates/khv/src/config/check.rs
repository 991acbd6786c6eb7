//! Finds what would keep guests from running together, and changes nothing.

use khv_client::control::{self, Claim};
use khv_client::{Error, ErrorKind, Result, SlotState, paths};
use khv_options::library::balloon::check_size;
use khv_options::{Resource, balloon};

use super::device::Device;
use super::model::Config;
use super::room::{Room, check_overlaps};
use crate::board::{Board, harts, owned};
use crate::guest::Spec;

/// Every problem of these guests, each with the label beside its guest: their own, their conflicts
/// with each other, and given a board, with what is on it now.
///
/// The guests on the board whose numbers are in `own` are to be replaced by these, so what they hold
/// counts as free.
pub fn check(
    guests: &[(String, Config)],
    board: Option<&Board>,
    own: &[u32],
) -> Result<Vec<Error>> {
    let room = board.map(|board| Room::of(board, own)).transpose()?;
    let mut claims = board
        .map(|board| running_claims(board, own))
        .transpose()?
        .unwrap_or_default();
    let mut problems = Vec::new();
    for (index, (label, config)) in guests.iter().enumerate() {
        let spec = &config.spec;
        let mut found = config.guest().validate().err().unwrap_or_default();
        let mut wanted = guest_claims(spec);
        for device in &config.devices {
            found.extend(check_fit(spec, device).err());
            let resources = check_device(device, board.is_some()).unwrap_or_else(|error| {
                found.push(error.context(device));
                Vec::new()
            });
            let labels = resources.iter().filter_map(|resource| match resource {
                Resource::Label(key, value) => Some(format!("the {key} {value}")),
                _ => None,
            });
            // These need only differ within one guest.
            wanted.extend(
                [format!("slot {}", device.slot)]
                    .into_iter()
                    .chain(labels)
                    .map(|what| {
                        let mut claim = Claim::new(what);
                        claim.key += &format!(" of {index}");
                        claim
                    }),
            );
            wanted.extend(resources.iter().filter_map(Resource::claim));
        }
        for claim in wanted {
            let rival = claims.iter().find(|(other, _)| claim.clashes_with(other));
            found.extend(rival.map(|rival| clash(&claim, label, rival)));
            claims.push((claim, label.clone()));
        }
        if let Some(room) = &room {
            found.extend(
                spec.devices
                    .iter()
                    .filter_map(|it| owned::Device::find(board?, it).err()),
            );
            found.extend(room.check(spec));
        }
        found.dedup();
        problems.extend(found.into_iter().map(|problem| problem.context(label)));
    }
    problems.extend(
        room.filter(|_| guests.len() > 1)
            .iter()
            .flat_map(|it| it.check_totals(guests)),
    );
    problems.extend(check_overlaps(guests));
    problems.extend(super::channel::check(guests, board)?);
    Ok(problems)
}

fn clash(claim: &Claim, label: &str, (other, holder): &(Claim, String)) -> Error {
    let mut problem = match label == holder {
        true => format!("{} is used twice", claim.what),
        false => format!("{} is also used by {holder}", claim.what),
    };
    if other.what != claim.what {
        problem += &format!(", as {}", other.what);
    }
    let error = Error::new(ErrorKind::Busy, problem);
    match claim.key.starts_with(&claim.what) {
        true => error.remedy("change one of the two"),
        false => error.remedy("give each its own copy, or make every use read_only"),
    }
}

/// What a daemon would refuse in its files, or else what it uses. Without a board, this may not be
/// the machine that is to run it.
fn check_device(device: &Device, on_board: bool) -> Result<Vec<Resource>> {
    let options = device.any_options();
    let resources = options.resources()?;
    resources.iter().try_for_each(Resource::check_file)?;
    options.check_contents()?;
    if on_board {
        paths::find_program(device.kind.program)?;
        options.flags().check_machine()?;
        resources.iter().try_for_each(Resource::check_machine)?;
    }
    Ok(resources)
}

/// What a daemon would refuse in its guest.
fn check_fit(spec: &Spec, device: &Device) -> Result<()> {
    if spec.sealed && spec.shared_size() == 0 {
        return Err(Error::invalid(format!("it is sealed and shares no memory, so it cannot have its {}", device.kind.table))
            .remedy("give it at least 4M of memory and some shared_memory, or no device and console = false"));
    }
    match device
        .options::<balloon::Options>()
        .map(|it| it.settings.size)
    {
        Some(_) if spec.cluster.is_none() => {
            Err(Error::invalid("only a VM guest can have a balloon").remedy("name a cluster"))
        }
        Some(Some(size)) => check_size(size, spec.min_memory.unwrap_or(0), spec.memory)
            .map_err(|it| it.context(device)),
        _ => Ok(()),
    }
}

fn guest_claims(spec: &Spec) -> Vec<Claim> {
    let harts = harts::ids(spec.hart_ids).map(|id| format!("hart {id}"));
    let name = spec.name.iter().map(|name| format!("the name {name}"));
    let number = spec.number.map(|number| format!("the number {number}"));
    let owned = spec
        .devices
        .iter()
        .map(|device| format!("the device {}", device.trim_end_matches('/')));
    harts
        .chain(name)
        .chain(number)
        .chain(owned)
        .map(Claim::new)
        .collect()
}

/// What the guests on the board own, and what their daemons say that they use, with each guest's title.
fn running_claims(board: &Board, own: &[u32]) -> Result<Vec<(Claim, String)>> {
    let (mut claims, mut sockets) = (Vec::new(), Vec::new());
    for guest in board
        .guests()?
        .iter()
        .filter(|it| !own.contains(&it.number()))
    {
        let (number, title) = (guest.number(), board.title(guest.number()));
        let owned = board
            .record(number)
            .map(|it| it.owned)
            .unwrap_or_default()
            .into_iter();
        claims
            .extend(owned.map(|it| (Claim::new(format!("the device {}", it.path)), title.clone())));
        let served = guest
            .slots()?
            .into_iter()
            .filter(|it| it.state == SlotState::Ready);
        sockets.extend(served.map(|it| (paths::control_socket(number, it.slot), title.clone())));
    }
    let answers = control::stats_of_all(sockets.iter().map(|(path, _)| path));
    for (stats, (_, title)) in answers.into_iter().zip(sockets) {
        // One that does not answer keeps its locks, so a rival's daemon will still be refused.
        claims.extend(
            stats
                .unwrap_or_default()
                .claims
                .into_iter()
                .map(|it| (it, title.clone())),
        );
    }
    Ok(claims)
}
