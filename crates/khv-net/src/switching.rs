//! `--switch`: the switch's process, and that of each port, which hands its guest over to it.

use std::sync::Arc;

use clap::Parser;
use khv_client::{Context, Error, ErrorKind, paths};
use khv_daemon::{Daemon, Member, Result, json};
use khv_net::{MAX_PAIRS, Mac, Net, Sources, Switch, TapOptions, Uplink, Wire};
use khv_options::Options as _;
use khv_options::library::net::SwitchRef;
use khv_options::net::{Options, default_mac};

use crate::equip::{equip, figures};

/// Runs a port. The switch is given its command line, and the address that it has settled on.
pub fn port(daemon: Daemon, switch: &SwitchRef, mac: Mac) -> Result<()> {
    let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let device = json!({ "command": Vec::from_iter(words), "mac": mac.to_string() });
    daemon.hand_over(&switch.socket(), &format!("the switch {switch}"), device)
}

/// Runs the switch.
pub fn switch(mut options: Options, name: &SwitchRef) -> Result<()> {
    options.check()?;
    // systemd makes the socket itself, and passes it.
    if std::env::var_os("LISTEN_FDS").is_none() {
        let socket = options.daemon.socket_path.insert(name.socket());
        if let SwitchRef::Name(_) = name {
            let folder = paths::folder(socket);
            let made =
                std::fs::create_dir_all(folder).context(|| format!("cannot make {folder:?}"));
            made.map_err(|error| error.remedy("run as root, or give --switch a socket's path"))?;
        }
    }
    let daemon = Daemon::new(options.daemon.clone(), &options.identity())?;
    let switch = Switch::new(&name.to_string());
    let tap = TapOptions {
        name: options.tap.as_deref(),
        bridge: options.bridge.as_deref(),
        mtu: options.mtu,
        address: Some(default_mac(&options.identity(), "uplink", 0).for_host()),
        ..TapOptions::default()
    };
    let uplink = (tap.name.or(tap.bridge)).map(|_| Uplink::open(&switch, &tap).map(Arc::new));
    let uplink = uplink.transpose()?;

    let (counted, running) = (switch.clone(), uplink.clone());
    daemon
        .stats(move || {
            let uplink = uplink.as_ref().map(|uplink| {
                json!({
                    "interface": uplink.wire().to_string(),
                    "forged": uplink.forged(),
                    "rx": figures(uplink.received()),
                    "tx": figures(uplink.transmitted()),
                })
            });
            json!({ "ports": counted.ports(), "addresses": counted.addresses(), "uplink": uplink })
        })
        .background(move || {
            running.iter().for_each(|uplink| uplink.run());
            Ok(())
        })
        .host(move |member| serve_port(&switch, member))
}

fn serve_port(switch: &Switch, member: Member) -> Result<()> {
    let words = member.device["command"].as_array().into_iter().flatten();
    let options =
        Options::try_parse_from(words.filter_map(|word| word.as_str())).map_err(|error| {
            let reason = error.to_string();
            Error::new(
                ErrorKind::Protocol,
                reason.lines().next().unwrap_or_default(),
            )
            .remedy("run the same version of khv-net for the switch and its ports")
        })?;
    let mac: Mac = member.device["mac"].as_str().unwrap_or_default().parse()?;
    let keepsake = member.guest().map(|(_, slot)| slot.keepsake());
    let sources = match options.any_mac {
        true => Sources::Any,
        false if options.mac.is_none() && keepsake.is_none() => Sources::First,
        false => Sources::Own,
    };
    // A vhost-user frontend has a number of pairs of its own, and spare ones cost nothing unused.
    let spare = options.queues.is_none() && keepsake.is_none();
    let pairs = options.queues.unwrap_or(if spare { MAX_PAIRS } else { 1 });
    let mut net = Net::new(Wire::switch(switch, mac, sources, pairs)?, mac, options.mtu)?;
    if spare {
        net = net.with_spare_pairs(1)?;
    }
    if let Some(keepsake) = keepsake {
        net = net.remembering(keepsake);
    }
    let net = Arc::new(net);
    member.serve(net.clone(), |daemon| equip(daemon, &net, &options))
}
