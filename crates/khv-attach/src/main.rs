//! The daemon behind `khv attach`: it passes a slot on to another program's vhost-user backend.

mod share;

use std::path::Path;
use std::process::ExitCode;

use khv_client::{DeviceType, Error};
use khv_daemon::{Daemon, Dialer, Result, Sandbox};
use khv_options::Options as _;
use khv_options::attach::Options;
use khv_options::net::default_mac;
use khv_transport::slot::{Foreign, Forwarder};

fn main() -> ExitCode {
    khv_daemon::main("", &[], |options: Options| {
        options.check()?;
        match (&options.share, &options.vhost_user) {
            _ if options.mount.is_some() => Err(Error::invalid(
                "a daemon cannot mount a folder in its guest",
            )
            .remedy("mount is a key of guest.toml only")
            .into()),
            (Some(folder), _) => share::share(&options, folder),
            (None, socket) => forward(&options, &socket.clone().unwrap_or_default()),
        }
    })
}

fn forward(options: &Options, socket: &Path) -> Result<()> {
    let unreachable = |error: Error| {
        let error = error.context(format!("cannot attach {}", socket.display()));
        error.remedy("start the backend first, with no other frontend")
    };
    let socket = socket
        .canonicalize()
        .map_err(|error| unreachable(error.into()))?;
    let (foreign, daemon) = (foreign(options)?, Daemon::for_options(options)?);
    let dialer = Dialer::new([&socket])?;
    let daemon = daemon.sandbox(Sandbox::new().dial(&dialer));
    daemon
        .forward(Forwarder::connect(foreign, move || dialer.stream(&socket)).map_err(unreachable)?)
}

fn foreign(options: &Options) -> Result<Foreign> {
    let mut foreign = match options.kind.unwrap_or(DeviceType::BLOCK) {
        DeviceType::BLOCK => Foreign::block(),
        DeviceType::FS => Foreign::fs(&options.tag)?,
        DeviceType::NET => {
            let guest = options.daemon.guest.as_deref().unwrap_or_default();
            Foreign::net(
                options
                    .mac
                    .unwrap_or(default_mac(&options.identity(), guest, 0))
                    .bytes(),
            )
        }
        other => {
            let (config_size, queues) = other.shape();
            let mut foreign = Foreign::new(other.0, config_size.into());
            foreign.queues = queues;
            foreign
        }
    };
    foreign.queues = options.queues.or(foreign.queues);
    if let Some(size) = options.config_size {
        (foreign.config, foreign.config_from_backend) = (vec![0; size.into()], size != 0);
    }
    Ok(foreign)
}
