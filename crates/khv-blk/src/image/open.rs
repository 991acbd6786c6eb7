//! Opening a path that may be leased, or may be no file at all.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc;

/// Opens `path` with further `flags`. It waits for the holder of a lease, and not for a FIFO's peer.
pub(super) fn open_file(path: &Path, writable: bool, flags: i32) -> io::Result<File> {
    let open = |flags| {
        let mut options = OpenOptions::new();
        options.read(true).write(writable).custom_flags(flags);
        options.open(path)
    };
    match open(flags | libc::O_NONBLOCK) {
        // The kernel has told the holder, and breaks the lease after fs.lease-break-time.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            let path = path.display();
            tracing::info!("waiting for another program to give up its lease on {path}");
            open(flags)
        }
        opened => opened,
    }
}
