//! Finding or creating a tap interface, and setting it up.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use libc::{IFF_LOWER_UP, IFF_MULTI_QUEUE, IFF_NO_PI, IFF_TAP, IFF_UP, IFF_VNET_HDR, IFNAMSIZ};
use rustix::fs::{Mode, OFlags};

use super::netlink::{Change, Link, Monitor, Netlink};
use super::tap::{self, Tap};
use crate::{Error, Mac, Result};

const CLONE_DEVICE: &str = "/dev/net/tun";

/// Which tap to use, and how to set it up.
#[derive(Clone, Copy, Debug)]
pub struct TapOptions<'a> {
    /// A tap that is created under this name stays when the device has gone, so that its addresses
    /// and routes survive a restart. With no name it is called `khvN`, and does not stay.
    pub name: Option<&'a str>,
    /// The bridge that it joins.
    pub bridge: Option<&'a str>,
    /// Its MTU. By default it keeps its own, or gets the bridge's when it is created.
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

pub(super) fn open(options: &TapOptions) -> Result<Tap> {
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

    // Until it is made to stay, a new tap goes away by itself if anything fails.
    let mut tap = Tap::new(open_queues(options.name.unwrap_or("khv%d"), options.pairs)?)?;
    let name = tap.name.clone();
    if existing.is_none() {
        // Anyone may open a tap that has no owner, even add a queue to one that is in use.
        let user = rustix::process::geteuid().as_raw();
        tap::set(&tap.queues[0], libc::TUNSETOWNER, user.into()).map_err(|error| {
            let remedy = "use a tap made with `ip tuntap add NAME mode tap user $USER`";
            Error::cannot(&format!("reserve {name} for user {user}"), error, remedy)
        })?;
    }
    let link = netlink
        .find(&name)
        .and_then(|link| link.ok_or(ErrorKind::NotFound.into()))
        .map_err(unlisted)?;
    // Another program has opened it at the same moment.
    if link.open_queues > options.pairs.into() {
        return Err(in_use(&name));
    }
    let inherited = bridge
        .as_ref()
        .filter(|_| existing.is_none())
        .map(|bridge| bridge.mtu);
    let mtu = options.mtu.map(u32::from).or(inherited).unwrap_or(link.mtu);

    // Only what differs, so that a tap that is ready needs no privilege.
    let change = Change {
        address: options.address.filter(|_| existing.is_none()),
        mtu: Some(mtu).filter(|&mtu| mtu != link.mtu),
        master: bridge
            .map(|bridge| bridge.index)
            .filter(|&bridge| bridge != link.master),
        up: link.flags & IFF_UP as u32 == 0,
    };
    let cannot = |error| {
        let remedy =
            "run as root or with CAP_NET_ADMIN, or have it set up beforehand with `ip link set`";
        Error::cannot(&format!("set {name} {change}"), error, remedy)
    };
    if change != Change::default() {
        netlink.change(link.index, &change).map_err(cannot)?;
    }
    tap.mtu = u16::try_from(mtu).ok();
    tap.monitor = Some(Monitor::open(link.index).map_err(unlisted)?);
    if options.name.is_some() && existing.is_none() {
        tap::set(&tap.queues[0], libc::TUNSETPERSIST, 1).map_err(cannot)?;
    }
    Ok(tap)
}

fn unlisted(error: io::Error) -> Error {
    Error::cannot(
        "list the network interfaces",
        error,
        "allow AF_NETLINK sockets, or pass a tap with --tap-fd",
    )
}

/// Linux's rule for names, and no `%`, which it would replace with a number.
fn find(netlink: &Netlink, name: &str) -> Result<Option<Link>> {
    let forbidden = |c: char| c.is_whitespace() || c.is_control() || "/:%".contains(c);
    if !(1..IFNAMSIZ).contains(&name.len())
        || name.contains(forbidden)
        || [".", ".."].contains(&name)
    {
        let remedy = "give 1 to 15 bytes, with no space, `/`, `:` or `%`";
        return Err(Error::new(
            format!("{name:?} cannot be an interface's name"),
            remedy,
        ));
    }
    netlink.find(name).map_err(unlisted)
}

fn find_bridge(netlink: &Netlink, name: &str) -> Result<Link> {
    match find(netlink, name)? {
        Some(link) if link.kind == "bridge" => Ok(link),
        Some(_) => Err(Error::new(
            format!("{name} is not a bridge"),
            "`ip link show type bridge` lists them",
        )),
        None => Err(Error::new(
            format!("there is no bridge {name}"),
            format!("create it with `ip link add {name} up type bridge`"),
        )),
    }
}

fn find_tap(netlink: &Netlink, name: &str) -> Result<Option<Link>> {
    match find(netlink, name)? {
        Some(link) if link.kind != "tun" => Err(Error::new(
            format!("{name} exists, and is not a tap"),
            "give the tap a name of its own",
        )),
        // Linux would let a second program add queues, and then share the frames between the two.
        // A tap that is down shows no carrier, and one that has a single queue shows no count.
        Some(link) if link.open_queues != 0 || link.flags & IFF_LOWER_UP as u32 != 0 => {
            Err(in_use(name))
        }
        link => Ok(link),
    }
}

fn in_use(name: &str) -> Error {
    Error::new(
        format!("the tap {name} is in use"),
        "stop the program that has it open, or name another",
    )
}

fn open_queues(name: &str, pairs: u16) -> Result<Vec<OwnedFd>> {
    let open = || {
        rustix::fs::open(CLONE_DEVICE, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).map_err(
            |error| {
                let remedy = match error.kind() {
                    ErrorKind::PermissionDenied => "make it readable and writable, or give --user",
                    _ => "load the driver with `modprobe tun`, or give --user",
                };
                Error::cannot(&format!("open {CLONE_DEVICE}"), error, remedy)
            },
        )
    };
    let attach = |queue: &OwnedFd, name: &str, flags| {
        tap::request(
            queue,
            libc::TUNSETIFF,
            name,
            IFF_TAP | IFF_NO_PI | IFF_VNET_HDR | flags,
        )
    };
    let refused = |error: io::Error| {
        let remedy = match error.raw_os_error() {
            Some(libc::EBUSY) => return in_use(name),
            Some(libc::EINVAL) => format!("it must be made with `ip tuntap add {name} mode tap multi_queue`; delete it first"),
            _ => "run as root, use a tap made for you with `ip tuntap add NAME mode tap user $USER`, or give --user".into(),
        };
        Error::cannot(
            &format!("open {pairs} queue(s) of the tap {name}"),
            error,
            &remedy,
        )
    };

    // Whether a tap can have several queues is fixed when it is made, so ours always can.
    let mut queues = vec![open()?];
    let (name, _) = match attach(&queues[0], name, IFF_MULTI_QUEUE) {
        Err(error) if pairs == 1 && error.kind() == ErrorKind::InvalidInput => {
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
