//! Opening a file in which a daemon leaves something for its successor.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// Opens or creates a private file for reading and writing. Others may be able to write to its
/// folder, so a link, a special file or another user's file is refused.
pub fn open_own_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    let file = options.custom_flags(nix::libc::O_NOFOLLOW).open(path)?;
    let found = file.metadata()?;
    if !found.is_file() || found.uid() != nix::unistd::geteuid().as_raw() {
        return Err(io::Error::other("it is not a plain file of this user's"));
    }
    Ok(file)
}
