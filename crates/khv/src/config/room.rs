//! Whether the board has the numbers, the harts and the memory for more guests.

use khv_abi::ioctl::{Info, Status};
use khv_abi::refusal::*;
use khv_abi::{FEATURE_PASS_THROUGH, MAX_GUESTS};
use khv_client::{Error, ErrorKind, Hart, Name, Place, Result};
use khv_units::Size;

use super::model::Config;
use crate::board::{Board, Cluster, harts};
use crate::guest::{Spec, explain_for};

/// What the board would have free without some of its guests.
pub struct Room<'a> {
    board: &'a Board,
    info: Info,
    harts: Vec<Hart>,
    clusters: Vec<Cluster>,
    /// The guests that stay.
    guests: Vec<(u32, Status)>,
}

impl<'a> Room<'a> {
    pub fn of(board: &'a Board, leaving: &[u32]) -> Result<Self> {
        let (mut info, mut harts, mut clusters) =
            (board.info()?, board.harts()?, board.clusters()?);
        let mut guests = Vec::new();
        for guest in board.guests()? {
            let status = guest.status()?;
            match clusters.iter_mut().find(|it| it.number == status.cluster) {
                _ if !leaving.contains(&guest.number()) => guests.push((guest.number(), status)),
                Some(cluster) => cluster.unpromised += guest.backing().map_or(0, |it| it.allowance),
                None => {
                    info.pool_free += status.memory_size;
                    // At best, its memory borders on the largest free range.
                    info.largest_free += status.memory_size;
                }
            }
        }
        for user in harts
            .iter_mut()
            .flat_map(|it| [&mut it.guest, &mut it.reserved_for])
        {
            user.take_if(|guest| leaving.contains(guest));
        }
        Ok(Self {
            board,
            info,
            harts,
            clusters,
            guests,
        })
    }

    /// How many harts new guests could be given. The root keeps one.
    fn harts_to_be_had(&self) -> u32 {
        let free =
            |it: &&Hart| it.place != Place::Unusable && it.guest.or(it.reserved_for).is_none();
        (self.harts.iter().filter(free).count() as u32).saturating_sub(1)
    }

    /// The refusals that creating this guest would meet.
    pub fn check(&self, spec: &Spec) -> Vec<Error> {
        let mut problems = Vec::from_iter(
            self.board
                .check_name(spec, self.guests.iter().map(|it| it.0))
                .err(),
        );
        let mut refusals = Vec::new();
        let taken = |number: u32| self.guests.iter().any(|it| it.0 == number);
        if spec.number.map_or((1..=MAX_GUESTS).all(taken), taken) {
            refusals.push((REFUSED_GUEST_EXISTS, spec.number.unwrap_or(0).into()));
        }
        match spec.cluster.as_ref().map(|name| {
            (
                name,
                self.clusters.iter().find(|it| it.name == name.as_str()),
            )
        }) {
            None if spec.memory > self.info.largest_free => {
                refusals.push((REFUSED_NO_MEMORY, self.info.largest_free))
            }
            Some((_, Some(it))) if spec.assured() > it.unpromised => {
                refusals.push((REFUSED_CLUSTER_FULL, it.unpromised))
            }
            Some((name, None)) => problems.extend(self.board.cluster(name).err()),
            _ => {}
        }
        if (self.guests.iter())
            .any(|(_, it)| it.cluster == 0 && overlaps(spec, it.memory_base, it.memory_size))
        {
            refusals.push((REFUSED_RANGE, 0));
        }
        if !spec.devices.is_empty() && !self.board.has(FEATURE_PASS_THROUGH) {
            refusals.push((REFUSED_NOT_BUILT, 0));
        }
        problems.extend(crate::guest::check_interrupts(self.board, spec).err());
        for id in harts::ids(spec.hart_ids) {
            let reason = match self.harts.iter().find(|it| it.hart == id) {
                Some(it) if it.guest.or(it.reserved_for).is_some() => REFUSED_HART_IN_USE,
                Some(it) if it.place != Place::Unusable => continue,
                _ => REFUSED_HART_UNUSABLE,
            };
            refusals.push((reason, id.into()));
        }
        let roots = harts::mask(
            self.harts
                .iter()
                .filter(|it| it.place == Place::Root)
                .map(|it| it.hart),
        );
        if spec.hart_ids != 0 && roots & !spec.hart_ids == 0 {
            refusals.extend(
                harts::ids(roots)
                    .last()
                    .map(|id| (REFUSED_HART_LAST, id.into())),
            );
        } else if spec.hart_ids == 0 && spec.harts > self.harts_to_be_had() {
            refusals.push((REFUSED_NO_HARTS, self.harts_to_be_had().into()));
        }
        let errors = refusals
            .into_iter()
            .filter_map(|(reason, detail)| khv_client::explain(Refusal { reason, detail }));
        problems.extend(errors.map(|error| explain_for(spec, self.board.name_holders(error))));
        problems
    }

    /// What is lacking for all these guests together.
    pub fn check_totals(&self, guests: &[(String, Config)]) -> Vec<Error> {
        let specs = || guests.iter().map(|(_, config)| &config.spec);
        let mut problems = Vec::new();
        let mut lack = |kind, asked: String, there: String| {
            problems.push(Error::new(
                kind,
                format!("together they ask for {asked}, but only {there} can be had"),
            ));
        };
        let clusters = self
            .clusters
            .iter()
            .map(|it| (Some(it.name.as_str()), it.unpromised));
        for (cluster, free) in [(None, self.info.pool_free)].into_iter().chain(clusters) {
            let there = specs().filter(|spec| spec.cluster.as_ref().map(Name::as_str) == cluster);
            let memory = there.fold(0, |sum: u64, spec| sum.saturating_add(spec.assured()));
            if memory > free {
                let of = cluster.map_or("memory".into(), |name| format!("cluster {name}"));
                lack(
                    ErrorKind::NoMemory,
                    format!("{} of {of}", Size(memory)),
                    Size(free).to_string(),
                );
            }
        }
        let harts: u32 = specs().map(|spec| spec.harts).sum();
        if harts > self.harts_to_be_had() {
            lack(
                ErrorKind::NoHarts,
                harts::count(harts),
                self.harts_to_be_had().to_string(),
            );
        }
        let numbers = MAX_GUESTS as usize - self.guests.len();
        if guests.len() > numbers {
            lack(
                ErrorKind::Exhausted,
                format!("{} guest numbers", guests.len()),
                numbers.to_string(),
            );
        }
        problems
    }
}

/// The guests whose fixed memory overlaps another's. That needs no board.
pub fn check_overlaps(guests: &[(String, Config)]) -> Vec<Error> {
    let mut problems = Vec::new();
    for (index, (label, Config { spec, .. })) in guests.iter().enumerate() {
        let clashes = |other: &Config| {
            spec.memory_base
                .is_some_and(|base| overlaps(&other.spec, base, spec.memory))
        };
        problems.extend(
            guests[index + 1..]
                .iter()
                .filter(|(_, other)| clashes(other))
                .map(|(other, _)| {
                    Error::new(
                        ErrorKind::Busy,
                        format!("the memory of {other} overlaps that of {label}"),
                    )
                    .remedy("move one memory_base")
                }),
        );
    }
    problems
}

fn overlaps(spec: &Spec, base: u64, size: u64) -> bool {
    let touches =
        |own: u64| own < base.saturating_add(size) && base < own.saturating_add(spec.memory);
    spec.cluster.is_none() && spec.memory_base.is_some_and(touches)
}
