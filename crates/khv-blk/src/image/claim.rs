//! Keeping a guest from writing to storage that the host itself uses.
//!
//! File systems, swap, md and device-mapper each hold their block device exclusively, which also
//! covers the disk that a partition is on. An exclusive open fails while one of them does, and
//! keeps them all out afterwards.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use super::lock_call;
use super::open::open_file;
use crate::{Config, Error, error};
use nix::libc;

/// A daemon locks this byte of a device that it holds, past those that QEMU uses. It cannot give the
/// device up while its file is open, so a migration's target has to tell it from a file system.
const HELD_BY_DAEMON: i64 = 300;

/// How long a migration's target waits for a daemon that may be its own dying predecessor.
const TARGET_PATIENCE: Duration = Duration::from_secs(1);

/// Opens the block device at `path` for writing. `reader` is the same device, already open.
pub(super) fn claim_device(path: &Path, reader: &File, config: &Config) -> io::Result<File> {
    let patience = match config.migratable {
        true => config.lock_timeout.min(TARGET_PATIENCE),
        false => config.lock_timeout,
    };
    let start = Instant::now();
    loop {
        match open_file(path, true, libc::O_EXCL) {
            Ok(file) => {
                let lock = libc::F_OFD_SETLK;
                lock_call(file.as_fd(), lock, libc::F_RDLCK, HELD_BY_DAEMON, 1)?;
                return Ok(file);
            }
            Err(error) if error.kind() != io::ErrorKind::ResourceBusy => return Err(error),
            // A killed daemon holds the device until its last request has ended.
            Err(_) if start.elapsed() < patience => std::thread::sleep(Duration::from_millis(5)),
            Err(busy) => {
                let test = libc::F_OFD_GETLK;
                return match lock_call(reader.as_fd(), test, libc::F_WRLCK, HELD_BY_DAEMON, 1)? {
                    libc::F_UNLCK => Err(busy),
                    // The image's lock decides between the two daemons.
                    _ => open_file(path, true, 0),
                };
            }
        }
    }
}

/// Refuses an image that the host uses through a loop device, as after `mount -o loop`.
pub(super) fn check_loop_devices(path: &Path) -> Result<(), Error> {
    let (Ok(image), Ok(disks)) = (path.canonicalize(), fs::read_dir("/sys/block")) else {
        return Ok(());
    };
    let line = [image.as_os_str().as_encoded_bytes(), b"\n"].concat();
    for disk in disks.flatten() {
        if !fs::read(disk.path().join("loop/backing_file")).is_ok_and(|backing| backing == line) {
            continue;
        }
        let device = Path::new("/dev").join(disk.file_name());
        // A device that this user may not open cannot be shown to be idle.
        if let Err(error) = open_file(&device, false, libc::O_EXCL) {
            let device = device.display();
            let cause = match error.kind() {
                io::ErrorKind::ResourceBusy => {
                    format!("the host has it mounted or in use as {device}")
                }
                _ => format!("it is attached to {device}, which may be mounted ({error})"),
            };
            return Err(error::image(
                path,
                cause,
                format!("unmount it and run `losetup --detach {device}`, or add --read-only"),
            ));
        }
    }
    Ok(())
}
