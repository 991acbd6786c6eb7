//! `khv-console`'s command line.

use std::path::PathBuf;

use khv_client::{Error, ErrorKind, Result, paths};
use khv_units::{Size, parse_size};

use super::{Flags, Resource};
use crate::library::BY_HAND;
use crate::library::console::{MAX_NAMED_PORTS, WindowSize};

/// The extensions of the files that the daemon keeps beside a socket.
pub const BESIDE: [&str; 3] = ["pty", "to-host", "to-guest"];

/// Gives a guest a console, which you attach to with `khv console` or any Unix socket client
#[derive(clap::Parser, Clone, Debug)]
#[command(name = "khv-console", version)]
#[non_exhaustive]
pub struct Options {
    /// How much of each port's output to keep for its readers; on a named port, the guest then waits
    #[arg(long, value_name = "SIZE", default_value = "256K", value_parser = parse_backlog)]
    pub backlog: usize,

    /// Also offer each port as a pseudo-terminal, linked at its socket's path plus .pty
    #[arg(long)]
    pub pty: bool,

    /// Add a port, /dev/virtio-ports/NAME in the guest. Without a PATH, its socket is port-NAME
    /// beside the console's
    #[arg(long, value_name = "NAME[=PATH]", value_parser = parse_port)]
    pub port: Vec<(String, Option<PathBuf>)>,

    /// The window size until a client gives one, such as 80x24
    #[arg(long, value_name = "COLUMNSxROWS")]
    pub size: Option<WindowSize>,

    /// Be a 16550 UART instead of a virtio console
    #[arg(long, requires = "guest", help_heading = BY_HAND)]
    #[arg(conflicts_with_all = ["port", "size", "socket_path", "fd"])]
    pub uart: bool,

    /// The socket to attach at [default: /run/khv/GUEST/console or uart, or SOCKET-PATH.console]
    #[arg(long, value_name = "PATH", help_heading = BY_HAND)]
    pub listen: Option<PathBuf>,

    /// What every daemon takes.
    #[command(flatten)]
    pub daemon: Flags,
}

impl Options {
    /// `uart` or `console`, which is also the name of its socket.
    pub fn name(&self) -> &'static str {
        if self.uart { "uart" } else { "console" }
    }

    fn sockets(&self) -> impl Iterator<Item = &PathBuf> {
        self.port
            .iter()
            .filter_map(|(_, path)| path.as_ref())
            .chain(&self.listen)
    }
}

impl super::Options for Options {
    fn flags(&self) -> &Flags {
        &self.daemon
    }

    fn identity(&self) -> String {
        match self.listen.as_ref().map(std::path::absolute) {
            Some(Ok(path)) => format!("{}:{}", self.name(), path.display()),
            _ => self.name().into(),
        }
    }

    fn check(&self) -> Result<()> {
        if self.port.len() > MAX_NAMED_PORTS {
            let count = self.port.len();
            return Err(Error::invalid(format!(
                "a console can have {MAX_NAMED_PORTS} named ports, not {count}"
            )));
        }
        for (index, (name, path)) in self.port.iter().enumerate() {
            let is_beside =
                |other: &str| BESIDE.iter().any(|end| *name == format!("{other}.{end}"));
            if let Some((other, _)) = self
                .port
                .iter()
                .find(|(other, at)| path.is_none() && at.is_none() && is_beside(other))
            {
                return Err(Error::invalid(format!(
                    "the port {name:?} is named like a file of the port {other:?}"
                ))
                .remedy("give it another name"));
            }
            if self.port[..index].iter().any(|(other, _)| other == name) {
                return Err(Error::invalid(format!("two ports are named {name:?}"))
                    .remedy("give each a name of its own"));
            }
        }
        self.sockets()
            .try_for_each(|path| paths::check_socket(path, 0))
    }

    fn resources(&self) -> Result<Vec<Resource>> {
        Ok(self.sockets().cloned().map(Resource::Listener).collect())
    }

    fn check_contents(&self) -> Result<()> {
        let mut links = self.sockets().map(|it| it.with_added_extension(BESIDE[0]));
        match links.find(|it| self.pty && it.symlink_metadata().is_ok_and(|it| !it.is_symlink())) {
            Some(path) => Err(Error::new(
                ErrorKind::Exists,
                format!("{path:?} exists, and is not a link"),
            )
            .remedy("remove it, or choose another path")),
            None => Ok(()),
        }
    }
}

fn parse_port(text: &str) -> Result<(String, Option<PathBuf>)> {
    let (name, path) = text
        .split_once('=')
        .map_or((text, None), |(name, path)| (name, Some(path.into())));
    // The name becomes part of a path, here and in the guest.
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if !(1..=64).contains(&name.len()) || !name.bytes().all(plain) || name.starts_with('.') {
        return Err(Error::invalid(format!("{name:?} cannot be a port's name"))
            .remedy("a port's name has 1 to 64 letters, digits, dots, dashes and underscores, and no leading dot"));
    }
    Ok((name.into(), path))
}

fn parse_backlog(text: &str) -> Result<usize> {
    // Attached clients are served from the backlog too.
    let (least, most) = (4 << 10, 64 << 20);
    match parse_size(text)? {
        size if (least..=most).contains(&size) => Ok(size as usize),
        _ => Err(Error::invalid(format!(
            "a backlog is from {} to {}",
            Size(least),
            Size(most)
        ))),
    }
}
