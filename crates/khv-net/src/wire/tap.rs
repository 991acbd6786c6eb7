//! An open tap: its reads, writes and ioctls. All of the crate's `unsafe` is here.
//!
//! A frame costs one system call. Submitting them in batches through io_uring measures no faster,
//! and `IFF_NAPI` slower: the time goes into the network stack, not into entering the kernel.

use std::ffi::{c_int, c_short, c_ulong};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use khv_transport::{MAX_SEGMENTS, Reader, Writer};
use nix::errno::Errno;
use nix::libc;
use nix::libc::{IFF_TAP, IFF_VNET_HDR, iovec};

use super::frame::{Frame, Inlet, MOST_DISCARDED};
use super::monitor::Monitor;
use crate::header::{HEADER, Header, Offloads};
use crate::{Mac, Result, error};

/// The ioctls that a running device makes, for a sandbox to allow.
pub const IOCTLS: [u32; 4] = [
    libc::TUNGETIFF as u32,
    libc::TUNSETOFFLOAD as u32,
    libc::TUNSETQUEUE as u32,
    libc::TUNSETVNETHDRSZ as u32,
];

#[derive(Debug)]
pub(super) struct Tap {
    pub name: String,
    pub queues: Vec<OwnedFd>,
    /// The most that this kernel can do.
    pub offloads: Offloads,
    /// There is none for a tap that came as a descriptor from another namespace.
    pub monitor: Option<Monitor>,
}

/// `struct ifreq`, as the tap's ioctls use it.
#[repr(C, align(8))]
#[derive(Default)]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    flags: c_short,
    rest: [u8; 22],
}

const _: () = assert!(size_of::<Request>() >= size_of::<libc::ifreq>());

fn checked<T: TryInto<usize>>(result: T) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

/// Makes TUNSETIFF, TUNGETIFF or TUNSETQUEUE, and returns the name and flags that come back.
pub(super) fn request(
    fd: &OwnedFd,
    code: libc::Ioctl,
    name: &str,
    flags: c_int,
) -> io::Result<(String, c_int)> {
    let mut request = Request {
        flags: flags as c_short,
        ..Request::default()
    };
    request.name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: each of these reads or writes one `ifreq`.
    checked(unsafe { libc::ioctl(fd.as_raw_fd(), code, &raw mut request) })?;
    let name = String::from_utf8_lossy(&request.name);
    Ok((name.trim_end_matches('\0').into(), request.flags.into()))
}

/// Makes TUNSETOFFLOAD, TUNSETOWNER or TUNSETPERSIST.
pub(super) fn set(fd: &OwnedFd, code: libc::Ioctl, value: c_ulong) -> io::Result<()> {
    // SAFETY: these take their argument by value.
    checked(unsafe { libc::ioctl(fd.as_raw_fd(), code, value) }).map(drop)
}

impl Tap {
    pub fn new(queues: Vec<OwnedFd>) -> Result<Self> {
        const REMEDY: &str =
            "pass queues of one tap, opened with IFF_TAP, IFF_NO_PI and IFF_VNET_HDR";
        let mut name = None;
        for (pair, queue) in queues.iter().enumerate() {
            let what = format!("use the descriptor for queue pair {pair} as a tap");
            let cannot = |error: io::Error| error::cannot(&what, error, REMEDY);
            let (its_name, flags) = request(queue, libc::TUNGETIFF, "", 0).map_err(cannot)?;
            if flags & (IFF_TAP | IFF_VNET_HDR) != IFF_TAP | IFF_VNET_HDR {
                return Err(cannot(io::Error::other(format!(
                    "{its_name} has the flags {flags:#x}"
                ))));
            }
            if *name.get_or_insert_with(|| its_name.clone()) != its_name {
                return Err(cannot(io::Error::other(format!(
                    "it belongs to another interface, {its_name}"
                ))));
            }
            khv_client::sys::set_nonblocking(queue, true).map_err(cannot)?;
        }
        let mut tap = Self {
            name: name.unwrap_or_default(),
            queues,
            offloads: Offloads::NONE,
            monitor: None,
        };
        // Trying is the only way to ask.
        let best = [Offloads::ALL, Offloads::TCP]
            .into_iter()
            .find(|&it| tap.set_offloads(it).is_ok());
        tap.offloads = best.unwrap_or(Offloads::NONE);
        // A predecessor may have left other settings, and queues detached.
        (1..tap.queues.len()).for_each(|pair| _ = tap.attach(pair, true));
        tap.set_offloads(Offloads::NONE)
            .and_then(|()| tap.set_header_len(HEADER))
            .map_err(|error| error::cannot(&format!("set up {}", tap.name), error, REMEDY))?;
        Ok(tap)
    }

    pub fn set_offloads(&self, offloads: Offloads) -> io::Result<()> {
        set(&self.queues[0], libc::TUNSETOFFLOAD, offloads.0.into())
    }

    pub fn set_header_len(&self, len: usize) -> io::Result<()> {
        let len = len as c_int;
        // A macvtap keeps this for each queue.
        self.queues.iter().try_for_each(|queue| {
            // SAFETY: it reads one `int`.
            checked(unsafe {
                libc::ioctl(queue.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const len)
            })
            .map(drop)
        })
    }

    pub fn attach(&self, pair: usize, attached: bool) -> io::Result<()> {
        let flags = if attached {
            libc::IFF_ATTACH_QUEUE
        } else {
            libc::IFF_DETACH_QUEUE
        };
        request(&self.queues[pair], libc::TUNSETQUEUE, "", flags).map(drop)
    }

    /// The interface's own Ethernet address.
    pub fn address(&self) -> io::Result<[u8; 6]> {
        let mut request = Request::default();
        let fd = self.queues[0].as_raw_fd();
        // SAFETY: it reads and writes one `ifreq`.
        checked(unsafe { libc::ioctl(fd, libc::SIOCGIFHWADDR as _, &raw mut request) })?;
        // A `sockaddr` lies over the flags: two bytes of family, then the address.
        Ok(std::array::from_fn(|i| request.rest[i]))
    }

    /// A macvtap is the guest's own end of the link, and takes only frames for its address.
    pub fn required_mac(&self) -> Option<Mac> {
        /// Every plain tap is opened through the misc device /dev/net/tun.
        const MISC_MAJOR: u64 = 10;
        let node = nix::sys::stat::fstat(&self.queues[0]).ok()?.st_rdev;
        let address = self.address().ok()?;
        (nix::sys::stat::major(node) != MISC_MAJOR).then_some(Mac::from(address))
    }

    /// Reads every queue dry. Detaching one would not do: a macvtap keeps its frames through that.
    pub fn discard(&self) -> u64 {
        // A read takes a whole frame, however little of it there is room for.
        let take = |queue: &OwnedFd| {
            let read = nix::unistd::read(queue, &mut [0; 64]);
            matches!(read, Ok(1..) | Err(Errno::EINVAL))
        };
        let drain = |queue| (0..MOST_DISCARDED).take_while(|_| take(queue)).count() as u64;
        self.queues.iter().map(drain).sum()
    }

    pub fn is_up(&self) -> bool {
        // One that cannot be seen from this namespace counts as up for as long as it exists.
        let seen = self.monitor.as_ref().and_then(Monitor::is_up);
        seen.unwrap_or_else(|| request(&self.queues[0], libc::TUNGETIFF, "", 0).is_ok())
    }

    #[inline]
    pub fn send(&self, pair: usize, mut bytes: Reader) -> io::Result<()> {
        let queue = &self.queues[pair];
        match bytes.iovecs().next() {
            // The usual small frame is in one piece, and `write` is cheaper than `writev`.
            // The C library's wrapper would add the cost of a cancellation point.
            Some(iovec { iov_base, iov_len }) if iov_len == bytes.len() => {
                // SAFETY: the reader's chain keeps this piece of guest memory mapped.
                checked(unsafe {
                    libc::syscall(libc::SYS_write, queue.as_raw_fd(), iov_base, iov_len)
                })
                .map(drop)
            }
            _ => bytes.write_to(queue).map(drop),
        }
    }

    /// The header comes to our memory, where the guest cannot change it while it is checked.
    #[inline]
    pub fn receive<'a>(
        &self,
        pair: usize,
        inlet: &mut Inlet,
        header_len: usize,
        room: impl Iterator<Item = Writer<'a>>,
    ) -> io::Result<Frame> {
        let ours = |bytes: &mut [u8]| iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: bytes.len(),
        };
        let (mut header, mut room_len) = (Header::default(), 0);
        let iovecs = &mut inlet.iovecs;
        iovecs.clear();
        iovecs.push(ours(&mut header.0[..header_len]));
        for piece in room
            .flat_map(|writer| writer.iovecs())
            .take(MAX_SEGMENTS - 2)
        {
            room_len += piece.iov_len;
            iovecs.push(piece);
        }
        iovecs.push(ours(&mut inlet.spill));
        let fd = self.queues[pair].as_raw_fd();
        // SAFETY: the header and the spill area are ours to write, and the writers' chains keep
        // their pieces of guest memory mapped for 'a.
        let len = checked(unsafe { libc::readv(fd, iovecs.as_ptr(), iovecs.len() as c_int) })?;
        let len = len.saturating_sub(header_len);
        Ok(Frame {
            header,
            len,
            in_place: len.min(room_len),
        })
    }
}
