//! The protocol by which `khv backup` reads a disk from its daemon, as it was at one instant.
//!
//! The client [opens](crate::control::open) the service [`SERVICE`] with three descriptors:
//!
//! 1. A stream socket. Each [`Request`] on it is a line of JSON, and gets one as its reply.
//! 2. The *window*, into which the daemon reads: a memfd of [`WINDOW`] bytes that cannot shrink.
//! 3. An empty file, in which the daemon keeps what the guest overwrites meanwhile.
//!
//! The backup ends when the socket is closed. To give several disks the same instant, hold them
//! all, and then start them all.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::control::Reply;

/// The service's name on the control socket.
pub const SERVICE: &str = "backup";
/// The size of the window, and so of the longest read.
pub const WINDOW: usize = 1 << 20;
/// Changes are recorded in units of this many bytes, or of a multiple.
pub const GRAIN: u64 = 64 << 10;
/// The largest disk that can be backed up.
pub const LARGEST_DISK: u64 = 256 << 40;
/// The most ranges in a [`Map`].
pub const MOST_RANGES: usize = 1024;
/// The longest that a backup may keep a guest's request waiting. Then the backup fails.
pub const PATIENCE: Duration = Duration::from_secs(10);

const LONGEST_LINE: u64 = 64 << 10;

/// Names a [`Checkpoint`] of one disk. It is random, so no other disk has the same.
pub type Token = u64;

/// What the client asks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Request {
    /// For the disk's [`Description`].
    Describe,
    /// To finish the guest's requests, and to take no new ones until [`Request::Start`].
    Hold,
    /// To make this moment the backup's instant, and let the guest go on. It gives [`Started`].
    Start {
        /// For the new checkpoint: 1 to 32 letters, digits, dots and dashes.
        name: String,
        /// Only what has changed since this checkpoint will be read, if the daemon still has it.
        since: Option<Token>,
        /// Each read will start where the last ended, or later.
        in_order: bool,
    },
    /// For a [`Map`] of the start of `range`.
    Map {
        /// Bytes of the disk.
        range: Range<u64>,
        /// With this it shows what has changed since that checkpoint, and without it what is not
        /// known to be zeros.
        since: Option<Token>,
        /// How many ranges are enough.
        most: usize,
    },
    /// To read into the start of the window. It gives the count of the guest's requests so far.
    Read {
        /// Whole sectors of the disk.
        range: Range<u64>,
    },
    /// Whether the backup can still succeed.
    Check,
    /// To keep the new checkpoint after the backup has ended.
    Keep {
        /// A checkpoint that is no longer needed, once the backup is in its place.
        replaces: Option<Token>,
    },
}

/// The instant of an earlier backup, since which the daemon knows every change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// What the client called it.
    pub name: String,
    /// What the daemon called it.
    pub token: Token,
}

/// A disk before its backup has started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    /// The serial that its user gave it, or else its image's name without the extension.
    pub name: String,
    /// The oldest is first.
    pub checkpoints: Vec<Checkpoint>,
}

/// A disk at the backup's instant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    /// Its size in bytes.
    pub size: u64,
    /// The new checkpoint's.
    pub token: Token,
    /// The earlier ones, with the oldest first.
    pub checkpoints: Vec<Checkpoint>,
    /// Why the daemon has dropped its checkpoints, if it has.
    pub lost: Option<String>,
}

/// The parts of a range that have some property.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Map {
    /// They ascend, and none is empty.
    pub ranges: Vec<Range<u64>>,
    /// How far the map goes, which is past the start of the range that was asked for.
    pub end: u64,
}

/// Whether `name` may be a [`Checkpoint`]'s. Such a name is safe as a file's, too.
pub fn is_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
    (1..=32).contains(&name.len()) && name.bytes().all(plain) && !name.starts_with('.')
}

/// The blocks of `unit` bytes at the start of `data` that are all zeros, which neither end stores,
/// or else those that are not. It also tells which.
pub fn leading_run(data: &[u8], unit: usize) -> (&[u8], bool) {
    static ZEROS: [u8; 4096] = [0; _];
    let is_zeros = |block: &[u8]| block.chunks(ZEROS.len()).all(|it| *it == ZEROS[..it.len()]);
    let mut kinds = data.chunks(unit).map(is_zeros);
    let zeros = kinds.next() == Some(true);
    let count = 1 + kinds.take_while(|&it| it == zeros).count();
    (&data[..data.len().min(count * unit)], zeros)
}

/// Either end of the socket.
#[derive(Debug)]
pub struct Line(BufReader<UnixStream>);

impl Line {
    /// Takes a socket that blocks.
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    /// The socket, for setting how long to wait.
    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    /// Sends the answer to a request.
    pub fn reply(&self, result: crate::Result<impl Serialize>) -> io::Result<()> {
        self.send(&Reply::from(result))
    }

    /// Sends a request.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.socket().write_all(&line)
    }

    /// Waits for a request or a [`Reply`].
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        match (&mut self.0)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)?
        {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(serde_json::from_slice(&line)?),
        }
    }
}
