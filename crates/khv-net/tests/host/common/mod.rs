//! What the tests and the benchmark share.

mod nic;
mod packets;
mod switch;
mod tap;

use std::path::{Path, PathBuf};
use std::process::Command;

use khv_client::control;
use khv_daemon::Value;
use khv_rig::{Process, in_network_namespace, sh};
use tempfile::TempDir;

pub use nic::{Nic, Received};
pub use packets::*;
pub use switch::Switch;
pub use tap::{Sniffer, open_tap};
pub use virtio_bindings::virtio_net::*;

/// Runs a test in a namespace whose interfaces send nothing of their own accord.
pub fn isolated(test: impl FnOnce()) {
    in_network_namespace(|| {
        sh("echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6");
        test();
    });
}

/// The mask of these feature bits.
pub fn features(bits: &[u32]) -> u64 {
    bits.iter().map(|bit| 1 << bit).sum()
}

/// One of an interface's files under /sys.
pub fn attribute(interface: &str, name: &str) -> String {
    let path = format!("/sys/class/net/{interface}/{name}");
    std::fs::read_to_string(&path).expect(&path).trim().into()
}

/// Gives the host's end of `tap0` its addresses, and tells it the guest's.
pub fn address_tap() {
    sh("ip link set tap0 address 02:00:00:00:00:01
        ip address add 192.0.2.1/24 dev tap0
        ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev tap0");
}

/// An uplink for passt to copy: 192.0.2.2, with the gateway 192.0.2.1. Nothing is behind it.
pub fn add_uplink() {
    sh(
        "ip link add uplink up type veth peer nowhere; ip link set nowhere up
        ip address add 192.0.2.2/24 dev uplink; ip route add default via 192.0.2.1",
    );
}

/// Replaces /etc/resolv.conf, in this test's mount namespace only.
pub fn set_resolv_conf(text: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{text}\n")).unwrap();
    let path = file.path().display();
    sh(&format!(
        "chmod 644 '{path}'; mount --bind '{path}' /etc/resolv.conf"
    ));
}

/// khv-net with these arguments, separated by spaces.
pub fn khv_net(socket: &Path, arguments: &str) -> Command {
    let mut command = Command::new(khv_rig::bench::program(env!("CARGO_BIN_EXE_khv-net")));
    command
        .arg("--socket-path")
        .arg(socket)
        .args(arguments.split_whitespace());
    command
}

/// DPDK's test program on one CPU, with no huge pages and its files in `folder`.
pub fn testpmd(folder: &Path, cpu: usize, devices: &[&str], arguments: &str) -> Process {
    Process::spawn(
        Command::new("dpdk-testpmd")
            .env("RUNTIME_DIRECTORY", folder)
            .args("--no-huge -m 128 --no-pci --no-telemetry --no-shconf".split(' '))
            .arg(format!("--lcores=0@{cpu},1@{cpu}"))
            .args(devices.iter().map(|device| format!("--vdev={device}")))
            .args("-- --total-num-mbufs=8192 --stats-period=100 --disable-link-check".split(' '))
            .args(arguments.split(' ')),
    )
}

/// A khv-net that is ready for a frontend.
pub struct Daemon {
    pub process: Process,
    pub socket: PathBuf,
    pub folder: TempDir,
    command: Command,
}

impl Daemon {
    pub fn start(arguments: &str) -> Self {
        Self::start_with(arguments, |command| command)
    }

    pub fn start_with(arguments: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("net.sock");
        let mut command = khv_net(&socket, arguments);
        let process = Process::spawn(adjust(&mut command));
        let mut daemon = Self {
            process,
            socket,
            folder,
            command,
        };
        daemon.wait_until_ready();
        daemon
    }

    /// The socket exists before the tap does, but nothing is answered until all is set up.
    pub fn wait_until_ready(&mut self) {
        self.process
            .wait_for("an answer", |_| control::stats(&self.socket).ok());
    }

    /// `kill -9`, and the same command again.
    pub fn crash_and_restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command);
        self.wait_until_ready();
    }

    /// The device's own figures.
    pub fn stats(&self) -> Value {
        control::stats(&self.socket).unwrap().device.take()
    }

    pub fn set(&self, name: &str, value: &str) -> khv_client::Result<()> {
        control::set(&self.socket, &[(name, value)])
    }
}
