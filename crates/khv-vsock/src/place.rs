//! Where the daemon of a KHV guest puts its sockets and its device, if it is not told.

use std::time::Duration;

use khv_abi::MAX_SLOTS;
use khv_client::{GuestNode, control, paths};
use khv_daemon::{Result, Value, json};
use khv_options::vsock::Options;
use khv_vsock::Config;

/// How long a supervisor gets to end its own daemon.
const PATIENCE: Duration = Duration::from_secs(30);

/// Fills in what `options` leave open, and gives the device's settings.
pub fn settle(options: &mut Options) -> Result<Config> {
    let mut config = options.resolved()?;
    let guest = options.daemon.guest()?;
    let slots = guest.map(|it| GuestNode::open(it)?.slots());
    match (guest, slots) {
        (Some(guest), Some(slots)) if options.has_usual_path() => {
            let slots = slots.map_err(|error| error.context(format!("guest {guest}")))?;
            // khv-agent watches the last free slot for a device that comes late.
            let is_free = |slot: &u32| !slots.iter().any(|it| it.slot == *slot);
            if options.daemon.slot.is_none() && !slots.iter().any(|it| it.is_vsock()) {
                options.daemon.slot = (0..MAX_SLOTS as u32).rfind(is_free);
            }
            // If this fails, so does listening there, with a better message.
            let _ = std::fs::create_dir_all(paths::run_dir(guest));
            config.uds_path = paths::run_dir(guest).join("vsock");
            // `options` keep no CID, so that this device lays claim to none that a file gives a guest.
            return Ok(config);
        }
        (Some(guest), Some(Ok(slots)))
            if slots.iter().any(|it| it.is_vsock() && it.pid.is_some()) =>
        {
            // Linux takes only one vsock device, so one that is there just for `khv exec` gives way.
            // Any other stays, and taking its slot then fails with the cause.
            let (supervisor, request) = (
                paths::supervisor_socket(guest),
                json!({ "command": "release-vsock" }),
            );
            let _ = control::ask::<Value>(&supervisor, &request, PATIENCE);
        }
        _ => {}
    }
    options.config = config.clone();
    Ok(config)
}
