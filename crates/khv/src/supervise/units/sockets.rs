//! The folders in which a guest's daemons listen.

use std::fs::{self, DirBuilder, FileType};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::Path;

use khv_client::{Context, Error, Result, paths};
use khv_options::Resource;

use crate::config::Config;

/// Makes the folders in which a guest's daemons listen, and refuses one that has another use:
/// a daemon may replace whatever is in its folder.
pub fn make_folders(config: &Config) -> Result<()> {
    // What is wrong with a device's other files, the checks will say.
    let resources = config
        .devices
        .iter()
        .filter_map(|it| it.any_options().resources().ok());
    for resource in resources.flatten() {
        let (Resource::Listener(socket) | Resource::Peer(socket)) = &resource else {
            continue;
        };
        let folder = paths::folder(socket);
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
            return Err(Error::invalid(format!(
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
        || khv_options::console::BESIDE
            .iter()
            .any(|end| name.ends_with(&format!(".{end}")))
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
            make_folders(&Config::parse(text.as_bytes(), &file).unwrap())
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
