//! A channel's file, in the root or in a Linux guest.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use khv_abi::ioctl::{self, ChannelInfo, DescribeChannel, MaskChannel};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::members::{Doorbell, Members, Peer, Rung};
use crate::region::Region;

const FOLDER: &str = "/dev/khv-channels";

/// An open channel.
#[derive(Debug)]
pub struct Channel {
    file: File,
    memory: MmapRaw,
    member: u32,
    is_writable: bool,
}

fn describe(file: &File) -> io::Result<ChannelInfo> {
    let mut request = DescribeChannel::default();
    ioctl::call(file, &mut request).map(|()| request.channel)
}

impl Channel {
    /// Opens the channel with this name, and maps its memory.
    pub fn open(name: &str) -> io::Result<Self> {
        let path = Path::new(FOLDER).join(name);
        Self::open_file(&path).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::NotFound => {
                    "; in the root, `khv channel create` makes it, and a guest needs --channel \
                     and the module khv-channel"
                }
                _ => "",
            };
            io::Error::new(
                error.kind(),
                format!("cannot open {path:?}: {error}{remedy}"),
            )
        })
    }

    fn open_file(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file = options
            .read(true)
            .write(true)
            .custom_flags(nix::libc::O_NONBLOCK)
            .open(path)?;
        let ChannelInfo {
            memory,
            peers,
            member,
            ..
        } = describe(&file)?;
        let is_writable = !Peer::from_bits(peers[member as usize]).is_read_only;
        let mut map = MmapOptions::new();
        map.len(memory.size as usize);
        let memory = if is_writable {
            map.map_raw(&file)
        } else {
            map.map_raw_read_only(&file)
        }?;
        Ok(Self {
            file,
            memory,
            member,
            is_writable,
        })
    }

    /// All of its memory.
    pub fn region(&self) -> Region<'_> {
        // SAFETY: the mapping is aligned, lasts as long as `self`, and is used only through atomics.
        let words = unsafe {
            std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 8)
        };
        Region::new(words, self.is_writable)
    }

    /// This system's number among the members: its guest's, or 0 in the root.
    pub fn member(&self) -> u32 {
        self.member
    }

    /// What the firmware says of a member.
    pub fn peer(&self, member: u32) -> io::Result<Peer> {
        let bits = describe(&self.file)?.peers.get(member as usize).copied();
        Ok(Peer::from_bits(bits.unwrap_or(0)))
    }

    /// Has these members' rings, and with `changes` the news of peers, wait until they are unmasked.
    /// It holds for every program of this system, until the last closes the channel.
    pub fn mask(&self, members: Members, changes: bool) -> io::Result<()> {
        let mask = Rung {
            members,
            changed: changes,
        }
        .to_bits();
        ioctl::call(&self.file, &mut MaskChannel { mask })
    }

    /// Sleeps until a member rings or changes. Gives nothing if `timeout` is over first.
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<Option<Rung>> {
        let began = Instant::now();
        loop {
            let left = timeout.map(|it| {
                it.saturating_sub(began.elapsed())
                    .min(Duration::from_secs(1 << 30))
            });
            let mut files = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
            match ppoll(&mut files, left.map(Into::into), None) {
                Ok(0) => return Ok(None),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
            let mut bits = [0; 4];
            match (&self.file).read_exact(&mut bits) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => return read.map(|()| Some(Rung::from_bits(u32::from_ne_bytes(bits)))),
            }
        }
    }
}

impl Doorbell for Channel {
    fn ring(&self, members: Members) {
        // The module refuses only a write of another size.
        let _ = (&self.file).write(&members.0.to_ne_bytes());
    }
}

/// Readable when [`Channel::wait`] would return at once.
impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
