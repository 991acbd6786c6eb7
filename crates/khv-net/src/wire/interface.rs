//! Finding or creating a tap interface, and setting it up.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::libc;
use nix::libc::{IFF_LOWER_UP, IFF_MULTI_QUEUE, IFF_NO_PI, IFF_TAP, IFF_UP, IFF_VNET_HDR};
use nix::sys::stat::Mode;

use super::macvtap;
use super::monitor::Monitor;
use super::netlink::{Change, Link, Netlink};
use super::tap::{self, Tap};
use crate::{Error, ErrorKind, Mac, Result, error};

const CLONE_DEVICE: &str = "/dev/net/tun";
/// A tap's MTU and its Ethernet header together fit 16 bits.
const LARGEST_TAP_MTU: u32 = 65521;

/// Which tap to use, and how to set it up.
#[derive(Clone, Copy, Debug)]
pub struct TapOptions<'a> {
    /// A tap that is created under this name stays when the device has gone, so that its addresses
    /// and routes survive a restart. With no name it is called `khvN`, and does not stay.
    pub name: Option<&'a str>,
    /// The bridge that it joins.
    pub bridge: Option<&'a str>,
    /// Its MTU. By default it keeps its own, or gets the bridge's when it is created. Either way it
    /// is kept high enough not to lower the bridge's.
    pub mtu: Option<u16>,
    /// Its Ethernet address, if it is created. By default a random one.
    pub address: Option<Mac>,
    /// How many queue pairs; 1 by default.
    pub pairs: u16,
}

impl Default for TapOptions<'_> {
    fn default() -> Self {
        Self {
            name: None,
            bridge: None,
            mtu: None,
            address: None,
            pairs: 1,
        }
    }
}

/// Whether a tap must have a queue for each pair.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Queues {
    Exactly,
    UpTo,
}

pub(super) fn open(options: &TapOptions, queues: Queues) -> Result<Tap> {
    let netlink = Netlink::open().map_err(unlisted)?;
    let bridge = options
        .bridge
        .map(|name| find_bridge(&netlink, name))
        .transpose()?;
    let existing = options
        .name
        .map(|name| find_tap(&netlink, name))
        .transpose()?
        .flatten();

    let is_macvtap = existing.as_ref().is_some_and(|it| it.kind == "macvtap");
    let pattern = options.name.unwrap_or("khv%d");
    if is_macvtap && bridge.is_some() {
        let problem = format!("the macvtap {pattern} cannot join a bridge");
        return Err(Error::invalid(problem).remedy("leave the bridge out, or name a tap"));
    }

    // Until it is made to stay, a new tap goes away by itself if anything fails.
    let mut tap = Tap::new(match is_macvtap {
        true => macvtap::open_queues(pattern, options.pairs)?,
        false => open_queues(pattern, options.pairs, queues)?,
    })?;
    let name = tap.name.clone();
    if existing.is_none() {
        reserve(&tap)?;
    }
    let link = netlink
        .find(&name)
        .and_then(|link| link.ok_or(io::ErrorKind::NotFound.into()))
        .map_err(unlisted)?;
    // Another program has opened it at the same moment.
    if link.open_queues as usize > tap.queues.len() {
        return Err(in_use(&name));
    }
    let inherited = bridge
        .as_ref()
        .filter(|_| existing.is_none())
        .map(|bridge| bridge.mtu);
    let mut mtu = options.mtu.map(u32::from).or(inherited).unwrap_or(link.mtu);
    let present_bridge = netlink.bridge_of(&link).map_err(unlisted)?;
    if let Some(bridge) = bridge.as_ref().or(present_bridge.as_ref()) {
        mtu = mtu_in_bridge(mtu, &link, bridge)?;
    }

    // Only what differs, so that a tap that is ready needs no privilege.
    let change = Change {
        address: options.address.filter(|_| existing.is_none()),
        mtu: Some(mtu).filter(|&mtu| mtu != link.mtu),
        master: bridge
            .map(|bridge| bridge.index)
            .filter(|&bridge| bridge != link.master),
        up: link.flags & IFF_UP as u32 == 0,
        all_multicast: false,
    };
    let cannot = |error| {
        let remedy =
            "run as root or with CAP_NET_ADMIN, or have it set up beforehand with `ip link set`";
        error::cannot(&format!("set {name} {change}"), error, remedy)
    };
    if change != Change::default() {
        netlink.change(link.index, &change).map_err(cannot)?;
    }
    if is_macvtap {
        hear_multicast(&netlink, &link, &name);
    } else if !link.reserved {
        // Whoever could open it next would be on the bridge. Any other tap is left as its maker
        // wanted it, since an owner can never be taken off again.
        if change.master.is_some() {
            reserve(&tap)?;
        } else {
            tracing::warn!(
                "the tap {name} has no owner, so any user can open it; make it with `ip tuntap add {name} mode tap user $USER`"
            );
        }
    }
    tap.monitor = Some(Monitor::open(link.index).map_err(unlisted)?);
    if options.name.is_some() && existing.is_none() {
        tap::set(&tap.queues[0], libc::TUNSETPERSIST, 1).map_err(cannot)?;
    }
    Ok(tap)
}

/// Takes over a tap that someone else has opened, and follows it if it is in this namespace.
pub(super) fn adopt(queues: Vec<OwnedFd>) -> Result<Tap> {
    let mut tap = Tap::new(queues)?;
    let link = Netlink::open().and_then(|netlink| netlink.find(&tap.name));
    // Another namespace's tap may share its name with an interface of this one.
    if let (Ok(Some(link)), Ok(address)) = (link, tap.address())
        && link.address == address
    {
        tap.monitor = Some(Monitor::open(link.index).map_err(unlisted)?);
    }
    Ok(tap)
}

/// A macvtap does not know which groups its guest joins, and IPv6 needs some to find neighbours.
fn hear_multicast(netlink: &Netlink, link: &Link, name: &str) {
    let change = Change {
        all_multicast: true,
        ..Change::default()
    };
    if link.flags & libc::IFF_ALLMULTI as u32 == 0 && netlink.change(link.index, &change).is_err() {
        tracing::warn!("IPv6 will not work until you run `ip link set {name} allmulticast on`");
    }
}

/// Anyone may open a tap that has no owner, even add a queue to one that is in use.
fn reserve(tap: &Tap) -> Result<()> {
    let (name, user) = (&tap.name, nix::unistd::geteuid().as_raw());
    tap::set(&tap.queues[0], libc::TUNSETOWNER, user.into()).map_err(|error| {
        let remedy = "use a tap made with `ip tuntap add NAME mode tap user $USER`";
        error::cannot(&format!("reserve {name} for user {user}"), error, remedy)
    })
}

/// The MTU for `tap`, which is in `bridge` or about to be.
///
/// A bridge falls to the lowest MTU among its ports, and takes the host's traffic down with it.
fn mtu_in_bridge(wanted: u32, tap: &Link, bridge: &Link) -> Result<u32> {
    let floor = match tap.master == bridge.index {
        true => bridge.mtu.min(tap.mtu),
        false => bridge.mtu,
    };
    if floor > LARGEST_TAP_MTU {
        return Err(Error::invalid(format!(
            "the bridge has an MTU of {floor}, which is more than a tap can have"
        ))
        .remedy(format!(
            "lower it with `ip link set BRIDGE mtu {LARGEST_TAP_MTU}`"
        )));
    }
    Ok(wanted.max(floor))
}

fn unlisted(error: io::Error) -> Error {
    error::cannot(
        "list the network interfaces",
        error,
        "allow AF_NETLINK sockets, or pass a tap with --tap-fd",
    )
}

fn find(netlink: &Netlink, name: &str) -> Result<Option<Link>> {
    khv_options::library::net::check_interface(name)?;
    netlink.find(name).map_err(unlisted)
}

fn find_bridge(netlink: &Netlink, name: &str) -> Result<Link> {
    match find(netlink, name)? {
        Some(link) if link.kind == "bridge" => Ok(link),
        Some(_) => Err(Error::invalid(format!("{name} is not a bridge"))
            .remedy("`ip link show type bridge` lists them")),
        None => Err(
            Error::new(ErrorKind::NotFound, format!("there is no bridge {name}")).remedy(format!(
                "create it with `ip link add {name} up type bridge`"
            )),
        ),
    }
}

fn find_tap(netlink: &Netlink, name: &str) -> Result<Option<Link>> {
    // `kill` returns before its victim has closed its tap, so a holder gets a moment to vanish.
    for _ in 0..25 {
        match find(netlink, name)? {
            Some(link) if link.kind == "macvtap" => return Ok(Some(link)),
            Some(link) if link.kind != "tun" => {
                return Err(Error::new(
                    ErrorKind::Exists,
                    format!("{name} exists, and is not a tap"),
                )
                .remedy("give the tap a name of its own"));
            }
            // Linux would let a second program add queues, and then share the frames between the
            // two. A tap that is down shows no carrier, and one with a single queue shows no count.
            Some(link) if link.open_queues != 0 || link.flags & IFF_LOWER_UP as u32 != 0 => {
                std::thread::sleep(Duration::from_millis(20));
            }
            link => return Ok(link),
        }
    }
    Err(in_use(name))
}

fn in_use(name: &str) -> Error {
    Error::new(ErrorKind::Busy, format!("the tap {name} is in use"))
        .remedy("stop the program that has it open, or name another")
}

fn open_queues(name: &str, mut pairs: u16, wanted: Queues) -> Result<Vec<OwnedFd>> {
    let open = || {
        nix::fcntl::open(
            CLONE_DEVICE,
            OFlag::O_RDWR | OFlag::O_CLOEXEC,
            Mode::empty(),
        )
        .map_err(|error| {
            let remedy = match error {
                Errno::EACCES | Errno::EPERM => "make it readable and writable, or give --user",
                _ => "load the driver with `modprobe tun`, or give --user",
            };
            error::cannot(&format!("open {CLONE_DEVICE}"), error, remedy)
        })
    };
    let attach = |queue: &OwnedFd, name: &str, flags| {
        tap::request(
            queue,
            libc::TUNSETIFF,
            name,
            IFF_TAP | IFF_NO_PI | IFF_VNET_HDR | flags,
        )
    };
    let one_will_do = pairs == 1 || wanted == Queues::UpTo;
    let what = match one_will_do {
        true => format!("open the tap {name}"),
        false => format!("open {pairs} queues of the tap {name}"),
    };
    let refused = |error: io::Error| {
        let remedy = match error.raw_os_error() {
            Some(libc::EBUSY) => return in_use(name),
            Some(libc::EINVAL) => format!("it must be made with `ip tuntap add {name} mode tap multi_queue`; delete it first"),
            _ => "run as root, use a tap made for you with `ip tuntap add NAME mode tap user $USER`, or give --user".into(),
        };
        error::cannot(&what, error, &remedy)
    };

    // Whether a tap can have several queues is fixed when it is made, so ours always can.
    let mut queues = vec![open()?];
    let (name, _) = match attach(&queues[0], name, IFF_MULTI_QUEUE) {
        Err(error) if one_will_do && error.kind() == io::ErrorKind::InvalidInput => {
            pairs = 1;
            attach(&queues[0], name, 0)
        }
        result => result,
    }
    .map_err(refused)?;
    for pair in 1..usize::from(pairs) {
        queues.push(open()?);
        attach(&queues[pair], &name, IFF_MULTI_QUEUE).map_err(refused)?;
    }
    Ok(queues)
}
