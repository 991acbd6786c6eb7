//! Finding guests and daemons, and asking them.

use std::fs;
use std::path::{Path, PathBuf};

use khv_client::{ErrorKind, GuestRef, Result, control, paths};

use super::text::{Labels, Page};
use super::{daemon, guest};
use crate::board::Board;

/// Something to report on.
#[derive(Clone, Debug)]
pub enum Subject {
    /// A guest and its daemons, while it exists.
    Guest(GuestRef),
    /// The daemon at a socket.
    Socket(PathBuf),
}

/// The metrics of `subjects`. With none, those of every guest, switch and systemd unit.
pub fn collect(subjects: &[Subject]) -> Result<Page> {
    let (mut sockets, mut wanted) = (Vec::new(), Vec::new());
    for subject in subjects {
        match subject {
            Subject::Guest(guest) => wanted.push(guest),
            Subject::Socket(path) => sockets.push(path.clone()),
        }
    }
    let board = if subjects.is_empty() {
        sockets = known_sockets();
        // A machine that only serves QEMU has no board.
        let is_board = sockets.is_empty() || Path::new(paths::BOARD_NODE).exists();
        is_board.then(Board::open)
    } else {
        (!wanted.is_empty()).then(Board::open)
    };
    let label = |path: PathBuf| (Labels::default().and("socket", path.display()), path);
    let (mut page, mut daemons) = (
        Page::default(),
        Vec::from_iter(sockets.into_iter().map(label)),
    );

    if let Some(board) = board.transpose()? {
        let mut guests = match subjects {
            [] => board.guests()?,
            _ => Vec::new(),
        };
        for guest in wanted {
            guests.extend(board.find(guest)?);
        }
        for guest in guests {
            let slots = match guest::describe(&mut page, &board, &guest) {
                // It has been destroyed meanwhile.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                slots => slots?.into_iter(),
            };
            let socket = |slot| paths::control_socket(guest.number(), slot);
            daemons.extend(slots.map(|(labels, slot)| (labels, socket(slot))));
        }
    }
    let answers = control::stats_of_all(daemons.iter().map(|(_, path)| path));
    for ((labels, _), stats) in daemons.iter().zip(answers) {
        daemon::describe(&mut page, labels, stats.ok().as_ref());
    }
    Ok(page)
}

/// The control sockets of the named switches, and of the units that serve QEMU.
fn known_sockets() -> Vec<PathBuf> {
    let switches = Path::new(paths::RUN_DIR).join("switches");
    let units = ["blk", "net", "port", "rng", "switch", "vsock"];
    let units = units.map(|unit| (PathBuf::from(format!("/run/khv-{unit}")), "control"));
    let places = [(switches, "socket.ctl")].into_iter().chain(units);
    let sockets = places.flat_map(|(folder, name)| {
        let instances = fs::read_dir(folder).into_iter().flatten().flatten();
        instances.map(move |instance| instance.path().join(name))
    });
    sockets.filter(|socket| socket.exists()).collect()
}
