//! Opening a macvtap by its name.

use std::fs::{File, TryLockError};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use khv_options::library::net::Macvtap;
use nix::sys::stat::{major, minor};

use crate::{Error, ErrorKind, Result, error};

/// Each opening of its device node is one more queue.
pub(super) fn open_queues(name: &str, pairs: u16) -> Result<Vec<OwnedFd>> {
    let found = Macvtap::find(name).ok_or_else(|| {
        let problem = format!("/sys does not show the macvtap {name}");
        Error::new(ErrorKind::NotFound, problem).remedy("mount sysfs in this network namespace")
    })?;
    let (node, (wanted_major, wanted_minor)) = (found.node.display(), found.device);
    // The node is named for the interface's index, which another namespace's may share.
    let device = found.node.metadata().map(|it| it.rdev()).ok();
    if device.map(|it| (major(it), minor(it))) != Some(found.device) {
        let problem = format!("{node} is not the device node of the macvtap {name}");
        return Err(Error::new(ErrorKind::NotFound, problem).remedy(format!(
            "make it with `mknod {node} c {wanted_major} {wanted_minor}`, or give --tap-fd"
        )));
    }
    let open = || {
        let opened = File::options().read(true).write(true).open(&found.node);
        opened.map_err(|error| {
            let remedy = format!("run as root, or give this user {node}");
            error::cannot(&format!("open the macvtap {name}"), error, &remedy)
        })
    };
    // Linux would share the frames between two programs. `kill` returns before its victim has
    // closed its queues, so a holder gets a moment to vanish.
    for _ in 0..25 {
        let first = open()?;
        if !matches!(first.try_lock(), Err(TryLockError::WouldBlock)) {
            let queues = [Ok(first)].into_iter().chain((1..pairs).map(|_| open()));
            return queues.map(|queue| queue.map(Into::into)).collect();
        }
        drop(first);
        std::thread::sleep(Duration::from_millis(20));
    }
    Err(
        Error::new(ErrorKind::Busy, format!("the macvtap {name} is in use"))
            .remedy("stop the program that has it open, or make another"),
    )
}
