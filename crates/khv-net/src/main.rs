//! The network daemon: flags in, [`Net`] out.

mod equip;
mod lend;
mod switching;

use std::process::ExitCode;
use std::sync::Arc;

use khv_client::Error;
use khv_daemon::{Daemon, Result, Sandbox, bail};
use khv_net::{IOCTLS, Mac, Net, TapOptions, Wire};
use khv_options::Options as _;
use khv_options::net::{self, Options};

use crate::equip::equip;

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

fn serve(mut options: Options) -> Result<()> {
    if let Some(name) = options.switch.clone().filter(|_| !options.is_port()) {
        return switching::switch(options, &name);
    }
    // The slot or socket comes first, so that a refusal there leaves no tap behind.
    let mut daemon = Daemon::for_options(&options)?;
    let mac = options
        .mac
        .unwrap_or_else(|| default_mac(&options, &daemon));
    if let Some(switch) = options.switch.clone() {
        options.mac = Some(mac);
        return switching::port(daemon.using(&options), &switch, mac);
    }
    // A vhost-user frontend has a number of pairs of its own, and spare ones cost nothing unused.
    let spare = options.queues.is_none() && daemon.guest().is_none();
    let wire = wire(&options, mac, spare)?;
    if let (Some(name), Some(given), Some(own)) = (&options.tap, options.mac, wire.required_mac())
        && given != own
    {
        let problem = format!("the macvtap {name} takes frames for {own}, and not for {given}");
        let remedy = format!("leave out --mac, or run `ip link set {name} address {given}`");
        bail!(Error::invalid(problem).remedy(remedy));
    }
    let mac = options.mac.or(wire.required_mac()).unwrap_or(mac);
    options.mac = Some(mac);
    daemon = daemon.using(&options);
    let mut net = Net::new(wire, mac, options.mtu)?;
    if spare {
        net = net.with_spare_pairs(options.tap_fd.len().max(1) as u16)?;
    }
    if let Some((_, slot)) = daemon.guest() {
        net = net.remembering(slot.keepsake());
    }
    let net = Arc::new(net);
    equip(daemon, &net, &options)
        .sandbox(Sandbox::new().ioctls(&IOCTLS))
        .serve(net)
}

fn main() -> ExitCode {
    match std::env::args_os().nth(1).is_some_and(|word| word == "tap") {
        true => khv_daemon::main("net", &[], |lend::Command::Tap(tap)| Ok(tap.run()?)),
        false => khv_daemon::main("net", &[], serve),
    }
}
