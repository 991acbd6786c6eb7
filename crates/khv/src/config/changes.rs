//! How one version of a guest's file differs from another.

use serde_json::Value;

use super::device::Device;
use crate::guest::Spec;

/// The guest's own keys whose values differ.
pub(crate) fn differences(old: &Spec, new: &Spec) -> Vec<String> {
    let keys = |spec: &Spec| {
        let members = |value: Value| value.as_object().cloned().unwrap_or_default();
        let mut keys = members(serde_json::to_value(spec).unwrap_or_default());
        let boot = keys.shift_remove("boot").unwrap_or_default();
        keys.extend(members(boot));
        keys
    };
    let old = keys(old);
    let changed = keys(new).into_iter().filter(|(key, value)| {
        !["file", "console"].contains(&key.as_str()) && old.get(key) != Some(value)
    });
    changed.map(|(key, _)| key).collect()
}

/// Whether a guest has to be destroyed and created again for a change of this key.
pub(crate) fn fixed_at_creation(key: &str) -> bool {
    ![
        "kernel",
        "flat",
        "initrd",
        "append",
        "digest",
        "watchdog",
        "harts",
        "max_harts",
        "on_reboot",
        "on_crash",
    ]
    .contains(&key)
}

/// For each device of `new`, the index of the same device in `old`, if it is there.
pub(crate) fn pair_up(old: &[Device], new: &[Device]) -> Vec<Option<usize>> {
    let name = |device: &Device| (device.kind.table, device.any_options().identity());
    let mut unpaired: Vec<_> = old.iter().map(name).map(Some).collect();
    let pair = |device| {
        unpaired
            .iter_mut()
            .position(|it| it.take_if(|it| *it == name(device)).is_some())
    };
    new.iter().map(pair).collect()
}
