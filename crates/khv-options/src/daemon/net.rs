//! `khv-net`'s command line.

use std::ffi::OsString;
use std::fmt::Display;
use std::os::fd::RawFd;

use clap::ArgGroup;
use khv_client::Result;
use khv_units::{parse_byte_rate, parse_count_rate};

use super::{Flags, Resource, within};
use crate::library::BY_HAND;
use crate::library::net::{MAX_PAIRS, Mac, check_interface, check_mtu};

const LIMITS: &str = "Limits (rx is to the guest, tx is from it)";

/// Serves a virtio network device to a KHV guest or a vhost-user frontend
#[derive(clap::Parser, Clone, Debug)]
#[command(name = "khv-net", version)]
#[command(group = ArgGroup::new("wire").required(true).multiple(true).args(["tap", "bridge", "tap_fd", "user"]))]
#[non_exhaustive]
pub struct Options {
    /// Use this tap interface. If it is missing it is created, and stays afterwards
    #[arg(long, value_name = "NAME")]
    pub tap: Option<String>,

    /// Put the tap into this bridge. With no tap, a temporary one is made
    #[arg(long, value_name = "NAME")]
    pub bridge: Option<String>,

    /// Use these inherited descriptors of a tap or macvtap, one for each queue pair
    #[arg(long, value_name = "N[,N...]", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["tap", "bridge", "queues"], value_parser = within(0..=RawFd::MAX), help_heading = BY_HAND)]
    pub tap_fd: Vec<RawFd>,

    /// Reach the network through passt, with no privileges and no set-up
    #[arg(long, conflicts_with_all = ["tap", "bridge", "tap_fd", "queues"])]
    pub user: bool,

    /// With user, let the guest reach the host's loopback services, at its gateway's address
    #[arg(long, conflicts_with_all = ["tap", "bridge", "tap_fd"])]
    pub host_loopback: bool,

    /// Add an argument to passt's command line, such as --tcp-ports=2222:22
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with_all = ["tap", "bridge", "tap_fd"])]
    pub passt_arg: Vec<OsString>,

    /// The guest's Ethernet address [default: the same on every start]
    #[arg(long, value_name = "ADDRESS")]
    pub mac: Option<Mac>,

    /// The MTU of the tap, and the one that the guest is told [default: the tap's or its bridge's]
    #[arg(long, value_name = "BYTES")]
    pub mtu: Option<u16>,

    /// How many queue pairs, each with a thread [default: 1, or as many as QEMU asks for, up to 15]
    #[arg(long, value_name = "N", value_parser = within(1..=MAX_PAIRS))]
    pub queues: Option<u16>,

    /// Bytes a second to the guest, such as 10M or 100mbit
    #[arg(long, value_name = "RATE", help_heading = LIMITS, default_value = "off", value_parser = parse_byte_rate)]
    pub rx_rate: u64,

    /// Bytes a second from the guest
    #[arg(long, value_name = "RATE", help_heading = LIMITS, default_value = "off", value_parser = parse_byte_rate)]
    pub tx_rate: u64,

    /// Frames a second to the guest, such as 50k
    #[arg(long, value_name = "RATE", help_heading = LIMITS, default_value = "off", value_parser = parse_count_rate)]
    pub rx_packet_rate: u64,

    /// Frames a second from the guest
    #[arg(long, value_name = "RATE", help_heading = LIMITS, default_value = "off", value_parser = parse_count_rate)]
    pub tx_packet_rate: u64,

    /// What every daemon takes.
    #[command(flatten)]
    pub daemon: Flags,
}

impl super::Options for Options {
    fn flags(&self) -> &Flags {
        &self.daemon
    }

    fn identity(&self) -> String {
        match (
            self.tap.as_ref().or(self.bridge.as_ref()),
            self.tap_fd.first(),
        ) {
            (Some(name), _) => format!("net:{name}"),
            (None, Some(fd)) => format!("net:fd:{fd}"),
            (None, None) => "net:user".into(),
        }
    }

    fn check(&self) -> Result<()> {
        check_mtu(self.mtu)?;
        self.tap
            .iter()
            .chain(&self.bridge)
            .try_for_each(|name| check_interface(name))
    }

    fn resources(&self) -> Result<Vec<Resource>> {
        let (name, bridge, mtu) = (self.tap.clone(), self.bridge.clone(), self.mtu);
        let mut used = match self.user {
            true => vec![Resource::Network, Resource::Program("passt")],
            false => vec![Resource::Tap { name, bridge, mtu }],
        };
        used.extend(
            self.mac
                .map(|mac| Resource::Address("mac", mac.to_string())),
        );
        Ok(used)
    }
}

/// The address of a device that is given none. It differs between machines, and lasts as long as
/// the device's `identity` and `whom` it serves do.
///
/// A guest can have several devices with one identity, as on one bridge. `earlier` counts those
/// that come before this one.
pub fn default_mac(identity: &str, whom: impl Display, earlier: usize) -> Mac {
    let machine = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
    let earlier = if earlier == 0 {
        String::new()
    } else {
        format!("#{earlier}")
    };
    Mac::derive(&format!("{} {identity} {whom}{earlier}", machine.trim()))
}
