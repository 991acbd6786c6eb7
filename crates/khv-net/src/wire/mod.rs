//! Where a guest's frames go: a tap interface, passt, or a switch.

mod frame;
mod interface;
mod macvtap;
mod monitor;
mod netlink;
mod passt;
mod port;
mod ready;
mod tap;

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{fmt, io};

use khv_options::library::net::{MAX_PAIRS, check_mtu, check_pairs};
use khv_transport::Interest;
use nix::libc;

pub(crate) use frame::{Frame, Inlet, Source};
use interface::Queues;
pub use interface::TapOptions;
use monitor::Mtus;
use passt::{Loopback, Passt};
use port::Kind;
pub(crate) use port::Port;
pub use tap::IOCTLS;
use tap::Tap;

use crate::header::Offloads;
use crate::switch::{Member, Outlet, Plug, Sink, Sources, Switch};
use crate::{Mac, Result, Traffic, error};

/// The host's end of a guest's network link.
#[derive(Clone, Debug)]
pub struct Wire(End);

#[derive(Clone, Debug)]
enum End {
    Host(Arc<Kind>),
    Switch(Arc<Plug>),
}

impl Wire {
    fn host(kind: Kind) -> Self {
        Self(End::Host(Arc::new(kind)))
    }

    /// A new port of `switch`, with `pairs` queue pairs. `address` is its own, which no other port
    /// can send from. The port leaves when the wire and its device are dropped.
    pub fn switch(switch: &Switch, address: Mac, sources: Sources, pairs: u16) -> Result<Self> {
        check_pairs(pairs.into())?;
        let outlets = (0..pairs).map(|_| Outlet::default()).collect();
        let plug = switch.join(Member::new(sources, Sink::Guest(outlets)), Some(address))?;
        Ok(Self(End::Switch(Arc::new(plug))))
    }

    /// Attaches to a tap interface, creating it if need be, and brings it up. One that is created
    /// is [reserved](Self::reserve_for) for the process's user. The name may also be
    /// that of a macvtap.
    pub fn tap(options: &TapOptions) -> Result<Self> {
        Self::open_tap(options, Queues::Exactly)
    }

    /// Like [`tap`](Self::tap), but it opens [`MAX_PAIRS`] queues, or one if the tap was made with a
    /// single queue. It goes with [`Net::with_spare_pairs`](crate::Net::with_spare_pairs).
    pub fn tap_with_spare_queues(options: &TapOptions) -> Result<Self> {
        let options = TapOptions {
            pairs: MAX_PAIRS,
            ..*options
        };
        Self::open_tap(&options, Queues::UpTo)
    }

    fn open_tap(options: &TapOptions, queues: Queues) -> Result<Self> {
        check_pairs(options.pairs.into())?;
        check_mtu(options.mtu)?;
        Ok(Self::host(Kind::Tap(interface::open(options, queues)?)))
    }

    /// Takes over open queues of one tap or macvtap, a descriptor for each pair. They must have
    /// `IFF_VNET_HDR`. The interface's set-up is left as it is.
    pub fn from_fds(queues: Vec<OwnedFd>) -> Result<Self> {
        check_pairs(queues.len())?;
        Ok(Self::host(Kind::Tap(interface::adopt(queues)?)))
    }

    /// A tap whose queues are packet sockets that do not block, so that a fuzzer's frames reach no
    /// network stack.
    #[cfg(fuzzing)]
    pub fn pretend(queues: Vec<OwnedFd>) -> Self {
        Self::host(Kind::Tap(Tap {
            name: "pretend".into(),
            queues,
            offloads: Offloads::ALL,
            monitor: None,
        }))
    }

    /// Starts passt, with `arguments` added to its command line. It ends when the wire is dropped.
    ///
    /// The guest reaches none of the host's loopback services but its DNS resolver.
    pub fn passt(mtu: Option<u16>, arguments: &[OsString]) -> Result<Self> {
        Self::start_passt(mtu, Loopback::Closed, arguments)
    }

    /// Like [`passt`](Self::passt), but the guest finds the host's loopback services at its
    /// gateway's address.
    pub fn passt_with_host_loopback(mtu: Option<u16>, arguments: &[OsString]) -> Result<Self> {
        Self::start_passt(mtu, Loopback::Open, arguments)
    }

    fn start_passt(mtu: Option<u16>, loopback: Loopback, arguments: &[OsString]) -> Result<Self> {
        check_mtu(mtu)?;
        let passt = Passt::start(mtu, loopback, arguments)?;
        Ok(Self::host(Kind::Passt(passt)))
    }

    /// The address that the guest must have to get its frames, if the wire is a macvtap.
    pub fn required_mac(&self) -> Option<Mac> {
        self.as_tap()?.required_mac()
    }

    /// On a switch, how many of the guest's frames came from an address that it may not use.
    pub fn forged(&self) -> Option<u64> {
        Some(self.member()?.forged())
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
            .map_err(|error| error::cannot(&format!("{verb} {self}"), error, "name a tap"))
    }

    fn as_tap(&self) -> Option<&Tap> {
        match self.kind()? {
            Kind::Tap(tap) => Some(tap),
            Kind::Passt(_) => None,
        }
    }

    fn kind(&self) -> Option<&Kind> {
        match &self.0 {
            End::Host(kind) => Some(kind),
            End::Switch(_) => None,
        }
    }

    pub(crate) fn plug(&self) -> Option<&Arc<Plug>> {
        match &self.0 {
            End::Host(_) => None,
            End::Switch(plug) => Some(plug),
        }
    }

    fn member(&self) -> Option<&Member> {
        Some(&self.plug()?.member)
    }

    fn outlets(&self) -> &[Outlet] {
        self.member().map_or(&[], Member::outlets)
    }

    /// The counters and limits of the frames to the guest, which a switch's senders keep too.
    pub(crate) fn received(&self) -> Arc<Traffic> {
        (self.member()).map_or_else(Arc::default, |member| member.received.clone())
    }

    pub(crate) fn set_plugged(&self, plugged: bool) {
        self.member().inspect(|it| it.set_plugged(plugged));
    }

    /// How many pairs it has a queue for. Any further pair can only transmit.
    pub(crate) fn pairs(&self) -> u16 {
        let others = self.outlets().len().max(1);
        self.as_tap().map_or(others, |tap| tap.queues.len()) as u16
    }

    /// The MTUs as of the last [`is_up`](Self::is_up), if they can be known.
    pub(crate) fn mtus(&self) -> Option<Mtus> {
        Some(self.as_tap()?.monitor.as_ref()?.mtus())
    }

    /// Discards the frames that wait for the guest, and says how many they were.
    pub(crate) fn discard(&self) -> u64 {
        match self.kind() {
            Some(Kind::Tap(tap)) => tap.discard(),
            Some(Kind::Passt(passt)) => passt.discard(),
            None => self.outlets().iter().map(Outlet::discard).sum(),
        }
    }

    /// Like [`discard`](Self::discard), and also gives up whatever else an earlier guest has left.
    pub(crate) fn forget_guest(&self) -> u64 {
        match self.kind() {
            Some(Kind::Passt(passt)) => passt.forget_guest(),
            _ => self.discard(),
        }
    }

    /// The most that it can do.
    pub(crate) fn offloads(&self) -> Offloads {
        match self.kind() {
            Some(Kind::Tap(tap)) => tap.offloads,
            Some(Kind::Passt(_)) => Offloads::NONE,
            None => Offloads::ALL,
        }
    }

    pub(crate) fn set_offloads(&self, offloads: Offloads) -> io::Result<()> {
        self.member().inspect(|it| it.set_offloads(offloads));
        self.as_tap()
            .map_or(Ok(()), |tap| tap.set_offloads(offloads))
    }

    pub(crate) fn set_header_len(&self, len: usize) -> io::Result<()> {
        self.as_tap().map_or(Ok(()), |tap| tap.set_header_len(len))
    }

    /// Starts or stops steering frames to a pair.
    pub(crate) fn attach(&self, pair: usize, attached: bool) -> io::Result<()> {
        self.member().inspect(|it| it.attach(pair, attached));
        self.as_tap()
            .map_or(Ok(()), |tap| tap.attach(pair, attached))
    }

    pub(crate) fn is_up(&self) -> bool {
        self.kind().is_none_or(|kind| match kind {
            Kind::Tap(tap) => tap.is_up(),
            Kind::Passt(passt) => passt.is_running(),
        })
    }

    /// What to watch for a change in [`Self::is_up`].
    pub(crate) fn link_events(&self) -> Option<(BorrowedFd<'_>, Interest)> {
        match self.kind()? {
            Kind::Tap(tap) => Some((tap.monitor.as_ref()?.as_fd(), Interest::READ)),
            Kind::Passt(passt) => Some((passt.as_fd(), Interest::PEER_SHUTDOWN)),
        }
    }

    /// Pairs that have no queue of their own share those that there are. A switch has no descriptors.
    pub(crate) fn port(&self, pair: usize) -> Option<Port> {
        match &self.0 {
            End::Host(kind) => Some(Port {
                wire: kind.clone(),
                pair: pair % usize::from(self.pairs()),
            }),
            End::Switch(_) => None,
        }
    }
}

/// The interface's name, `passt`, or `switch` and the switch's name.
impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.plug() {
            Some(plug) => write!(f, "switch {}", plug.switch.name()),
            None => f.write_str(self.as_tap().map_or("passt", |tap| &tap.name)),
        }
    }
}
