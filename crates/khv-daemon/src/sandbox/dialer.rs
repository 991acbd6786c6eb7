//! Connecting to Unix sockets by their names, from inside the sandbox.
//!
//! A Landlock rule is for one folder's inode. It neither follows a folder that is made anew nor
//! lets a link lead out of it. Here the names are [frozen](crate::frozen) instead, and seccomp
//! allows `connect` for their addresses only.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use khv_client::{Result, paths};
use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use crate::frozen::{freeze, freeze_start};

const FAMILY: [u8; 2] = (libc::AF_UNIX as libc::sa_family_t).to_ne_bytes();
pub(super) const ADDRESS_LENGTH: usize = size_of::<libc::sockaddr_un>();
/// The distance between two addresses of a table. As a power of two, seccomp can check it.
pub(super) const STRIDE: usize = ADDRESS_LENGTH.next_power_of_two();
/// The length of the largest `u32`.
const DIGITS: usize = 10;

/// The names of the Unix sockets that a daemon may connect to, whatever is behind them at the time.
///
/// Give it to [`Sandbox::dial`](super::Sandbox::dial), and keep a clone to connect with.
#[derive(Clone, Debug, Default)]
pub struct Dialer {
    /// A `sockaddr_un` at every `STRIDE` bytes.
    table: &'static [u8],
    numbered: Option<Arc<Numbered>>,
}

/// One `sockaddr_un` that lies across the end of a frozen page, so that only its last bytes can
/// change. They cannot lead out of the folder: that would take a folder whose name starts as the
/// sockets' do, and the daemon can make none.
#[derive(Debug)]
struct Numbered {
    start: &'static [u8],
    digits: Mutex<&'static mut [u8]>,
}

impl Dialer {
    /// Reaches the sockets at `paths`, which need not exist yet.
    pub fn new(paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<Self> {
        let mut table = Vec::new();
        for path in paths {
            table.extend(address(path.as_ref(), 0)?);
            table.resize(table.len().next_multiple_of(STRIDE), 0);
        }
        let mut this = Self::default();
        if !table.is_empty() {
            this.table = freeze(&table)?;
        }
        Ok(this)
    }

    /// Also reaches `prefix` followed by any `u32`, as `v_80` is `v_` followed by 80.
    pub fn and_numbered(mut self, prefix: &Path) -> Result<Self> {
        let (start, digits) = freeze_start(&address(prefix, DIGITS)?, DIGITS)?;
        let digits = Mutex::new(digits);
        self.numbered = Some(Arc::new(Numbered { start, digits }));
        Ok(self)
    }

    /// Connects `socket` to `path`, which must be spelled as it was given. Any other is refused.
    pub fn connect(&self, socket: impl AsFd, path: &Path) -> io::Result<()> {
        let path = path.as_os_str().as_bytes();
        if let Some(numbered) = &self.numbered
            && let Some(number) = path.strip_prefix(&numbered.start[FAMILY.len()..])
            && number.len() <= DIGITS
            && number.iter().all(u8::is_ascii_digit)
        {
            let mut digits = (numbered.digits.lock()).unwrap_or_else(PoisonError::into_inner);
            digits.fill(0);
            digits[..number.len()].copy_from_slice(number);
            return connect(socket, numbered.address());
        }
        let is_for_path = |entry: &&[u8]| {
            let rest = entry[FAMILY.len()..].strip_prefix(path);
            rest.is_some_and(|rest| rest.first() == Some(&0))
        };
        match self.table.chunks(STRIDE).find(is_for_path) {
            Some(entry) => connect(socket, (entry.as_ptr(), ADDRESS_LENGTH)),
            None => Err(io::Error::from_raw_os_error(libc::EACCES)),
        }
    }

    /// Like [`UnixStream::connect`], for one of this dialer's paths.
    pub fn stream(&self, path: &Path) -> io::Result<UnixStream> {
        self.stream_with(path, SockFlag::empty())
    }

    /// The same, but it fails at once if the listener's queue is full.
    pub(crate) fn try_stream(&self, path: &Path) -> io::Result<UnixStream> {
        let stream = self.stream_with(path, SockFlag::SOCK_NONBLOCK)?;
        stream.set_nonblocking(false).map(|()| stream)
    }

    fn stream_with(&self, path: &Path, flags: SockFlag) -> io::Result<UnixStream> {
        let socket = socket(
            AddressFamily::Unix,
            SockType::Stream,
            flags | SockFlag::SOCK_CLOEXEC,
            None,
        )?;
        self.connect(&socket, path).map(|()| socket.into())
    }

    /// From the first address of the table to the last.
    pub(super) fn table(&self) -> Option<RangeInclusive<*const u8>> {
        let last = self.table.chunks(STRIDE).next_back()?;
        Some(self.table.as_ptr()..=last.as_ptr())
    }

    /// Where the address that ends in a number is, and its length.
    pub(super) fn numbered(&self) -> Option<(*const u8, usize)> {
        self.numbered.as_deref().map(Numbered::address)
    }
}

impl Numbered {
    fn address(&self) -> (*const u8, usize) {
        (self.start.as_ptr(), self.start.len() + DIGITS)
    }
}

/// The start of a `sockaddr_un`, which has room for `spare` more bytes and a NUL.
fn address(path: &Path, spare: usize) -> Result<Vec<u8>> {
    paths::check_socket(path, spare)?;
    Ok([&FAMILY, path.as_os_str().as_bytes()].concat())
}

fn connect(socket: impl AsFd, (address, length): (*const u8, usize)) -> io::Result<()> {
    let (fd, length) = (socket.as_fd().as_raw_fd(), length as libc::socklen_t);
    // SAFETY: only the kernel reads the address, which is mapped for good and needs no alignment.
    match unsafe { libc::connect(fd, address.cast(), length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
