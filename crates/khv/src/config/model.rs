//! [`Config`]: all that a guest's file says.

use std::time::Duration;

use khv_client::Result;
use khv_options::attach;
use serde::{Deserialize, Serialize};

use super::device::Device;
use crate::board::Board;
use crate::boot::Shown;
use crate::guest::Spec;

/// A guest and its devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    /// The guest itself.
    #[serde(flatten)]
    pub spec: Spec,
    /// How long it has to power off when it is asked to.
    pub stop_timeout: Duration,
    /// Its devices, each with a slot of its own.
    pub devices: Vec<Device>,
    /// Its file says `vsock = false`, so it gets no such device for `khv exec` either.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_vsock: bool,
}

impl Config {
    /// A guest with no device.
    pub fn new(spec: Spec) -> Self {
        Self {
            spec,
            stop_timeout: Duration::from_secs(30),
            devices: Vec::new(),
            no_vsock: false,
        }
    }

    /// The guest to create. If its command line is ours, that asks the sample guest, or systemd, to mount each share.
    pub fn guest(&self) -> Spec {
        let mut spec = self.spec.clone();
        if spec.boot.is_foreign() {
            return spec;
        }
        spec.boot.console = match self.uart() {
            Some(_) => Shown::Terminal,
            None => Shown::OutputOnly,
        };
        for (tag, mount) in self.mounts().rev() {
            let words =
                format!("khv.share={tag}:{mount} systemd.mount-extra={tag}:{mount}:virtiofs ");
            spec.boot.append.insert_str(0, &words);
        }
        spec
    }

    /// The kind of console that it gets unless its file says otherwise.
    pub fn usual_console(&self) -> &'static str {
        if self.spec.boot.is_foreign() {
            "uart"
        } else {
            "console"
        }
    }

    /// The slot of its UART.
    pub fn uart(&self) -> Option<u32> {
        self.devices
            .iter()
            .find(|it| it.kind.table == "uart")
            .map(|it| it.slot)
    }

    /// The tag of each share that the guest is to mount, and where.
    pub(super) fn mounts(&self) -> impl DoubleEndedIterator<Item = (&str, String)> {
        let shares = self
            .devices
            .iter()
            .filter_map(Device::options::<attach::Options>);
        shares.filter_map(|share| Some((share.tag.as_str(), share.mount_point()?)))
    }

    /// The guest on the board that was made from the same file, if there is one.
    pub fn running(&self, board: &Board) -> Result<Option<u32>> {
        let real = |spec_file: &Option<std::path::PathBuf>| spec_file.as_ref()?.canonicalize().ok();
        let own = real(&self.spec.file);
        let is_own = |number: &u32| {
            own.is_some() && board.record(*number).is_ok_and(|it| real(&it.file) == own)
        };
        Ok(board
            .guests()?
            .iter()
            .map(|guest| guest.number())
            .find(is_own))
    }
}
