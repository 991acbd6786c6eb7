//! `khv attach`: a daemon that passes a slot on to another program's vhost-user backend.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;

use khv::run::find_program;
use khv::virtio::{self, BLOCK, FS, NET};
use khv_daemon::{Daemon, Flags, Result, Sandbox, anyhow, bail};
use khv_net::Mac;
use khv_transport::slot::{Foreign, Forwarder};

#[derive(clap::Args)]
#[command(mut_arg("guest", |guest| guest.long(None).index(1).required(true).value_name("GUEST")
    .help("The guest's number or name").help_heading(None)))]
#[command(mut_args(|argument| match argument.get_id().as_str() {
    // The backend's socket is --vhost-user, and polling is the backend's business.
    "socket_path" | "client" | "fd" | "poll" | "print_capabilities" => argument.hide(true),
    _ => argument,
}))]
pub struct Attach {
    /// The backend's socket. It is dialled again if the backend restarts
    #[arg(
        long,
        value_name = "PATH",
        required_unless_present = "share",
        requires = "kind"
    )]
    vhost_user: Option<PathBuf>,
    /// What the backend is: block, net, fs, rng, vsock, gpio ... or a virtio device ID
    #[arg(long = "type", value_name = "TYPE", value_parser = virtio::id)]
    kind: Option<u32>,
    /// How many queues the guest sees [default: as the backend or the type has it]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=khv_abi::MAX_QUEUES as i64))]
    queues: Option<u16>,
    /// Bytes of configuration space to fetch from the backend [default: as the type has it]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(..=256))]
    config_size: Option<u16>,
    /// For net: the guest's Ethernet address [default: from the guest's number and the socket]
    #[arg(long, value_name = "ADDRESS")]
    mac: Option<Mac>,
    /// For fs and --share: the name that the guest mounts
    #[arg(long, default_value = "share")]
    tag: String,

    /// Run virtiofsd on this folder, and attach that
    #[arg(long, value_name = "DIR", conflicts_with_all = ["vhost_user", "kind", "queues", "config_size", "mac"])]
    share: Option<PathBuf>,
    /// Refuse the guest's writes to the folder
    #[arg(long, conflicts_with = "vhost_user")]
    read_only: bool,
    /// How long the guest may cache the folder's contents [default: auto]
    #[arg(long, conflicts_with = "vhost_user", value_parser = ["auto", "always", "never"])]
    cache: Option<String>,
    /// Do not have virtiofsd make namespaces, because this process is already confined to the folder
    #[arg(long, conflicts_with = "vhost_user")]
    confined: bool,

    #[command(flatten)]
    daemon: Flags,
}

impl Attach {
    pub fn run(self) -> Result<()> {
        match (&self.share, &self.vhost_user) {
            (Some(folder), _) => self.share(folder),
            (None, socket) => self.forward(&socket.clone().unwrap_or_default()),
        }
    }

    fn forward(&self, socket: &Path) -> Result<()> {
        let unreachable = |error: &dyn std::fmt::Display| {
            anyhow!(
                "cannot attach {}: {error}\n  start the backend first, with no other frontend",
                socket.display()
            )
        };
        let socket = socket.canonicalize().map_err(|error| unreachable(&error))?;
        let foreign = self.foreign(&socket)?;
        let daemon = Daemon::new(
            self.daemon.clone(),
            &format!("vhost-user:{}", socket.display()),
        )?;
        let dialer = khv_daemon::Dialer::new([&socket])?;
        let sandbox = Sandbox::new().dial(&dialer);
        let forwarder = Forwarder::connect(foreign, move || dialer.stream(&socket));
        daemon
            .sandbox(sandbox)
            .forward(forwarder.map_err(|error| unreachable(&error))?)
    }

    fn foreign(&self, socket: &Path) -> Result<Foreign> {
        let mut foreign = match self.kind.unwrap_or_default() {
            BLOCK => Foreign::block(),
            FS => Foreign::fs(&self.tag)?,
            NET => {
                let seed = format!("{:?} {}", self.daemon.guest()?, socket.display());
                Foreign::net(self.mac.unwrap_or(Mac::derive(&seed)).bytes())
            }
            id => {
                // The size of each type's configuration, and its queues where backends do not say.
                let (config_size, queues) = match virtio::name(id).as_str() {
                    "console" => (12, None),
                    "balloon" | "gpu" => (16, None),
                    "scsi" => (36, None),
                    "input" => (136, Some(2)),
                    "vsock" => (8, Some(3)),
                    "sound" => (12, Some(4)),
                    "can" => (2, Some(3)),
                    "gpio" => (8, Some(2)),
                    "spi" => (32, None),
                    _ => (0, None),
                };
                let mut foreign = Foreign::new(id, config_size);
                foreign.queues = queues;
                foreign
            }
        };
        foreign.queues = self.queues.or(foreign.queues);
        if let Some(size) = self.config_size {
            (foreign.config, foreign.config_from_backend) = (vec![0; size.into()], size != 0);
        }
        Ok(foreign)
    }

    /// virtiofsd ends when its frontend leaves, so it cannot outlive this process.
    fn share(&self, folder: &Path) -> Result<()> {
        let Some(folder) = folder.canonicalize().ok().filter(|folder| folder.is_dir()) else {
            bail!("cannot share {}: there is no such folder", folder.display());
        };
        let foreign = Foreign::fs(&self.tag)?;
        let program = find_program("virtiofsd")?;
        let daemon = Daemon::new(self.daemon.clone(), &format!("share:{}", folder.display()))?;
        let Some((guest, slot)) = daemon.guest() else {
            bail!("only a KHV guest can be given a share")
        };

        // The one connection is made and the path removed before virtiofsd listens.
        let path = khv_daemon::run_dir(guest).join(format!("{}.virtiofsd", slot.number()));
        let _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        let mut stream = Some(UnixStream::connect(&path)?);
        std::fs::remove_file(&path)?;

        Command::new(program)
            .args(["--fd=0", "--log-level=error", "--shared-dir"])
            .arg(&folder)
            .args(self.read_only.then_some("--readonly"))
            .args(self.confined.then_some("--sandbox=none"))
            .args(self.cache.iter().map(|cache| format!("--cache={cache}")))
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::from(OwnedFd::from(listener)))
            .spawn()?;

        let (lose, lost) = mpsc::channel();
        let dial = move || {
            stream.take().ok_or_else(|| {
                let _ = lose.send(());
                io::ErrorKind::ConnectionRefused.into()
            })
        };
        let forwarder = Forwarder::connect(foreign, dial).map_err(|error| {
            anyhow!("virtiofsd did not start: {error}\n  its own message, above, says why")
        })?;
        let watch = move || match lost.recv() {
            Ok(()) => bail!(
                "virtiofsd has ended\n  attach the share again, and mount it anew in the guest"
            ),
            Err(_) => Ok(()),
        };
        daemon.background(watch).forward(forwarder)
    }
}
