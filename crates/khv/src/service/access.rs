//! Lets the daemons' group at a guest's files.
//!
//! Each daemon has a user of its own for as long as it runs, so no file can belong to it. Files are
//! opened to the group that all daemons share, and each unit is shown only its own.

use std::fs::{self, DirBuilder, FileType};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::output;
use crate::config::{Config, Device};
use crate::{Context, Error, Result, note};

const GROUP: &str = "group:khv:";

/// An entry for the group in a file's access control list.
#[derive(Debug)]
pub(super) struct Grant {
    pub path: PathBuf,
    /// Such as `rw`.
    pub rights: &'static str,
}

impl Grant {
    /// A failure is only reported: the file's mode may well be enough, and if not, its daemon says so.
    pub fn apply(&self) {
        if let Err(error) = self.try_apply() {
            note(error.context(format!("cannot open {:?} to the group khv", self.path)));
        }
    }

    fn try_apply(&self) -> Result<()> {
        let acl = |program| {
            let mut command = Command::new(program);
            command.env("LC_ALL", "C");
            command
        };
        // A reader must not take away what a writer of the same file was given.
        if self.rights == "r"
            && (self.path.metadata()?.mode() & 0o004 != 0
                || output(acl("getfacl").arg(&self.path))?.contains(&format!("\n{GROUP}r")))
        {
            return Ok(());
        }
        let entry = format!("--modify={GROUP}{}", self.rights);
        output(acl("setfacl").arg(entry).arg(&self.path)).map(drop)
    }
}

/// Opens a guest's device node and the folder of its sockets. udev would come too late.
pub(super) fn open_guest(number: u32) -> Result<()> {
    let sockets = khv_daemon::run_dir(number);
    fs::create_dir_all(&sockets).context(|| sockets.display())?;
    [(node(number), "rw"), (sockets, "rwx")]
        .into_iter()
        .try_for_each(|(path, rights)| Grant { path, rights }.try_apply())
        .map_err(|error| {
            let error = error.context(format!("cannot open guest {number} to the group khv"));
            error.remedy("install the package acl, and run systemd-sysusers")
        })
}

pub(super) fn node(number: u32) -> PathBuf {
    format!("/dev/khv{number}").into()
}

/// The folders of the sockets that a device's file names, and whether it makes sockets there.
pub(super) fn socket_folders(device: &Device) -> impl Iterator<Item = (&Path, bool)> {
    device.settings.iter().filter_map(|(key, value)| {
        let socket = match key.name {
            "uds_path" => value,
            "port" | "peer" => value.split_once('=')?.1,
            _ => return None,
        };
        Some((Path::new(socket).parent()?, key.name != "peer"))
    })
}

/// Makes the folders in which a guest's daemons listen, and refuses one that has another use:
/// a daemon may replace whatever is in its folder.
pub fn make_socket_folders(config: &Config) -> Result<()> {
    for (folder, _) in config.devices.iter().flat_map(socket_folders) {
        let make = || {
            folder.parent().map_or(Ok(()), fs::create_dir_all)?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o750)
                .create(folder)?;
            let mut shared = folder.metadata()?.mode() & 0o002 != 0;
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                shared |= !belongs_with_sockets(&entry.path(), entry.file_type()?);
            }
            std::io::Result::Ok(shared)
        };
        if make().context(|| folder.display())? {
            return Err(Error::new(format!(
                "a daemon would be given all of {}, which is not only for sockets",
                folder.display()
            ))
            .remedy("put the socket in a folder of its own, such as /run/vsock/NAME"));
        }
    }
    Ok(())
}

/// Whether a file is a socket, a vsock port that is a link, or one that khv-console keeps beside
/// its sockets.
fn belongs_with_sockets(path: &Path, kind: FileType) -> bool {
    let name = path.to_string_lossy();
    let is_port = |(_, port): (&str, &str)| port.parse::<u32>().is_ok();
    kind.is_socket()
        || (kind.is_symlink() && name.rsplit_once('_').is_some_and(is_port))
        || [".pty", ".to-host", ".to-guest"]
            .iter()
            .any(|end| name.ends_with(end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_gets_a_folder_of_its_own_and_never_that_of_the_guests_file() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("web.toml");
        fs::write(&file, "").unwrap();
        let make = |socket: &str| {
            let text = format!("kernel = 'Image'\nvsock = '{socket}'");
            make_socket_folders(&Config::parse(text.as_bytes(), &file).unwrap())
        };

        make("web/v").unwrap();
        std::os::unix::net::UnixListener::bind(folder.path().join("web/v_80")).unwrap();
        std::os::unix::fs::symlink("/run/agent.sock", folder.path().join("web/v_81")).unwrap();
        fs::write(folder.path().join("web/log.to-host"), "").unwrap();
        make("web/v").unwrap();
        let refusal = make("v").unwrap_err().to_string();
        assert!(refusal.contains("a folder of its own"), "{refusal}");
    }
}
