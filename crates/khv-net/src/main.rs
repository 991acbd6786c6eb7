//! The network daemon: flags in, [`Net`] out.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{ArgGroup, Parser, value_parser};
use khv_daemon::{Daemon, Flags, Result, Sandbox, Value, bail, json};
use khv_net::{IOCTLS, MAX_PAIRS, Mac, Net, TapOptions, Traffic, Wire};
use khv_units::{TokenBucket, parse_byte_rate, parse_count_rate};

const LIMITS: &str = "Limits (rx is to the guest, tx is from it)";

/// Serves a virtio network device to a KHV guest or a vhost-user frontend
#[derive(Parser)]
#[command(name = "khv-net", version)]
#[command(group = ArgGroup::new("wire").required(true).multiple(true).args(["tap", "bridge", "tap_fd", "user"]))]
struct Arguments {
    /// Use this tap interface. If it is missing it is created, and stays afterwards
    #[arg(long, value_name = "NAME")]
    tap: Option<String>,

    /// Put the tap into this bridge. With no --tap, a temporary one is made
    #[arg(long, value_name = "NAME")]
    bridge: Option<String>,

    /// Use these inherited descriptors of a tap or macvtap, one for each queue pair
    #[arg(long, value_name = "N[,N...]", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["tap", "bridge", "queues"], value_parser = value_parser!(RawFd).range(0..))]
    tap_fd: Vec<RawFd>,

    /// Reach the network through passt, with no privileges and no set-up
    #[arg(long, conflicts_with_all = ["tap", "bridge", "tap_fd", "queues"])]
    user: bool,

    /// With --user, let the guest reach the host's loopback services, at its gateway's address
    #[arg(long, conflicts_with_all = ["tap", "bridge", "tap_fd"])]
    host_loopback: bool,

    /// Add an argument to passt's command line, such as --tcp-ports=2222:22
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, conflicts_with_all = ["tap", "bridge", "tap_fd"])]
    passt_arg: Vec<OsString>,

    /// The guest's Ethernet address [default: the same on every start]
    #[arg(long, value_name = "ADDRESS")]
    mac: Option<Mac>,

    /// The MTU of the tap, and the one that the guest is told [default: the tap's or its bridge's]
    #[arg(long, value_name = "BYTES")]
    mtu: Option<u16>,

    /// How many queue pairs, each with a thread [default: 1, or as many as QEMU asks for, up to 15]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MAX_PAIRS)))]
    queues: Option<u16>,

    /// Bytes a second to the guest, such as 10M or 100mbit
    #[arg(long, value_name = "RATE", help_heading = LIMITS, value_parser = parse_byte_rate)]
    rx_rate: Option<u64>,

    /// Bytes a second from the guest
    #[arg(long, value_name = "RATE", help_heading = LIMITS, value_parser = parse_byte_rate)]
    tx_rate: Option<u64>,

    /// Frames a second to the guest, such as 50k
    #[arg(long, value_name = "RATE", help_heading = LIMITS, value_parser = parse_count_rate)]
    rx_packet_rate: Option<u64>,

    /// Frames a second from the guest
    #[arg(long, value_name = "RATE", help_heading = LIMITS, value_parser = parse_count_rate)]
    tx_packet_rate: Option<u64>,

    #[command(flatten)]
    daemon: Flags,
}

impl Arguments {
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

    /// Differs between machines, guests and a guest's devices, but not between starts.
    fn default_mac(&self, daemon: &Daemon) -> Mac {
        let machine = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
        let whom = match (daemon.guest(), self.daemon.socket_path()) {
            // One tap serves one device, but a bridge or passt can serve several of a guest.
            (Some((guest, _)), _) if self.tap.is_some() => guest.to_string(),
            (Some((guest, slot)), _) => format!("{guest}/{}", slot.number()),
            (None, Some(path)) => std::path::absolute(path)
                .unwrap_or_default()
                .display()
                .to_string(),
            // Nothing else tells two such daemons on one bridge apart.
            (None, None) if self.tap.is_none() => std::process::id().to_string(),
            (None, None) => String::new(),
        };
        Mac::derive(&format!("{} {} {whom}", machine.trim(), self.identity()))
    }

    fn wire(&self, mac: Mac, spare_pairs: bool) -> Result<Wire> {
        Ok(if self.host_loopback {
            Wire::passt_with_host_loopback(self.mtu, &self.passt_arg)?
        } else if self.user {
            Wire::passt(self.mtu, &self.passt_arg)?
        } else if self.tap_fd.is_empty() {
            let options = TapOptions {
                name: self.tap.as_deref(),
                bridge: self.bridge.as_deref(),
                mtu: self.mtu,
                address: Some(mac.for_host()),
                pairs: self.queues.unwrap_or(1),
            };
            match spare_pairs {
                true => Wire::tap_with_spare_queues(&options)?,
                false => Wire::tap(&options)?,
            }
        } else {
            Wire::from_fds(
                self.tap_fd
                    .iter()
                    .map(|&fd| khv_daemon::inherited(fd))
                    .collect::<Result<_>>()?,
            )?
        })
    }
}

fn figures(traffic: &Traffic) -> Value {
    json!({
        "frames": traffic.frames(),
        "bytes": traffic.bytes(),
        "dropped": traffic.dropped(),
        "rate": traffic.byte_limit.rate(),
        "packet_rate": traffic.frame_limit.rate(),
    })
}

fn serve(arguments: Arguments) -> Result<()> {
    // The slot or socket comes first, so that a refusal there leaves no tap behind.
    let mut daemon = Daemon::new(arguments.daemon.clone(), &arguments.identity())?;
    let mac = arguments
        .mac
        .unwrap_or_else(|| arguments.default_mac(&daemon));
    // A vhost-user frontend has a number of pairs of its own, and spare ones cost nothing unused.
    let spare = arguments.queues.is_none() && daemon.guest().is_none();
    let wire = arguments.wire(mac, spare)?;
    let mac = arguments.mac.or(wire.required_mac()).unwrap_or(mac);
    let interface = wire.to_string();
    let mut net = Net::new(wire, mac, arguments.mtu)?;
    if spare {
        net = net.with_spare_pairs(arguments.tap_fd.len().max(1) as u16)?;
    }
    if let Some((_, slot)) = daemon.guest() {
        net = net.remembering(slot.keepsake());
    }
    let net = Arc::new(net);

    type Limit = fn(&Net) -> &TokenBucket;
    let limits: [(_, _, Limit); 4] = [
        ("rx-rate", arguments.rx_rate, |net| {
            &net.received().byte_limit
        }),
        ("tx-rate", arguments.tx_rate, |net| {
            &net.transmitted().byte_limit
        }),
        ("rx-packet-rate", arguments.rx_packet_rate, |net| {
            &net.received().frame_limit
        }),
        ("tx-packet-rate", arguments.tx_packet_rate, |net| {
            &net.transmitted().frame_limit
        }),
    ];
    for (name, rate, limit) in limits {
        limit(&net).set_rate(rate.unwrap_or(0));
        let parse = if name.contains("packet") {
            parse_count_rate
        } else {
            parse_byte_rate
        };
        let net = net.clone();
        let apply = move |rate| limit(&net).set_rate(rate);
        daemon = daemon.limit(name, rate.unwrap_or(0), parse, apply);
    }
    let (plug, counted) = (net.clone(), net.clone());
    daemon
        .setting("link", move |text| {
            plug.set_plugged(match text {
                "up" => true,
                "down" => false,
                _ => bail!("a link cannot be {text:?}\n  give up or down"),
            });
            Ok(())
        })
        .stats(move || {
            json!({
                "interface": interface,
                "mac": mac.to_string(),
                "link": if counted.is_link_up() { "up" } else { "down" },
                "active_pairs": counted.active_pairs(),
                "rx": figures(counted.received()),
                "tx": figures(counted.transmitted()),
            })
        })
        .sandbox(Sandbox::new().ioctls(&IOCTLS))
        .serve(net)
}

fn main() -> ExitCode {
    khv_daemon::main("net", &[], serve)
}
