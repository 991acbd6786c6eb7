//! `khv set`.

use std::path::PathBuf;

use khv::{Error, Guest, Result};
use khv_client::{control, paths};
use khv_units::escape;

use super::output::{self, DONE, Outcome};
use super::target::{GuestOrSocket, find_slot};

#[derive(clap::Args)]
#[command(
    override_usage = "khv set GUEST DEVICE [NAME=VALUE]...\n       khv set SOCKET [NAME=VALUE]..."
)]
pub struct Set {
    /// The guest's number or name, or the path of a daemon's socket
    #[arg(value_name = "GUEST|SOCKET")]
    target: PathBuf,
    /// For a guest, first the device: its slot, or its type (block, net ...) if it has only one such.
    /// Then settings, such as size=2G or bps=50M; without any, the device's settings are listed
    #[arg(value_name = "NAME=VALUE")]
    words: Vec<String>,
}

impl Set {
    pub fn run(self) -> Outcome {
        let (socket, settings) = match (GuestOrSocket::open(&self.target)?, &self.words[..]) {
            (GuestOrSocket::Socket(socket), settings) => (socket, settings),
            (GuestOrSocket::Guest(_, guest), [device, settings @ ..]) => {
                (socket_of(&guest, device)?, settings)
            }
            (GuestOrSocket::Guest(_, guest), []) => (socket_of(&guest, "")?, &[][..]),
        };
        if settings.is_empty() {
            let names = control::stats(&socket)?.settings;
            return output::print(
                names
                    .iter()
                    .map(|name| escape(name, &[]) + "\n")
                    .collect::<String>(),
            );
        }
        let settings = settings.iter().map(|word| match word.split_once('=') {
            Some((name, value)) => Ok((name.replace('_', "-"), value)),
            None => Err(Error::invalid(format!("{word:?} is no setting"))
                .remedy("write a setting as NAME=VALUE")),
        });
        for (name, value) in settings.collect::<Result<Vec<_>>>()? {
            control::set(&socket, &[(&name, value)])?;
        }
        DONE
    }
}

fn socket_of(guest: &Guest, device: &str) -> Result<PathBuf> {
    Ok(paths::control_socket(
        guest.number(),
        find_slot(guest, device)?.slot,
    ))
}
