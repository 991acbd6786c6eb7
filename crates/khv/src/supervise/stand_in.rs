//! The vsock device that a Linux guest gets for `khv exec`, if its file gives it none.
//!
//! It is no part of the guest's configuration. It takes the last free slot, so that it moves no
//! other device, and it gives way to a vsock device that the user adds, as Linux takes only one.

use khv_abi::MAX_SLOTS;
use khv_client::{DeviceType, Slot, paths};
use khv_options::{attach, vsock};

use crate::board::Board;
use crate::config::{Config, Device};
use crate::guest::Guest;

/// Whether a guest that has just been created, or taken over, could have an agent. Any other is
/// spared the daemon.
pub fn could_use(board: &Board, guest: &Guest) -> bool {
    let record = board.record(guest.number()).ok();
    match record.and_then(|it| Some((it.loaded?, it.boot))) {
        Some((loaded, boot)) => loaded.linux || boot.is_from_disk(),
        None => guest.slots().is_ok_and(|it| it.iter().any(Slot::is_vsock)),
    }
}

/// Whether the guest's file leaves room for one in this slot.
pub fn fits(config: &Config, slot: u32) -> bool {
    let is_vsock = |it: &Device| {
        it.options::<vsock::Options>().is_some()
            || (it.options()).is_some_and(|it: &attach::Options| it.kind == Some(DeviceType::VSOCK))
    };
    !config.spec.sealed
        && !config.no_vsock
        && !(config.devices.iter()).any(|it| is_vsock(it) || it.slot == slot)
}

/// The device, for a guest that has not started and whose daemons hold `slots`.
pub fn choose(config: &Config, slots: &[Slot]) -> Option<Device> {
    // A slot with no daemon is emptied at the start.
    let held = || slots.iter().filter(|it| it.pid.is_some());
    let is_free =
        |&slot: &u32| fits(config, slot) && !held().any(|it| it.slot == slot || it.is_vsock());
    let mut device = Device::simple("vsock", None).ok()?;
    device.slot = (0..MAX_SLOTS as u32).rfind(is_free)?;
    paths::find_program(device.kind.program).ok()?;
    Some(device)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gets_the_last_free_slot_unless_the_file_leaves_no_room() {
        let disks = |count| format!("disk = [{}]", "'a',".repeat(count));
        for (lines, slot) in [
            ("", Some(15)),
            ("rng.slot = 15", Some(14)),
            (&disks(14), Some(15)),
            (&disks(15), None),
            ("vsock = false", None),
            ("vsock = 'v'", None),
            ("vhost_user = { path = 'v', type = 'vsock' }", None),
            ("sealed = true", None),
        ] {
            let text = format!("kernel = 'Image'\n{lines}");
            let config = Config::parse(text.as_bytes(), "web.toml".as_ref()).unwrap();
            assert_eq!((0..16).rfind(|&it| fits(&config, it)), slot, "{lines}");
        }
    }
}
