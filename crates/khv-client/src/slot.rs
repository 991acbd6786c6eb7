//! What a guest's slots hold.

use std::fmt::{self, Display};

use khv_abi::ioctl::Status;
use khv_abi::pages::{SLOT_EMPTY, SLOT_PCI, SLOT_SERIAL, SLOT_UART};
use serde::{Serialize, Serializer};

use crate::{DeviceType, sys};

/// The device in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SlotKind {
    /// None yet: its daemon is still attaching.
    Empty,
    /// A 16550.
    Uart,
    /// A virtio device.
    Virtio(DeviceType),
    /// The configuration space of a PCI function that the guest owns.
    Function,
}

/// Whether a slot's device is being served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SlotState {
    /// A daemon holds the slot, and has not announced its device yet.
    Attaching,
    /// The guest can use the device.
    Ready,
    /// The daemon has ended, and requests wait for the next one.
    NoDaemon,
}

/// A slot that holds a device, or that a daemon has taken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Slot {
    /// Its number.
    pub slot: u32,
    /// Its device.
    #[serde(rename = "type")]
    pub kind: SlotKind,
    /// What its daemon calls the device.
    pub identity: String,
    /// Whether it is being served.
    pub state: SlotState,
    /// The daemon's process.
    pub pid: Option<u32>,
    /// Writes to QueueNotify.
    pub notifies: u64,
    /// Interrupts injected.
    pub interrupts: u64,
}

impl Slot {
    /// The slots of a status that are in use.
    pub fn all(status: &Status) -> Vec<Self> {
        let slots = (0..).zip(&status.slots);
        let used = slots.filter(|(_, info)| info.kind != SLOT_EMPTY || info.held != 0);
        used.map(|(slot, info)| Self {
            slot,
            kind: match info.kind {
                SLOT_EMPTY => SlotKind::Empty,
                SLOT_UART | SLOT_SERIAL => SlotKind::Uart,
                SLOT_PCI if info.device_id == 0 => SlotKind::Function,
                _ => SlotKind::Virtio(DeviceType(info.device_id)),
            },
            identity: sys::text(&info.identity),
            state: match (info.held, info.kind) {
                (0, _) => SlotState::NoDaemon,
                (_, SLOT_EMPTY) => SlotState::Attaching,
                _ => SlotState::Ready,
            },
            pid: (info.pid != 0).then_some(info.pid),
            notifies: info.notifies,
            interrupts: info.interrupts,
        })
        .collect()
    }

    /// Whether it holds a vsock device.
    pub fn is_vsock(&self) -> bool {
        self.kind == SlotKind::Virtio(DeviceType::VSOCK)
    }
}

impl Display for SlotKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => f.pad("-"),
            Self::Uart => f.pad("uart"),
            Self::Function => f.pad("pci"),
            Self::Virtio(device) => device.fmt(f),
        }
    }
}

impl Serialize for SlotKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
