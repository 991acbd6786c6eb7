//! How a daemon has another process serve its device, as the port of a switch does.
//!
//! The daemon, called the member, connects to that process, called the host. It sends one line of
//! JSON, a [`Handover`], with descriptors. The host answers with a line for each [`Progress`], or
//! with an error as in [`control`](crate::control). It serves until either side closes.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::control::Claim;
use crate::{Error, ErrorKind, Result};

/// The most bytes of a line, in either direction.
pub const LONGEST_LINE: usize = 64 << 10;

/// Whom the host is to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Whom {
    /// A KHV guest. Two descriptors come: the slot's, and that of the guest's memory.
    Guest {
        /// Its number.
        guest: u32,
        /// The slot that the first descriptor holds.
        slot: u32,
        /// The guest runs, and has used the device before.
        resumed: bool,
    },
    /// The frontends at a listening socket, whose descriptor comes.
    Listener,
    /// The frontend at a connected socket, whose descriptor comes.
    Connected,
}

/// What a member sends. Its descriptors come in the order of these fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    /// Whom to serve.
    pub whom: Whom,
    /// The listener of the member's control socket comes.
    pub control: bool,
    /// The file that records loosened limits comes.
    pub witness: bool,
    /// What the member calls its device.
    pub identity: String,
    /// What it uses that another device cannot.
    pub claims: Vec<Claim>,
    /// The device's own description.
    pub device: Value,
}

/// What a host tells its member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Progress {
    /// The device is being served.
    Ready,
    /// There is nobody left to serve.
    Done,
}

impl Handover {
    /// Reads a line that came with this many `descriptors`.
    pub fn parse(line: &[u8], descriptors: usize) -> Result<Self> {
        let wrong = |problem| {
            Error::new(ErrorKind::Protocol, problem)
                .remedy("run the same version of the daemon on both sides")
        };
        let this: Self = serde_json::from_slice(line)
            .map_err(|error| wrong(format!("the handover is malformed: {error}")))?;
        let wanted = match this.whom {
            Whom::Guest { .. } => 2,
            Whom::Listener | Whom::Connected => 1,
        } + usize::from(this.control)
            + usize::from(this.witness);
        match descriptors == wanted {
            true => Ok(this),
            false => Err(wrong(format!(
                "the handover has {descriptors} descriptors, and needs {wanted}"
            ))),
        }
    }
}
