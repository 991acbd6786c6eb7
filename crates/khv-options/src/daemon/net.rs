//! `khv-net`'s command line.

use std::ffi::OsString;
use std::fmt::Display;
use std::os::fd::RawFd;

use clap::ArgGroup;
use khv_client::{Error, Result};
use khv_units::{parse_byte_rate, parse_count_rate};

use super::{Flags, Resource, within};
use crate::library::BY_HAND;
use crate::library::net::{MAX_PAIRS, Mac, SwitchRef, check_interface, check_mtu};

const LIMITS: &str = "Limits (rx is to the guest, tx is from it)";

/// Serves a virtio network device to a KHV guest or a vhost-user frontend
#[derive(clap::Parser, Clone, Debug)]
#[command(name = "khv-net", version)]
#[command(group = ArgGroup::new("wire").required(true).multiple(true).args(["tap", "bridge", "tap_fd", "user", "switch"]))]
#[non_exhaustive]
pub struct Options {
    /// Use this tap or macvtap. A missing one is created as a tap, and stays afterwards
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

    /// Be a port of this switch. With nobody to serve, run the switch, with any tap as its uplink
    #[arg(long, value_name = "NAME", conflicts_with_all = ["tap_fd", "user", "host_loopback", "passt_arg", "client"])]
    pub switch: Option<SwitchRef>,

    /// On a switch, let the guest send from any address that no other port has, as a bridge does
    #[arg(long, conflicts_with_all = ["tap", "bridge", "tap_fd", "user"])]
    pub any_mac: bool,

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

impl Options {
    /// With `--switch`, whether this is one of its ports, and not the switch itself.
    pub fn is_port(&self) -> bool {
        let flags = &self.daemon;
        flags.guest.is_some() || flags.socket_path.is_some() || flags.fd.is_some()
    }

    /// Refuses a flag that would have no effect where it is.
    fn check_switch(&self, switch: &SwitchRef) -> Result<()> {
        let (flags, has_tap) = (&self.daemon, self.tap.is_some() || self.bridge.is_some());
        let of_switch = [
            ("tap", self.tap.is_some()),
            ("bridge", self.bridge.is_some()),
            ("cpu", flags.cpu.is_some()),
            ("rt-priority", flags.rt_priority.is_some()),
            ("poll", flags.poll.is_some()),
            ("lock-memory", flags.lock_memory),
        ];
        let of_port = [
            ("mac", self.mac.is_some()),
            ("any-mac", self.any_mac),
            ("mtu", self.mtu.is_some() && !has_tap),
            ("queues", self.queues.is_some()),
            ("rx-rate", self.rx_rate != 0),
            ("tx-rate", self.tx_rate != 0),
            ("rx-packet-rate", self.rx_packet_rate != 0),
            ("tx-packet-rate", self.tx_packet_rate != 0),
        ];
        let (wrong, who, other) = match self.is_port() {
            true => (
                &of_switch[..],
                "a switch's port",
                format!("the switch itself, `khv-net --switch {switch}`"),
            ),
            false => (
                &of_port[..],
                "a switch",
                "a port, which has --guest or --socket-path".into(),
            ),
        };
        match wrong.iter().find(|(_, given)| *given) {
            Some((flag, _)) => Err(Error::invalid(format!("{who} takes no --{flag}"))
                .remedy(format!("give that to {other}"))),
            None => Ok(()),
        }
    }
}

impl super::Options for Options {
    fn flags(&self) -> &Flags {
        &self.daemon
    }

    fn identity(&self) -> String {
        if let Some(switch) = &self.switch {
            return format!("net:switch:{switch}");
        }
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
        self.switch
            .iter()
            .try_for_each(|it| self.check_switch(it))?;
        self.tap
            .iter()
            .chain(&self.bridge)
            .try_for_each(|name| check_interface(name))
    }

    fn resources(&self) -> Result<Vec<Resource>> {
        let (name, bridge, mtu) = (self.tap.clone(), self.bridge.clone(), self.mtu);
        let mut used = match &self.switch {
            Some(switch) => vec![Resource::Switch(switch.clone())],
            None if self.user => vec![Resource::Network, Resource::Program("passt")],
            None => vec![Resource::Tap { name, bridge, mtu }],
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
