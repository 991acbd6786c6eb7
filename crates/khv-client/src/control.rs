//! The control protocol: a line of JSON in, a line of JSON out.
//!
//! | request | reply |
//! |---|---|
//! | `{"command":"stats"}` | `{"ok":{...}}` |
//! | `{"command":"set","name":"rate","value":"1M"}` | `{"ok":null}` |
//! | `{"command":"open","name":"backup"}`, with descriptors | `{"ok":null}` |
//! | anything refused | `{"error":"why","remedy":"what to do","kind":"invalid"}` |

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{Error, ErrorKind, Result, paths, sys};

/// How long a daemon has to answer.
const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_REPLY: u64 = 1 << 20;

/// What a daemon can be asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Request {
    /// For its [`Stats`].
    Stats,
    /// To change a setting.
    Set {
        /// One of [`Stats::settings`].
        name: String,
        /// As it would be typed. A JSON number or truth stands for its text.
        #[serde(deserialize_with = "scalar")]
        value: String,
    },
    /// To start a service on the descriptors that come with the request.
    Open {
        /// The service, such as [`backup::SERVICE`](crate::backup::SERVICE).
        name: String,
    },
}

fn scalar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => Ok(text),
        value @ (Value::Number(_) | Value::Bool(_)) => Ok(value.to_string()),
        _ => Err(serde::de::Error::custom(
            "the value is not a text or a number",
        )),
    }
}

/// The answer to any request.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Reply<T> {
    /// It was refused, and nothing has changed.
    Refused(Error),
    /// It was carried out.
    Done {
        /// What it gave.
        ok: T,
    },
}

impl<T> From<Result<T>> for Reply<T> {
    fn from(result: Result<T>) -> Self {
        result.map_or_else(Self::Refused, |ok| Self::Done { ok })
    }
}

/// What a daemon says of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// The program.
    pub daemon: String,
    /// What it calls its device.
    pub identity: String,
    /// Its process.
    pub pid: u32,
    /// How long it has run.
    pub uptime_ms: u64,
    /// Its queues.
    pub queues: Vec<QueueStats>,
    /// The figures that only this kind of device has.
    pub device: Value,
    /// The names that [`set`] takes.
    pub settings: Vec<String>,
    /// What it uses that another device cannot.
    pub claims: Vec<Claim>,
}

/// One queue's totals since its daemon started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct QueueStats {
    /// The queue's number.
    pub queue: u16,
    /// Requests completed.
    pub requests: u64,
    /// Bytes in their readable buffers.
    pub bytes_from_guest: u64,
    /// Bytes written to their writable buffers.
    pub bytes_to_guest: u64,
    /// Notifications that woke the daemon.
    pub kicks: u64,
    /// Interrupts sent.
    pub interrupts: u64,
    /// Times the driver broke the ring.
    pub failures: u64,
    /// The time from taking a request to completing it.
    pub latency_ns: Latency,
}

/// Percentiles in nanoseconds, which are `None` until there is a sample.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names are the percentiles")]
pub struct Latency {
    pub samples: u64,
    pub p50: Option<u64>,
    pub p90: Option<u64>,
    pub p99: Option<u64>,
    #[serde(rename = "p99.9")]
    pub p99_9: Option<u64>,
    pub max: Option<u64>,
}

/// A balloon's sizes in bytes, which are among the figures in its [`Stats::device`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct BalloonSizes {
    /// What the guest has, by its own word.
    pub size: Option<u64>,
    /// What it has been told to have.
    pub target: Option<u64>,
    /// What its cluster always keeps for it.
    pub minimum: Option<u64>,
    /// Its whole memory.
    pub maximum: Option<u64>,
    /// What its cluster keeps for it now.
    pub allowance: Option<u64>,
    /// What it holds of that.
    pub held: Option<u64>,
}

/// Something that only one device may have, unless all who have it only read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claim {
    /// Equal for two claims on the same thing, however they name it.
    pub key: String,
    /// The thing, for a message.
    pub what: String,
    /// It is only read.
    pub shared: bool,
}

impl Claim {
    /// A claim on the thing that `what` names in the one way there is, such as "the tap tap0".
    pub fn new(what: String) -> Self {
        Self {
            key: what.clone(),
            what,
            shared: false,
        }
    }

    /// Whether the two cannot both hold.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.key == other.key && !(self.shared && other.shared)
    }
}

/// A daemon's counters. `path` is its control socket, or its `--socket-path`.
pub fn stats(path: &Path) -> Result<Stats> {
    ask_daemon(path, &Request::Stats, &[])
}

/// The counters of several daemons. All are asked at once, so that stuck ones cost one wait in all.
pub fn stats_of_all<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Vec<Result<Stats>> {
    std::thread::scope(|scope| {
        let asking: Vec<_> = paths.map(|path| scope.spawn(|| stats(path))).collect();
        asking
            .into_iter()
            .map(|it| {
                it.join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    })
}

/// Changes a running daemon's settings, in order, up to the first that it refuses.
pub fn set(path: &Path, settings: &[(&str, &str)]) -> Result<()> {
    settings.iter().try_for_each(|&(name, value)| {
        let (name, value) = (name.into(), value.into());
        ask_daemon(path, &Request::Set { name, value }, &[])
    })
}

/// Has a daemon start its service `name` on `files`, which its sandbox would not let it open.
pub fn open(path: &Path, name: &str, files: &[BorrowedFd]) -> Result<()> {
    ask_daemon(path, &Request::Open { name: name.into() }, files)
}

fn ask_daemon<T: DeserializeOwned>(
    path: &Path,
    request: &Request,
    files: &[BorrowedFd],
) -> Result<T> {
    let beside = paths::control_socket_beside(path);
    let path = if beside.exists() { &beside } else { path };
    ask_with(path, request, files, PATIENCE)
}

/// Sends any request to the socket at `path`, and waits up to `patience` for the reply.
pub fn ask<T: DeserializeOwned>(
    path: &Path,
    request: &impl Serialize,
    patience: Duration,
) -> Result<T> {
    ask_with(path, request, &[], patience)
}

fn ask_with<T: DeserializeOwned>(
    path: &Path,
    request: &impl Serialize,
    files: &[BorrowedFd],
    patience: Duration,
) -> Result<T> {
    use io::ErrorKind as Io;

    let line =
        exchange(path, serde_json::to_string(request)?, files, patience).map_err(|cause| {
            match cause.kind() {
                Io::NotFound | Io::ConnectionRefused => Error::new(
                    ErrorKind::NotFound,
                    format!("no daemon listens at {path:?}"),
                )
                .remedy("start it, or give the path that it has as --control"),
                Io::PermissionDenied => Error::from(cause)
                    .context(format!("cannot connect to {path:?}"))
                    .remedy("ask as the daemon's user, or as root"),
                Io::WouldBlock | Io::ConnectionReset => Error::new(
                    ErrorKind::TimedOut,
                    format!("the daemon at {path:?} does not answer"),
                )
                .remedy("see whether it is stopped, and whether this is its control socket"),
                _ => Error::from(cause).context(format!("cannot ask the daemon at {path:?}")),
            }
        })?;
    match serde_json::from_slice(&line) {
        Ok(Reply::Done { ok }) => Ok(ok),
        Ok(Reply::Refused(error)) => Err(error),
        Err(_) => Err(Error::new(
            ErrorKind::Protocol,
            format!("{path:?} is not a control socket"),
        )
        .remedy("give the path that the daemon has as --control")),
    }
}

fn exchange(
    path: &Path,
    request: String,
    files: &[BorrowedFd],
    patience: Duration,
) -> io::Result<Vec<u8>> {
    // Connecting must not wait, as it would behind a stopped daemon's full queue.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let mut stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience))?;
    let request = (request + "\n").into_bytes();
    let sent = sys::send(&stream, &request, files)?;
    stream.write_all(&request[sent..])?;
    let mut line = Vec::new();
    BufReader::new(stream.take(LONGEST_REPLY)).read_until(b'\n', &mut line)?;
    Ok(line)
}
