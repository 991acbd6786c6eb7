//! The two rtnetlink requests that a tap needs: describe an interface, and change it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fmt, io};

use nix::libc;
use nix::libc::{
    IFF_UP, IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MASTER,
    IFLA_MTU, NLM_F_ACK, NLM_F_REQUEST, NLMSG_ERROR, RTM_GETLINK, RTM_SETLINK, RTMGRP_LINK,
};
use nix::sys::socket::{self as net, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockType};

use crate::Mac;

/// The sizes of `struct nlmsghdr` and of `struct ifinfomsg`.
const MESSAGE: usize = 16;
const INTERFACE: usize = 16;

const IFLA_TUN_OWNER: u16 = 1;
const IFLA_TUN_GROUP: u16 = 2;
const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;

#[derive(Debug)]
pub(super) struct Link {
    pub index: u32,
    pub flags: u32,
    pub mtu: u32,
    pub address: Vec<u8>,
    /// Its bridge's index, or 0.
    pub master: u32,
    /// Its driver, such as `tun` or `bridge`; empty for hardware.
    pub kind: String,
    /// How many of its queues are open, if it is a multi-queue tap.
    pub open_queues: u32,
    /// Whether it has an owner or a group, if it is a tap.
    pub reserved: bool,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Change {
    pub address: Option<Mac>,
    pub mtu: Option<u32>,
    pub master: Option<u32>,
    pub up: bool,
    pub all_multicast: bool,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.mtu.map(|mtu| format!("to an MTU of {mtu}")),
            self.master.map(|_| "into the bridge".into()),
            self.up.then(|| "up".into()),
        ];
        f.write_str(
            &parts
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" and "),
        )
    }
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &(4 + value.len() as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn find_attribute(mut bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let (len, kind) = (
            usize::from(u16::from_ne_bytes([a, b])),
            u16::from_ne_bytes([c, d]),
        );
        let value = bytes.get(4..len)?;
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        bytes = bytes.get(len.next_multiple_of(4)..)?;
    }
}

impl Link {
    fn parse(body: &[u8]) -> Option<Self> {
        let find = |kind| find_attribute(body.get(INTERFACE..)?, kind);
        let info = |kind| find_attribute(find(IFLA_LINKINFO)?, kind);
        // Another driver means other things by the same numbers.
        let tun = info(IFLA_INFO_DATA).filter(|_| info(IFLA_INFO_KIND) == Some(b"tun\0"));
        let count = |kind| word(find_attribute(tun?, kind)?, 0);
        Some(Self {
            index: word(body, 4)?,
            flags: word(body, 8)?,
            mtu: word(find(IFLA_MTU)?, 0)?,
            address: find(IFLA_ADDRESS).unwrap_or_default().into(),
            master: find(IFLA_MASTER)
                .and_then(|master| word(master, 0))
                .unwrap_or(0),
            kind: String::from_utf8_lossy(info(IFLA_INFO_KIND).unwrap_or_default())
                .trim_end_matches('\0')
                .into(),
            open_queues: [IFLA_TUN_NUM_QUEUES, IFLA_TUN_NUM_DISABLED_QUEUES]
                .into_iter()
                .filter_map(count)
                .fold(0, u32::saturating_add),
            reserved: count(IFLA_TUN_OWNER).or(count(IFLA_TUN_GROUP)).is_some(),
        })
    }
}

#[derive(Debug)]
pub(super) struct Netlink(OwnedFd);

impl Netlink {
    /// It need not block: the kernel answers a request before `send` returns.
    pub fn open() -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Ok(Self(net::socket(
            AddressFamily::Netlink,
            SockType::Raw,
            flags,
            None,
        )?))
    }

    /// A socket that gets a message whenever an interface changes.
    pub fn subscribe() -> io::Result<Self> {
        let this = Self::open()?;
        net::bind(this.0.as_raw_fd(), &NetlinkAddr::new(0, RTMGRP_LINK as u32))?;
        Ok(this)
    }

    pub fn get(&self, index: u32) -> io::Result<Option<Link>> {
        self.describe(index, &[])
    }

    /// The bridge that `port` is in.
    pub fn bridge_of(&self, port: &Link) -> io::Result<Option<Link>> {
        if port.master == 0 {
            return Ok(None);
        }
        let master = self.get(port.master)?;
        Ok(master.filter(|master| master.kind == "bridge"))
    }

    pub fn find(&self, name: &str) -> io::Result<Option<Link>> {
        self.describe(0, &attribute(IFLA_IFNAME, format!("{name}\0").as_bytes()))
    }

    fn describe(&self, index: u32, attributes: &[u8]) -> io::Result<Option<Link>> {
        match self.ask(RTM_GETLINK, 0, [index, 0, 0], attributes) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            body => Link::parse(&body?)
                .map(Some)
                .ok_or(io::ErrorKind::InvalidData.into()),
        }
    }

    pub fn change(&self, index: u32, change: &Change) -> io::Result<()> {
        let attributes = [
            change
                .address
                .map(|mac| attribute(IFLA_ADDRESS, &mac.bytes())),
            change
                .mtu
                .map(|mtu| attribute(IFLA_MTU, &mtu.to_ne_bytes())),
            change
                .master
                .map(|master| attribute(IFLA_MASTER, &master.to_ne_bytes())),
        ];
        let attributes: Vec<u8> = attributes.into_iter().flatten().flatten().collect();
        let flags = [
            (change.up, IFF_UP),
            (change.all_multicast, libc::IFF_ALLMULTI),
        ];
        let flags = flags
            .iter()
            .map(|&(on, flag)| u32::from(on) * flag as u32)
            .sum();
        self.ask(RTM_SETLINK, NLM_F_ACK, [index, flags, flags], &attributes)
            .map(drop)
    }

    /// `interface` is an index, flags, and the mask of the flags to change. Returns the reply's body.
    fn ask(
        &self,
        kind: u16,
        flags: i32,
        interface: [u32; 3],
        attributes: &[u8],
    ) -> io::Result<Vec<u8>> {
        let request = [
            &((MESSAGE + INTERFACE + attributes.len()) as u32).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &((NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
            // The sequence number, port, address family and device type.
            &[0; 12],
            interface.map(u32::to_ne_bytes).as_flattened(),
            attributes,
        ]
        .concat();
        net::send(self.0.as_raw_fd(), &request, MsgFlags::empty())?;
        let mut reply = vec![0; 8192];
        let len = net::recv(self.0.as_raw_fd(), &mut reply[..], MsgFlags::empty())?;
        let body = reply.get(MESSAGE..len).ok_or(io::ErrorKind::InvalidData)?;
        let is_status = reply[4..6] == (NLMSG_ERROR as u16).to_ne_bytes();
        match word(body, 0) {
            Some(status @ 1..) if is_status => Err(io::Error::from_raw_os_error(-(status as i32))),
            _ => Ok(body.into()),
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
