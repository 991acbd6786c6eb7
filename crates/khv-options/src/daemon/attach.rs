//! `khv-attach`'s command line.

use std::path::PathBuf;

use khv_client::{DeviceType, Error, Result, paths};

use super::{Flags, Resource, within};
use crate::library::BY_HAND;
use crate::library::net::Mac;

/// Gives a KHV guest any vhost-user backend, or a folder through virtiofsd
#[derive(clap::Parser, Clone, Debug)]
#[command(name = "khv-attach", version, mut_arg("guest", |guest| guest.required(true)))]
#[command(mut_args(|flag| match flag.get_id().as_str() {
    // The backend's socket is --vhost-user, and polling is the backend's business.
    "socket_path" | "client" | "fd" | "poll" | "print_capabilities" => flag.hide(true),
    _ => flag,
}))]
#[non_exhaustive]
pub struct Options {
    /// The socket of a backend that already runs. It is dialled again if the backend restarts
    #[arg(
        long,
        value_name = "PATH",
        required_unless_present = "share",
        requires = "type"
    )]
    pub vhost_user: Option<PathBuf>,

    /// What the backend is: block, net, fs, rng, vsock, gpio ... or a virtio device ID
    #[arg(long = "type", id = "type", value_name = "TYPE")]
    pub kind: Option<DeviceType>,

    /// How many queues the guest sees [default: as the backend or the type has it]
    #[arg(long, value_name = "N", value_parser = within(1..=khv_abi::MAX_QUEUES as u16))]
    pub queues: Option<u16>,

    /// Bytes of configuration space to fetch from the backend [default: as the type has it]
    #[arg(long, value_name = "BYTES", value_parser = within(0..=256u16))]
    pub config_size: Option<u16>,

    /// For net: the guest's Ethernet address [default: the same on every start]
    #[arg(long, value_name = "ADDRESS")]
    pub mac: Option<Mac>,

    /// Run virtiofsd on this folder, and attach that
    #[arg(long, value_name = "DIR", conflicts_with_all = ["vhost_user", "type", "queues", "config_size", "mac"])]
    pub share: Option<PathBuf>,

    /// The name that the guest mounts a folder by. In guest.toml, further shares get share2,
    /// share3 and so on
    #[arg(long, value_name = "TEXT", default_value = "share")]
    pub tag: String,

    /// Where the guest mounts it, or off [default: /mnt/TAG]
    // `khv` puts this on the kernel's command line, and does not pass it to the daemon.
    #[arg(long, hide = true, conflicts_with = "vhost_user", value_parser = parse_mount)]
    pub mount: Option<String>,

    /// Refuse the guest's writes to the folder
    #[arg(long, conflicts_with = "vhost_user")]
    pub read_only: bool,

    /// How long the guest may cache the folder's contents [default: auto]
    #[arg(long, conflicts_with = "vhost_user", value_parser = ["auto", "always", "never"], ignore_case = true)]
    pub cache: Option<String>,

    /// Do not have virtiofsd make namespaces, because this process is already confined to the folder
    #[arg(long, conflicts_with = "vhost_user", help_heading = BY_HAND)]
    pub confined: bool,

    /// What every daemon takes.
    #[command(flatten)]
    pub daemon: Flags,
}

impl Options {
    /// Where the guest is to mount a shared folder, if it is to.
    pub fn mount_point(&self) -> Option<String> {
        let mount = self.mount.clone().unwrap_or(format!("/mnt/{}", self.tag));
        (self.share.is_some() && mount != "off").then_some(mount)
    }
}

impl super::Options for Options {
    fn flags(&self) -> &Flags {
        &self.daemon
    }

    fn identity(&self) -> String {
        let kind = if self.share.is_some() {
            "share"
        } else {
            "vhost-user"
        };
        let path = self
            .share
            .clone()
            .or(self.vhost_user.clone())
            .unwrap_or_default();
        format!("{kind}:{}", path.canonicalize().unwrap_or(path).display())
    }

    fn check(&self) -> Result<()> {
        // The size of the field in virtio-fs's configuration space.
        if !(1..=36).contains(&self.tag.len()) {
            return Err(Error::invalid(format!(
                "the tag {:?} is not 1 to 36 bytes of text",
                self.tag
            )));
        }
        self.vhost_user
            .iter()
            .try_for_each(|path| paths::check_socket(path, 0))
    }

    fn resources(&self) -> Result<Vec<Resource>> {
        let mut used = Vec::from_iter(self.vhost_user.clone().map(Resource::Backend));
        if let Some(path) = self.share.clone() {
            used.extend([
                Resource::Folder {
                    path,
                    writable: !self.read_only,
                },
                Resource::Program("virtiofsd"),
            ]);
        }
        if self.share.is_some() || self.kind == Some(DeviceType::FS) {
            used.push(Resource::Label("tag", self.tag.clone()));
        }
        used.extend(self.mount_point().map(|it| Resource::Label("mount", it)));
        used.extend(
            self.mac
                .map(|mac| Resource::Address("mac", mac.to_string())),
        );
        Ok(used)
    }
}

fn parse_mount(text: &str) -> Result<String> {
    match text == "off" || text.starts_with('/') {
        true => Ok(text.into()),
        false => Err(Error::invalid(
            "it must be an absolute path in the guest, or \"off\"",
        )),
    }
}
