//! The files, taps, sockets, programs and addresses that a daemon uses.

use std::fs::FileType;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use khv_backing::Layer;
use khv_client::control::Claim;
use khv_client::{Error, ErrorKind, Result, paths};
use nix::unistd::{AccessFlags, access};

use crate::library::net::SwitchRef;

/// Something outside a daemon that it uses.
///
/// `khv check` sees that each is there and that no other device has it, and under systemd the
/// daemon's unit is shown these and nothing else.
#[derive(Debug)]
pub enum Resource {
    /// A disk image or a block device.
    Image {
        /// Where it is.
        path: PathBuf,
        /// The guest writes to it.
        writable: bool,
    },
    /// A file below a qcow2 image, which is only read.
    Backing(Layer),
    /// A folder whose files the guest is given.
    Folder {
        /// Where it is.
        path: PathBuf,
        /// The guest writes to it.
        writable: bool,
    },
    /// A socket that the daemon makes. It may keep files of its own beside it.
    Listener(PathBuf),
    /// Another daemon's socket, which need not exist yet.
    Peer(PathBuf),
    /// The socket of a vhost-user backend, which serves one frontend.
    Backend(PathBuf),
    /// A tap interface.
    Tap {
        /// Its name, unless it is made for the occasion.
        name: Option<String>,
        /// The bridge that it goes into.
        bridge: Option<String>,
        /// Its MTU.
        mtu: Option<u16>,
    },
    /// A switch, of which the daemon is a port.
    Switch(SwitchRef),
    /// The host's network, through sockets.
    Network,
    /// A program that the daemon starts.
    Program(&'static str),
    /// The name of a key and its value, which no other device on the board may have.
    Address(&'static str, String),
    /// The name of a key and its value, which no other device of the same guest may have.
    Label(&'static str, String),
}

impl Resource {
    /// Refuses a file or a socket that is missing, or is not what it should be.
    pub fn check_file(&self) -> Result<()> {
        match self {
            Self::Image { path, writable } => {
                let is_disk = |it: FileType| it.is_file() || it.is_block_device();
                check_type(path, is_disk, "a file or a block device")?;
                let unwritable =
                    |error| Error::from(error).remedy("make it writable, or set read_only");
                writable
                    .then(|| access(path, AccessFlags::W_OK).map_err(unwritable))
                    .unwrap_or(Ok(()))
            }
            Self::Folder { path, .. } => check_type(path, |it| it.is_dir(), "a folder"),
            Self::Backend(path) => check_type(path, |it| it.is_socket(), "a socket")
                .map_err(|error| error.remedy("start its backend first")),
            Self::Listener(path) | Self::Peer(path) if !paths::folder(path).is_dir() => {
                let problem = format!(
                    "there is no folder {:?} for the socket {path:?}",
                    paths::folder(path)
                );
                Err(Error::new(ErrorKind::NotFound, problem).remedy("make it first"))
            }
            Self::Listener(path)
                if path
                    .symlink_metadata()
                    .is_ok_and(|it| !it.file_type().is_socket()) =>
            {
                Err(Error::new(
                    ErrorKind::Exists,
                    format!("{path:?} exists, and is not a socket"),
                )
                .remedy("remove it, or choose another path"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a program or an interface that this machine lacks.
    pub fn check_machine(&self) -> Result<()> {
        let interface =
            |name: &str, part| Path::new("/sys/class/net").join(name).join(part).exists();
        match self {
            Self::Program(name) => paths::find_program(name).map(drop),
            Self::Tap {
                bridge: Some(name), ..
            } if !interface(name, "bridge") => {
                Err(
                    Error::new(ErrorKind::NotFound, format!("there is no bridge {name}")).remedy(
                        format!("create it with `ip link add {name} up type bridge`"),
                    ),
                )
            }
            Self::Switch(switch) if !is_listened_at(&switch.socket()) => {
                let problem = format!("the switch {switch} is not running");
                Err(Error::new(ErrorKind::NotFound, problem)
                    .remedy(format!("start it with `khv-net --switch {switch} &`")))
            }
            Self::Tap {
                name: Some(name), ..
            } if interface(name, "macvtap") => Ok(()),
            Self::Tap {
                name: Some(name), ..
            } if interface(name, "") && !interface(name, "tun_flags") => Err(Error::new(
                ErrorKind::Exists,
                format!("{name} exists, and is not a tap"),
            )
            .remedy("give the tap a name of its own")),
            _ => Ok(()),
        }
    }

    /// What it keeps every other device on the board from having.
    pub fn claim(&self) -> Option<Claim> {
        let file = |what: String, path: &Path, shared| {
            let (mut claim, found) = (Claim::new(what), path.metadata().ok()?);
            // Two nodes can stand for one block device.
            claim.key = match found.file_type().is_block_device() {
                true => format!("device {}", found.rdev()),
                false => format!("file {} {}", found.dev(), found.ino()),
            };
            claim.shared = shared;
            Some(claim)
        };
        Some(match self {
            Self::Image { path, writable } => {
                file(format!("the disk {}", path.display()), path, !writable)?
            }
            Self::Backing(layer) => file(
                format!("the backing file {:?}", layer.real),
                &layer.real,
                true,
            )?,
            Self::Backend(path) => Claim::new(format!(
                "the socket {}",
                path.canonicalize().ok()?.display()
            )),
            Self::Listener(path) => {
                let real = paths::folder(path)
                    .canonicalize()
                    .ok()?
                    .join(path.file_name()?);
                Claim::new(format!("the socket {}", real.display()))
            }
            Self::Tap { name, .. } => Claim::new(format!("the tap {}", name.as_ref()?)),
            Self::Address(key, value) => Claim::new(format!("the {key} {value}")),
            _ => return None,
        })
    }
}

/// A socket that this user may not open counts as listened at.
fn is_listened_at(socket: &Path) -> bool {
    let error = UnixStream::connect(socket).err();
    error.is_none_or(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
}

fn check_type(path: &Path, fits: fn(FileType) -> bool, wanted: &str) -> Result<()> {
    let found = path.metadata().map_err(|error| {
        Error::from(error)
            .remedy("check its path; a relative one starts at the folder of the guest's file")
    })?;
    match fits(found.file_type()) {
        true => Ok(access(path, AccessFlags::R_OK)?),
        false => Err(Error::invalid(format!("it is not {wanted}"))),
    }
}
