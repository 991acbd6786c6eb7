//! Moves harts between a guest and the pool: the firmware lends one to each CPU that comes online.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};
use khv_hartd::policy::Move;

use crate::spare::SpareHarts;
use crate::system::System;

const TREE: &str = "/sys/firmware/devicetree/base";

pub struct Guest {
    /// The `online` file of each CPU that has one.
    switches: Vec<PathBuf>,
    spare: Option<SpareHarts>,
}

impl Guest {
    pub fn is_this_system() -> bool {
        fs::read(format!("{TREE}/compatible")).is_ok_and(|names| names.starts_with(b"khv,guest\0"))
    }

    /// The guest's minimum when it started. Harts below it are reserved, so nobody gains by them.
    pub fn harts_at_boot() -> Option<u32> {
        let line = fs::read_to_string("/proc/cmdline").ok()?;
        line.split(' ')
            .find_map(|word| word.strip_prefix("maxcpus=")?.trim().parse().ok())
    }

    pub fn open() -> Result<Self> {
        let switches = (0..khv_abi::MAX_GUEST_HARTS)
            .map(|cpu| PathBuf::from(format!("/sys/devices/system/cpu/cpu{cpu}/online")));
        let switches: Vec<_> = switches.filter(|switch| switch.exists()).collect();
        let first = switches.first().ok_or_else(|| {
            khv_client::Error::new(
                khv_client::ErrorKind::Unsupported,
                "no CPU here can go offline",
            )
            .remedy(
                "the guest's kernel needs CONFIG_HOTPLUG_CPU, and the board more than two harts",
            )
        })?;
        File::options()
            .write(true)
            .open(first)
            .with_context(|| format!("cannot write {} (run khv-hartd as root)", first.display()))?;
        Ok(Self {
            switches,
            spare: SpareHarts::map(TREE),
        })
    }
}

impl System for Guest {
    fn make(&mut self, step: Move) -> io::Result<bool> {
        let online = |switch: &&PathBuf| fs::read(switch).is_ok_and(|text| text.starts_with(b"1"));
        let (switch, value) = match step {
            Move::Take if self.spare.as_ref().is_some_and(|spare| spare.read() == 0) => {
                return Ok(false);
            }
            Move::Take => (self.switches.iter().find(|switch| !online(switch)), "1"),
            Move::Give => (self.switches.iter().rfind(online), "0"),
        };
        switch.map_or(Ok(false), |switch| fs::write(switch, value).map(|()| true))
    }
}
