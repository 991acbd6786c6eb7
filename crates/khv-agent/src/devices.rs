//! Finding the devices that are attached while the guest runs.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};

use crate::machine::{address_of, entries};

/// A vsock device's ID, as sysfs shows it.
const VSOCK: &[u8] = b"0x0013\n";
/// A stock kernel has no driver that would pass an interrupt on to a program. Each look is one trap.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// The register that changes with the devices in the guest's slots.
struct Changes(MmapRaw);

impl Changes {
    /// None if the tree lists no such register, as a sealed guest's, or /dev/mem does not reach it.
    fn map() -> Option<Self> {
        let address = address_of(b"khv,slot-changes").filter(|it| it.is_multiple_of(4))?;
        let mut memory = File::options();
        let memory = memory
            .read(true)
            .custom_flags(nix::libc::O_SYNC)
            .open("/dev/mem")
            .ok()?;
        MmapOptions::new()
            .offset(address)
            .len(4)
            .map_raw_read_only(&memory)
            .ok()
            .map(Self)
    }

    fn read(&self) -> u32 {
        // SAFETY: the register is aligned, and is mapped.
        unsafe { self.0.as_ptr().cast::<u32>().read_volatile() }
    }
}

fn rescan() {
    // It says itself what goes wrong, and without it there is nothing to be done.
    let _ = Command::new("khv-rescan").status();
}

fn has_vsock() -> bool {
    let is_vsock = |device: PathBuf| fs::read(device.join("device")).is_ok_and(|id| id == VSOCK);
    entries("/sys/bus/virtio/devices").any(is_vsock)
}

/// Looks for devices whenever the slots change, from now on. Returns once there is a vsock device,
/// and its driver is loaded.
pub fn watch() {
    let changes = Changes::map();
    let is_watched = changes.is_some();
    if let Some(changes) = changes {
        thread::spawn(move || {
            // A device may have come since the kernel looked.
            let mut seen = None;
            loop {
                let now = Some(changes.read());
                if std::mem::replace(&mut seen, now) != now {
                    rescan();
                }
                thread::sleep(LOOK_INTERVAL);
            }
        });
    }
    while !has_vsock() {
        thread::sleep(LOOK_INTERVAL);
        if !is_watched {
            rescan();
        }
    }
    if !Path::new("/sys/bus/virtio/drivers/vmw_vsock_virtio_transport").exists() {
        // If this fails, so does listening, which says why.
        let _ = (Command::new("modprobe").arg("vmw_vsock_virtio_transport")).status();
    }
}
