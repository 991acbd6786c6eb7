//! The switches that a guest's ports join.

use std::process::Command;

use khv_client::{Context, Error, ErrorKind, Result};
use khv_options::Resource;
use khv_options::library::net::SwitchRef;

use crate::config::Config;

/// Starts the socket unit of each named switch that is not running. Other guests may come to use
/// it, so it is never stopped.
pub fn start(config: &Config) -> Result<()> {
    let resources = (config.devices.iter()).filter_map(|it| it.any_options().resources().ok());
    for resource in resources.flatten() {
        if let Resource::Switch(SwitchRef::Name(name)) = &resource
            && resource.check_machine().is_err()
        {
            let unit = format!("khv-switch@{name}.socket");
            let started = Command::new("systemctl").args(["start", &unit]).status();
            if !started.context(|| "cannot run systemctl")?.success() {
                let error = Error::new(ErrorKind::Other, format!("cannot start {unit}"));
                return Err(error.remedy(format!("`journalctl -u {unit}` says why")));
            }
        }
    }
    Ok(())
}
