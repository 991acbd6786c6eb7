//! Putting a device behind a slot's registers, and running it.

use std::sync::Arc;

use khv_abi::pages::{SLOT_PCI, SLOT_UART, SLOT_VIRTIO};

#[cfg(feature = "forward")]
use super::Forwarder;
use super::backend::{Backend, Local};
use super::{Registers, Slot, control, mmio, pci};
use crate::{Device, Ended, Options, Result, Signal};

impl Slot {
    /// Serves a virtio device.
    ///
    /// If the guest is using the device, it is taken up where the predecessor left it. If it cannot
    /// offer what the guest has negotiated, that is an error, and the slot is left as it was.
    pub fn serve(self, device: Arc<dyn Device>, options: &Options, stop: &Signal) -> Result<Ended> {
        let recalled = device.recall(&self.notes, self.history);
        recalled?;
        self.serve_virtio(Local::new(&self, device, options.clone())?, stop)
    }

    /// Serves a virtio device that another program's vhost-user backend implements.
    #[cfg(feature = "forward")]
    pub fn forward(self, forwarder: Forwarder, stop: &Signal) -> Result<Ended> {
        self.serve_virtio(forwarder.into_backend(&self)?, stop)
    }

    /// Serves a 16550.
    pub fn serve_uart(self, uart: &mut dyn Registers, stop: &Signal) -> Result<Ended> {
        self.announce(SLOT_UART, 0);
        control::run(&self, uart, stop)
    }

    /// Serves the configuration space of a PCI function that has no BAR in the slot. Accesses come
    /// at their offset plus [`SLOT_PCI_CONFIG`](khv_abi::pages::SLOT_PCI_CONFIG).
    pub fn serve_function(self, config: &mut dyn Registers, stop: &Signal) -> Result<Ended> {
        self.announce(SLOT_PCI, 0);
        control::run(&self, config, stop)
    }

    pub(super) fn announce(&self, kind: u32, device_id: u32) {
        self.state.announce(kind, device_id);
        self.announced.raise();
    }

    fn serve_virtio(&self, backend: impl Backend, stop: &Signal) -> Result<Ended> {
        let id = backend.id();
        if let Some(bus) = &self.bus {
            let mut model = pci::Pci::resume(self, bus, backend)?;
            self.announce(SLOT_PCI, id);
            return control::run(self, &mut model, stop);
        }
        let mut model = mmio::Mmio::resume(self, backend)?;
        self.announce(SLOT_VIRTIO, id);
        control::run(self, &mut model, stop)
    }
}
