//! Where a guest is in its life.

use std::fmt::{self, Display};

use khv_abi::ioctl::Status;
use serde::Serialize;

/// Why a guest runs no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Stopped {
    /// It powered off.
    PowerOff,
    /// It asked to be rebooted.
    Reboot,
    /// It panicked, or took a trap that it could not handle.
    Crash,
    /// The root stopped it.
    Forced,
}

/// Where a guest is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Its creator is still loading it.
    Creating,
    /// It has never run.
    Created,
    /// It runs.
    Running,
    /// Its harts are on their way out.
    Stopping,
    /// It ran, and can be started again.
    Stopped(Stopped),
    /// It is gone.
    Destroyed,
}

impl State {
    pub(crate) fn new(state: u32, reason: u32) -> Self {
        match state {
            khv_abi::STATE_CREATING => Self::Creating,
            khv_abi::STATE_CREATED => Self::Created,
            khv_abi::STATE_RUNNING => Self::Running,
            khv_abi::STATE_STOPPING => Self::Stopping,
            khv_abi::STATE_STOPPED => Self::Stopped(match reason {
                khv_abi::STOP_POWER_OFF => Stopped::PowerOff,
                khv_abi::STOP_REBOOT => Stopped::Reboot,
                khv_abi::STOP_FORCED => Stopped::Forced,
                _ => Stopped::Crash,
            }),
            _ => Self::Destroyed,
        }
    }

    /// The state in a status.
    pub fn of(status: &Status) -> Self {
        Self::new(status.state, status.stop_reason)
    }

    /// One word for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Created => "created",
            Self::Running => "running",
            Self::Stopping => "stopping",
            Self::Stopped(_) => "stopped",
            Self::Destroyed => "destroyed",
        }
    }

    /// Whether the guest has harts in it.
    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Stopping)
    }
}

/// Completes "guest 1 ...".
impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Creating | Self::Created => "has not been started",
            Self::Running => "is still running",
            Self::Stopping => "is stopping",
            Self::Stopped(Stopped::PowerOff) => "powered off",
            Self::Stopped(Stopped::Reboot) => "asked for a reboot",
            Self::Stopped(Stopped::Crash) => "crashed",
            Self::Stopped(Stopped::Forced) => "was stopped by force",
            Self::Destroyed => "was destroyed",
        })
    }
}
