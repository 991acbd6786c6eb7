//! Which guests and clusters the board has.

use khv_abi::ioctl::{Clusters, Status};
use khv_client::{BoardNode, GuestNode, Name, Result, sys};
use serde::{Deserialize, Serialize};

use super::harts;

/// A range of physical addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Range {
    /// The first address.
    pub base: u64,
    /// How many bytes.
    pub size: u64,
}

/// One cluster. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cluster {
    /// The module's number for it.
    #[serde(skip)]
    pub number: u64,
    /// Its name.
    pub name: String,
    /// All its memory.
    pub memory: u64,
    /// Where that is.
    pub ranges: Vec<Range>,
    /// What the hypervisor keeps for itself.
    pub hypervisor: u64,
    /// What backs no guest's page just now.
    pub free: u64,
    /// What no guest has been promised, and so a new one can be.
    pub unpromised: u64,
    /// The guests that live in it.
    pub guests: Vec<u32>,
}

/// Every guest, by number.
pub fn guests(board: &BoardNode) -> Result<Vec<GuestNode>> {
    let numbers = harts::ids(board.info()?.guests.into());
    numbers
        .filter_map(|number| GuestNode::find(number).transpose())
        .collect()
}

/// Every guest's number and status.
pub fn statuses(board: &BoardNode) -> Result<Vec<(u32, Status)>> {
    let guests = guests(board)?.into_iter();
    guests
        .map(|guest| Ok((guest.number(), guest.status()?)))
        .collect()
}

/// The name in a guest's record.
pub fn name(board: &BoardNode, guest: u32) -> Option<Name> {
    #[derive(Deserialize)]
    struct Named {
        name: Option<Name>,
    }
    serde_json::from_slice::<Named>(&board.read_note(guest).ok()?)
        .ok()?
        .name
}

/// Such as `guest 1` or `guest 2 (web)`.
pub fn title(board: &BoardNode, guest: u32) -> String {
    match name(board, guest) {
        Some(name) => format!("guest {guest} ({name})"),
        None => format!("guest {guest}"),
    }
}

/// Every cluster.
pub fn clusters(board: &BoardNode) -> Result<Vec<Cluster>> {
    let all = (1..).zip(board.query::<Clusters>()?.clusters);
    let clusters = all
        .filter(|(_, info)| info.name[0] != 0)
        .map(|(number, info)| {
            let ranges = info.ranges.iter().filter(|range| range.size != 0);
            let guests = statuses(board)?
                .into_iter()
                .filter(|(_, it)| it.cluster == number);
            Ok(Cluster {
                number,
                name: sys::text(&info.name),
                memory: ranges.clone().map(|range| range.size).sum(),
                ranges: ranges
                    .map(|it| Range {
                        base: it.base,
                        size: it.size,
                    })
                    .collect(),
                hypervisor: info.hypervisor,
                free: info.free,
                unpromised: info.unpromised,
                guests: guests.map(|(number, _)| number).collect(),
            })
        });
    clusters.collect()
}
