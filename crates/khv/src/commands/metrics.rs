//! `khv metrics`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use khv::metrics::{self, Subject};
use khv::supervise::note;
use khv::{Board, Context, Error, Result};
use tokio::net::TcpListener;

use super::output::{self, DONE, Outcome};
use super::runtime;
use super::target::GuestOrSocket;

#[derive(clap::Args)]
pub struct Metrics {
    /// Guests' numbers or names, and paths of daemons' sockets [default: all guests, switches and units]
    #[arg(value_name = "GUEST|SOCKET")]
    targets: Vec<PathBuf>,
    /// Serve them over HTTP at /metrics. A port alone is one on 127.0.0.1
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = parse_address)]
    listen: Option<SocketAddr>,
}

impl Metrics {
    pub fn run(self) -> Outcome {
        let subject = |word: &PathBuf| subject(word, self.listen.is_some());
        let subjects = self
            .targets
            .iter()
            .map(subject)
            .collect::<Result<Vec<_>>>()?;
        let Some(address) = self.listen else {
            return output::print(metrics::collect(&subjects)?.to_string());
        };
        runtime::run(async |ending, _| {
            let listener = TcpListener::bind(address).await;
            let listener =
                (listener.context(|| format!("cannot listen at {address}"))).map_err(|error| {
                    error.remedy("give --listen a free port, on an address of this machine")
                })?;
            note(format!("serving http://{}/metrics", listener.local_addr()?));
            tokio::select! {
                () = metrics::serve(listener, move || metrics::collect(&subjects)) => {}
                _ = ending.next() => {}
            }
            DONE
        })
    }
}

/// A server is also given guests that do not exist yet.
fn subject(word: &Path, may_come: bool) -> Result<Subject> {
    let text = word.to_string_lossy();
    match GuestOrSocket::open(word) {
        Ok(GuestOrSocket::Socket(path)) => Ok(Subject::Socket(path)),
        Err(error) if !may_come || Board::open().is_err() => Err(error),
        _ => text.parse().map(Subject::Guest),
    }
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    let on_loopback = text.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback.or_else(|_| text.parse()).map_err(|_| {
        Error::invalid(format!("{text:?} is not a port or an address"))
            .remedy("give one such as 9650, 0.0.0.0:9650 or [::]:9650")
    })
}
