//! Adds to a refusal who holds what was asked for.

use khv_abi::ioctl::{Channels, Status};
use khv_abi::refusal::*;
use khv_client::{BoardNode, Error, sys};
use khv_units::Size;

use super::census::{self, title};
use super::harts;

pub fn name_holders(board: &BoardNode, error: Error) -> Error {
    let Refusal { reason, detail } = error.refusal();
    let guest = || title(board, detail as u32);
    match reason {
        REFUSED_GUEST_EXISTS => error.reworded(format!("{} exists", guest())),
        REFUSED_CLUSTER_IN_USE => error.reworded(format!("{} lives in it", guest())),
        REFUSED_CHANNEL_IN_USE if detail != 0 => error.reworded(format!("{} is a member", guest())),
        REFUSED_DEVICE_OWNED if detail != 0 => error.reworded(format!("{} owns it", guest())),
        REFUSED_NO_MEMORY => error.remedy(of_memory(board, "ask for less")),
        REFUSED_RANGE => error.remedy(of_memory(board, "choose another address")),
        REFUSED_NO_HARTS => {
            let error = error.reworded(format!("only {} can be had", harts::count(detail)));
            let count = |it: &Status| {
                Some(harts::count(
                    (it.reserved_harts | it.running_harts).count_ones(),
                ))
            };
            match &holders(board, count).join(", ")[..] {
                "" => error,
                held => error.remedy(format!(
                    "{held}, and the root keeps one; ask for fewer, or resize or destroy a guest"
                )),
            }
        }
        REFUSED_HART_IN_USE => {
            let mut harts = board.harts().unwrap_or_default().into_iter();
            let hart = harts.find(|it| u64::from(it.hart) == detail);
            match hart.and_then(|it| it.guest.or(it.reserved_for)) {
                Some(user) => {
                    error.reworded(format!("hart {detail} is in use by {}", title(board, user)))
                }
                None => error,
            }
        }
        _ => error,
    }
}

/// What each guest holds, by `describe`.
fn holders(board: &BoardNode, describe: impl Fn(&Status) -> Option<String>) -> Vec<String> {
    let guests = census::statuses(board).unwrap_or_default().into_iter();
    let holding = |(number, status)| {
        Some(format!(
            "{} holds {}",
            title(board, number),
            describe(&status)?
        ))
    };
    guests.filter_map(holding).collect()
}

pub fn of_memory(board: &BoardNode, or: &str) -> String {
    let mut held = holders(board, |it| {
        (it.cluster == 0).then(|| format!("{} at {:#x}", Size(it.memory_size), it.memory_base))
    });
    let clusters = census::clusters(board).unwrap_or_default().into_iter();
    held.extend(clusters.map(|it| format!("cluster {} holds {}", it.name, Size(it.memory))));
    let channels = board.query::<Channels>().map(|it| it.channels);
    let channels = channels.iter().flatten().filter(|it| it.name[0] != 0);
    held.extend(channels.map(|it| {
        format!(
            "channel {} holds {} at {:#x}",
            sys::text(&it.name),
            Size(it.memory.size),
            it.memory.base
        )
    }));
    let pool = Size(board.info().map_or(0, |info| info.pool_size));
    match &held.join(", ")[..] {
        "" => format!("the pool has {pool}; {or}, or enlarge it (docs/boards.md)"),
        held => format!("{held}; {or}, destroy a guest, or enlarge the pool (docs/boards.md)"),
    }
}
