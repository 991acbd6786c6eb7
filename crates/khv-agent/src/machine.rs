//! What the guest's kernel tells of its machine.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use khv_client::{Context, Result};

const TREE: &str = "/sys/firmware/devicetree/base";
/// A vsock device's ID, as sysfs shows it.
const VSOCK: &[u8] = b"0x0013\n";
/// A slot raises no interrupt when it gets a device. Looking at an empty one costs three traps.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

fn is_compatible(node: &Path, name: &[u8]) -> bool {
    let names = fs::read(node.join("compatible")).unwrap_or_default();
    names.split(|&byte| byte == 0).any(|it| it == name)
}

fn entries(folder: &str) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

pub fn is_guest() -> bool {
    is_compatible(Path::new(TREE), b"khv,guest")
}

/// A sealed guest has devices only through its shared memory. The tree that lists that is part of
/// the guest's digest, so the root cannot hide it unnoticed.
pub fn is_sealed() -> Result<bool> {
    let nodes = match fs::read_dir(format!("{TREE}/reserved-memory")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        nodes => nodes.and_then(Iterator::collect::<Result<Vec<_>, _>>),
    };
    let nodes = nodes.doing("tell whether this guest is sealed")?;
    Ok((nodes.iter()).any(|node| is_compatible(&node.path(), b"khv,shared-memory")))
}

/// Waits until there is a vsock device, and loads its driver. A khv-vsock that is started late takes
/// the last free slot. The UART's daemon may have the very last, which looks free from here. Only
/// those two are tried, so other new devices still wait for `khv-rescan`.
pub fn await_vsock() {
    let is_vsock = |device: PathBuf| fs::read(device.join("device")).is_ok_and(|id| id == VSOCK);
    let is_there = || entries("/sys/bus/virtio/devices").any(is_vsock);
    while !is_there() {
        std::thread::sleep(LOOK_INTERVAL);
        for slot in free_slots().rev().take(2).take_while(|_| !is_there()) {
            // This fails for as long as the slot is empty.
            let _ = fs::write("/sys/bus/platform/drivers/virtio-mmio/bind", slot);
        }
    }
    if !Path::new("/sys/bus/virtio/drivers/vmw_vsock_virtio_transport").exists() {
        // If this fails, so does listening, which says why.
        let _ = (Command::new("modprobe").arg("vmw_vsock_virtio_transport")).status();
    }
}

/// Their devices' names, which start with their addresses.
fn free_slots() -> impl DoubleEndedIterator<Item = String> {
    let devices = entries("/sys/bus/platform/devices").filter_map(|device| {
        let name = device.file_name()?.to_str()?.to_owned();
        let address = u64::from_str_radix(name.split_once('.')?.0, 16).ok()?;
        Some((address, name, device))
    });
    let mut devices = Vec::from_iter(devices);
    devices.sort();
    let is_free = |device: &Path| {
        !device.join("driver").exists() && is_compatible(&device.join("of_node"), b"virtio,mmio")
    };
    devices.retain(|(.., device)| is_free(device));
    devices.into_iter().map(|(_, name, _)| name)
}
