//! Where a guest's frames go: a tap interface, or passt.

mod interface;
mod netlink;
mod passt;
mod tap;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{fmt, io};

use khv_transport::{Interest, Reader, Writer};

pub use interface::TapOptions;
use passt::Passt;
pub use tap::IOCTLS;
use tap::Tap;

use crate::header::{Header, MAX_FRAME, Offloads};
use crate::{Error, Result};

/// The most queue pairs of one device: with the control queue, they fit a KHV slot's 32 queues.
pub const MAX_PAIRS: u16 = 15;
/// The MTUs that both virtio and a tap allow.
const MTU_RANGE: RangeInclusive<u16> = 68..=65520;

/// The host's end of a guest's network link.
#[derive(Clone, Debug)]
pub struct Wire(Arc<Kind>);

#[derive(Debug)]
enum Kind {
    Tap(Tap),
    Passt(Passt),
}

fn check_pairs(pairs: usize) -> Result<()> {
    if !(1..=MAX_PAIRS.into()).contains(&pairs) {
        let problem = format!("a device cannot have {pairs} queue pairs");
        return Err(Error::new(problem, format!("give 1 to {MAX_PAIRS}")));
    }
    Ok(())
}

pub(crate) fn check_mtu(mtu: Option<u16>) -> Result<()> {
    if let Some(mtu) = mtu.filter(|mtu| !MTU_RANGE.contains(mtu)) {
        let remedy = format!("give {} to {}", MTU_RANGE.start(), MTU_RANGE.end());
        return Err(Error::new(
            format!("an MTU of {mtu} is out of range"),
            remedy,
        ));
    }
    Ok(())
}

impl Wire {
    /// Attaches to a tap interface, creating it if need be, and brings it up. One that is created
    /// is [reserved](Self::reserve_for) for the process's user.
    pub fn tap(options: &TapOptions) -> Result<Self> {
        check_pairs(options.pairs.into())?;
        check_mtu(options.mtu)?;
        Ok(Self(Arc::new(Kind::Tap(interface::open(options)?))))
    }

    /// Takes over open queues of one tap or macvtap, a descriptor for each pair. They must have
    /// `IFF_VNET_HDR`. The interface's set-up is left as it is.
    pub fn from_fds(queues: Vec<OwnedFd>) -> Result<Self> {
        check_pairs(queues.len())?;
        Ok(Self(Arc::new(Kind::Tap(Tap::new(queues)?))))
    }

    /// A tap whose queues are packet sockets that do not block, so that a fuzzer's frames reach no
    /// network stack.
    #[cfg(fuzzing)]
    pub fn pretend(queues: Vec<OwnedFd>) -> Self {
        Self(Arc::new(Kind::Tap(Tap {
            name: "pretend".into(),
            queues,
            offloads: Offloads::ALL,
            mtu: None,
            monitor: None,
        })))
    }

    /// Starts passt, with `arguments` added to its command line. It ends when the wire is dropped.
    pub fn passt(mtu: Option<u16>, arguments: &[OsString]) -> Result<Self> {
        check_mtu(mtu)?;
        Ok(Self(Arc::new(Kind::Passt(Passt::start(mtu, arguments)?))))
    }

    /// Lets this user open the tap from now on, and no other without `CAP_NET_ADMIN`.
    pub fn reserve_for(&self, user: u32) -> Result<()> {
        self.administer("give away", libc::TUNSETOWNER, user)
    }

    /// Deletes the tap, also one that was made to stay.
    pub fn delete(self) -> Result<()> {
        self.administer("delete", libc::TUNSETPERSIST, 0)
    }

    fn administer(&self, verb: &str, code: libc::Ioctl, value: u32) -> Result<()> {
        let tap = self.as_tap().ok_or(io::ErrorKind::Unsupported.into());
        tap.and_then(|tap| tap::set(&tap.queues[0], code, value.into()))
            .map_err(|error| Error::cannot(&format!("{verb} {self}"), error, "name a tap"))
    }

    fn as_tap(&self) -> Option<&Tap> {
        match &*self.0 {
            Kind::Tap(tap) => Some(tap),
            Kind::Passt(_) => None,
        }
    }

    pub(crate) fn pairs(&self) -> u16 {
        self.as_tap().map_or(1, |tap| tap.queues.len() as u16)
    }

    /// The MTU when the wire was set up.
    pub(crate) fn mtu(&self) -> u16 {
        self.as_tap().and_then(|tap| tap.mtu).unwrap_or(1500)
    }

    /// The most that it can do.
    pub(crate) fn offloads(&self) -> Offloads {
        self.as_tap().map_or(Offloads::NONE, |tap| tap.offloads)
    }

    pub(crate) fn set_offloads(&self, offloads: Offloads) -> io::Result<()> {
        self.as_tap()
            .map_or(Ok(()), |tap| tap.set_offloads(offloads))
    }

    pub(crate) fn set_header_len(&self, len: usize) -> io::Result<()> {
        self.as_tap().map_or(Ok(()), |tap| tap.set_header_len(len))
    }

    /// Starts or stops steering frames to a pair.
    pub(crate) fn attach(&self, pair: usize, attached: bool) -> io::Result<()> {
        self.as_tap()
            .map_or(Ok(()), |tap| tap.attach(pair, attached))
    }

    pub(crate) fn is_up(&self) -> bool {
        match &*self.0 {
            Kind::Tap(tap) => tap.is_up(),
            Kind::Passt(passt) => passt.is_running(),
        }
    }

    /// What to watch for a change in [`Self::is_up`].
    pub(crate) fn link_events(&self) -> Option<(BorrowedFd<'_>, Interest)> {
        match &*self.0 {
            Kind::Tap(tap) => Some((tap.monitor.as_ref()?.as_fd(), Interest::READ)),
            Kind::Passt(passt) => Some((passt.as_fd(), Interest::PEER_SHUTDOWN)),
        }
    }

    pub(crate) fn port(&self, pair: usize) -> Port {
        Port {
            wire: self.0.clone(),
            pair,
        }
    }
}

/// The interface's name, or `passt`.
impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_tap().map_or("passt", |tap| &tap.name))
    }
}

/// A frame that has been taken off the wire.
pub(crate) struct Frame {
    pub header: Header,
    pub len: usize,
    /// How much of it went straight to the guest's buffers. The rest is in the spill area.
    pub in_place: usize,
}

/// A receiver's own memory for reading frames.
pub(crate) struct Inlet {
    /// A byte longer than any frame, so that one that was cut off shows as too long.
    spill: Vec<u8>,
    iovecs: Vec<libc::iovec>,
}

impl Inlet {
    pub fn new() -> Self {
        Self {
            spill: vec![0; MAX_FRAME + 1],
            iovecs: Vec::new(),
        }
    }

    pub fn spilled(&self, frame: &Frame) -> &[u8] {
        &self.spill[..frame.len - frame.in_place]
    }
}

/// One queue pair's part of a wire. Nothing here blocks.
pub(crate) struct Port {
    wire: Arc<Kind>,
    pair: usize,
}

impl Port {
    /// Sends a header and its frame, whole or not at all.
    #[inline]
    pub fn send(&self, bytes: Reader, header_len: usize) -> io::Result<()> {
        match &*self.wire {
            Kind::Tap(tap) => tap.send(self.pair, bytes),
            Kind::Passt(passt) => passt.send(bytes.skip(header_len)),
        }
    }

    /// Whether all that was sent has left. If not, call this again when the port is writable.
    #[inline]
    pub fn flush(&self) -> bool {
        match &*self.wire {
            Kind::Tap(_) => true,
            Kind::Passt(passt) => passt.flush(),
        }
    }

    /// Takes a frame, into `room` as far as the wire can put it there.
    #[inline]
    pub fn receive<'a>(
        &self,
        inlet: &mut Inlet,
        header_len: usize,
        room: impl Iterator<Item = Writer<'a>>,
    ) -> io::Result<Frame> {
        match &*self.wire {
            Kind::Tap(tap) => tap.receive(self.pair, inlet, header_len, room),
            Kind::Passt(passt) => {
                let len = passt.receive(&mut inlet.spill)?;
                Ok(Frame {
                    header: Header::default(),
                    len,
                    in_place: 0,
                })
            }
        }
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &*self.wire {
            Kind::Tap(tap) => tap.queues[self.pair].as_fd(),
            Kind::Passt(passt) => passt.as_fd(),
        }
    }
}
