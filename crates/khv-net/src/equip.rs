//! A device's settings and statistics, whichever process serves it.

use std::sync::Arc;

use khv_client::Error;
use khv_daemon::{Daemon, Value, bail, json};
use khv_net::{Net, Traffic};
use khv_options::net::Options;
use khv_units::{TokenBucket, parse_byte_rate, parse_count_rate};

pub fn figures(traffic: &Traffic) -> Value {
    json!({
        "frames": traffic.frames(),
        "bytes": traffic.bytes(),
        "dropped": traffic.dropped(),
        "rate": traffic.byte_limit.rate(),
        "packet_rate": traffic.frame_limit.rate(),
    })
}

pub fn equip(mut daemon: Daemon, net: &Arc<Net>, options: &Options) -> Daemon {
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
        limit(net).set_rate(rate);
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
            let mut all = json!({
                "interface": counted.wire().to_string(),
                "mac": counted.mac().to_string(),
                "link": if counted.is_link_up() { "up" } else { "down" },
                "active_pairs": counted.active_pairs(),
                "rx": figures(counted.received()),
                "tx": figures(counted.transmitted()),
            });
            if let Some(forged) = counted.wire().forged() {
                all["forged"] = forged.into();
            }
            all
        })
}
