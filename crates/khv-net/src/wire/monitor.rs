//! Following a tap's state and MTU.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Mutex;

use nix::errno::Errno;
use nix::libc::IFF_UP;
use nix::sys::socket::{MsgFlags, recv};

use super::netlink::Netlink;
use crate::lock::lock;

/// The longest packets that a tap carries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mtus {
    /// The tap's own MTU.
    pub tap: u16,
    /// That or its bridge's, whichever is lower.
    pub network: u16,
}

/// Follows one interface. It is readable when any interface has changed.
#[derive(Debug)]
pub(super) struct Monitor {
    index: u32,
    events: Netlink,
    questions: Netlink,
    seen: Mutex<Seen>,
}

#[derive(Debug)]
struct Seen {
    /// `None` if the interface has been deleted, or moved to another namespace.
    up: Option<bool>,
    mtus: Mtus,
}

impl Monitor {
    pub fn open(index: u32) -> io::Result<Self> {
        let (events, questions) = (Netlink::subscribe()?, Netlink::open()?);
        let seen = look(&questions, index).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self {
            index,
            events,
            questions,
            seen: Mutex::new(seen),
        })
    }

    /// Catches up with the news. `None` if the interface is out of sight.
    pub fn is_up(&self) -> Option<bool> {
        let (mut seen, mut changed) = (lock(&self.seen), false);
        // Events can be lost (NOBUFS), so they only say when to ask.
        while let Ok(_) | Err(Errno::ENOBUFS) =
            recv(self.as_fd().as_raw_fd(), &mut [0; 1], MsgFlags::empty())
        {
            changed = true;
        }
        if changed {
            match look(&self.questions, self.index) {
                Some(news) => *seen = news,
                None => seen.up = None,
            }
        }
        seen.up
    }

    /// The MTUs when the interface was last seen.
    pub fn mtus(&self) -> Mtus {
        lock(&self.seen).mtus
    }
}

fn look(netlink: &Netlink, index: u32) -> Option<Seen> {
    let link = netlink.get(index).ok()??;
    let bridge = netlink.bridge_of(&link).ok()?;
    let network = bridge.map_or(link.mtu, |bridge| bridge.mtu.min(link.mtu));
    let [tap, network] = [link.mtu, network].map(|mtu| mtu.try_into().unwrap_or(u16::MAX));
    Some(Seen {
        up: Some(link.flags & IFF_UP as u32 != 0),
        mtus: Mtus { tap, network },
    })
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
