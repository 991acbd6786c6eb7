//! The network daemon: flags in, [`Net`] out.

mod lend;

use std::process::ExitCode;
use std::sync::Arc;

use khv_client::Error;
use khv_daemon::{Daemon, Result, Sandbox, Value, bail, json};
use khv_net::{IOCTLS, Mac, Net, TapOptions, Traffic, Wire};
use khv_options::Options as _;
use khv_options::net::{self, Options};
use khv_units::{TokenBucket, parse_byte_rate, parse_count_rate};

/// Differs between machines, guests and a guest's devices, but not between starts.
fn default_mac(options: &Options, daemon: &Daemon) -> Mac {
    let identity = options.identity();
    let neighbours = daemon.guest().into_iter().flat_map(|(_, slot)| {
        slot.neighbours()
            .into_iter()
            .filter(|(number, other)| *number < slot.number() && *other == identity)
    });
    let whom = match (&options.daemon.guest, options.daemon.socket_path()) {
        (Some(guest), _) => guest.clone(),
        (None, Some(path)) => std::path::absolute(path)
            .unwrap_or_default()
            .display()
            .to_string(),
        // Nothing else tells two such daemons on one bridge apart.
        (None, None) if options.tap.is_none() => std::process::id().to_string(),
        (None, None) => String::new(),
    };
    net::default_mac(&identity, whom, neighbours.count())
}

fn wire(options: &Options, mac: Mac, spare_pairs: bool) -> Result<Wire> {
    Ok(if options.host_loopback {
        Wire::passt_with_host_loopback(options.mtu, &options.passt_arg)?
    } else if options.user {
        Wire::passt(options.mtu, &options.passt_arg)?
    } else if options.tap_fd.is_empty() {
        let tap = TapOptions {
            name: options.tap.as_deref(),
            bridge: options.bridge.as_deref(),
            mtu: options.mtu,
            address: Some(mac.for_host()),
            pairs: options.queues.unwrap_or(1),
        };
        match spare_pairs {
            true => Wire::tap_with_spare_queues(&tap)?,
            false => Wire::tap(&tap)?,
        }
    } else {
        Wire::from_fds(
            options
                .tap_fd
                .iter()
                .map(|&fd| khv_daemon::inherited(fd))
                .collect::<Result<_>>()?,
        )?
    })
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

fn serve(mut options: Options) -> Result<()> {
    // The slot or socket comes first, so that a refusal there leaves no tap behind.
    let mut daemon = Daemon::for_options(&options)?;
    let mac = options
        .mac
        .unwrap_or_else(|| default_mac(&options, &daemon));
    // A vhost-user frontend has a number of pairs of its own, and spare ones cost nothing unused.
    let spare = options.queues.is_none() && daemon.guest().is_none();
    let wire = wire(&options, mac, spare)?;
    let mac = options.mac.or(wire.required_mac()).unwrap_or(mac);
    options.mac = Some(mac);
    daemon = daemon.using(&options);
    let interface = wire.to_string();
    let mut net = Net::new(wire, mac, options.mtu)?;
    if spare {
        net = net.with_spare_pairs(options.tap_fd.len().max(1) as u16)?;
    }
    if let Some((_, slot)) = daemon.guest() {
        net = net.remembering(slot.keepsake());
    }
    let net = Arc::new(net);

    type Limit = fn(&Net) -> &TokenBucket;
    let limits: [(_, _, Limit); 4] = [
        ("rx-rate", options.rx_rate, |net| &net.received().byte_limit),
        ("tx-rate", options.tx_rate, |net| {
            &net.transmitted().byte_limit
        }),
        ("rx-packet-rate", options.rx_packet_rate, |net| {
            &net.received().frame_limit
        }),
        ("tx-packet-rate", options.tx_packet_rate, |net| {
            &net.transmitted().frame_limit
        }),
    ];
    for (name, rate, limit) in limits {
        limit(&net).set_rate(rate);
        let parse = if name.contains("packet") {
            parse_count_rate
        } else {
            parse_byte_rate
        };
        let net = net.clone();
        let apply = move |rate| limit(&net).set_rate(rate);
        daemon = daemon.limit(name, rate, parse, apply);
    }
    let (plug, counted) = (net.clone(), net.clone());
    daemon
        .setting("link", move |text| {
            plug.set_plugged(match text {
                "up" => true,
                "down" => false,
                _ => bail!(
                    Error::invalid(format!("a link cannot be {text:?}")).remedy("give up or down")
                ),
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
    match std::env::args_os().nth(1).is_some_and(|word| word == "tap") {
        true => khv_daemon::main("net", &[], |lend::Command::Tap(tap)| Ok(tap.run()?)),
        false => khv_daemon::main("net", &[], serve),
    }
}
