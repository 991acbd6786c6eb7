//! Virtio's device IDs (section 5 of the specification), and their names.

use std::fmt::{self, Display};
use std::str::FromStr;

use virtio_bindings::virtio_ids::*;

use crate::{Error, Result};

/// A virtio device ID. It is read and shown as a name, such as `block`, or else as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceType(pub u32);

/// virtio-bindings has no constant for it.
const SPI: u32 = 45;

/// Each known type's name, the size of its configuration space, and how many queues it has if
/// vhost-user backends of that type do not say.
const KNOWN: [(u32, &str, u16, Option<u16>); 15] = [
    (VIRTIO_ID_NET, "net", 0, None),
    (VIRTIO_ID_BLOCK, "block", 0, None),
    (VIRTIO_ID_CONSOLE, "console", 12, None),
    (VIRTIO_ID_RNG, "rng", 0, None),
    (VIRTIO_ID_BALLOON, "balloon", 16, None),
    (VIRTIO_ID_SCSI, "scsi", 36, None),
    (VIRTIO_ID_GPU, "gpu", 16, None),
    (VIRTIO_ID_INPUT, "input", 136, Some(2)),
    (VIRTIO_ID_VSOCK, "vsock", 8, Some(3)),
    (VIRTIO_ID_SOUND, "sound", 12, Some(4)),
    (VIRTIO_ID_FS, "fs", 0, None),
    (VIRTIO_ID_I2C_ADAPTER, "i2c", 0, None),
    (VIRTIO_ID_CAN, "can", 2, Some(3)),
    (VIRTIO_ID_GPIO, "gpio", 8, Some(2)),
    (SPI, "spi", 32, None),
];

impl DeviceType {
    /// A network card.
    pub const NET: Self = Self(VIRTIO_ID_NET);
    /// A disk.
    pub const BLOCK: Self = Self(VIRTIO_ID_BLOCK);
    /// A console.
    pub const CONSOLE: Self = Self(VIRTIO_ID_CONSOLE);
    /// A memory balloon.
    pub const BALLOON: Self = Self(VIRTIO_ID_BALLOON);
    /// Sockets to the root.
    pub const VSOCK: Self = Self(VIRTIO_ID_VSOCK);
    /// A shared folder.
    pub const FS: Self = Self(VIRTIO_ID_FS);

    /// How many bytes of configuration to ask a backend of this type for, and how many queues it
    /// has if it cannot be asked.
    pub fn shape(self) -> (u16, Option<u16>) {
        let known = KNOWN.iter().find(|known| known.0 == self.0);
        known.map_or((0, None), |&(_, _, config, queues)| (config, queues))
    }
}

impl Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match KNOWN.iter().find(|known| known.0 == self.0) {
            Some((_, name, ..)) => f.pad(name),
            None => self.0.fmt(f),
        }
    }
}

impl FromStr for DeviceType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let word = text.trim().to_lowercase();
        if word == "blk" || word == "disk" {
            return Ok(Self::BLOCK);
        }
        let named = KNOWN.iter().find(|known| known.1 == word).map(|it| it.0);
        let id = named.or(word.parse().ok().filter(|&id| id != 0));
        id.map(Self).ok_or_else(|| {
            let names = KNOWN.map(|known| known.1).join(", ");
            Error::invalid(format!("{text:?} is no type of device"))
                .remedy(format!("give a virtio device ID, or one of {names}"))
        })
    }
}
