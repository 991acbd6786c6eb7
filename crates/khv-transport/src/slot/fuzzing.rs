//! A slot's registers with no module or firmware, for a fuzzer.

use std::fs::File;
use std::sync::Arc;

use khv_abi::pages::{MESSAGE_CONFIG, SLOT_PCI, SLOT_SIZE, SLOT_VIRTIO};

use super::backend::Local;
use super::control::Model;
use super::mmio::Mmio;
use super::pci::Pci;
use super::pci_state::Bus;
use super::{Registers, Slot, State};
use crate::area::Area;
use crate::{Device, History, Memory, Notes, Options, Result, Signal};

impl Slot {
    /// A slot of no guest. `file` is only held.
    pub fn pretend(memory: Memory, file: File) -> Self {
        let (signal, file) = (Signal::new().unwrap(), Arc::new(file));
        Self {
            guest: 1,
            number: 0,
            sealed: false,
            legacy: false,
            bus: None,
            memory_file: file.clone(),
            file,
            memory_range: (0, 0),
            memory_offset: 0,
            memory,
            notes: Notes::private().unwrap(),
            history: History::Fresh,
            announced: signal.clone(),
            state: State::new(Area::private(SLOT_SIZE as usize / 8).unwrap()),
            interrupts: [signal.clone(), signal.clone()],
            notifies: vec![Signal::new().unwrap(); khv_abi::MAX_QUEUES as usize],
            control: signal,
        }
    }

    /// The same, on a PCI bus of a guest with one interrupt file at `file`.
    pub fn on_pci(mut self, file: u64) -> Self {
        self.bus = Some(Box::new(Bus {
            bars: 0x7f34_0000,
            files: vec![file],
            messages: vec![self.control.clone(); MESSAGE_CONFIG as usize + 1],
        }));
        self
    }

    /// Takes the device up as a daemon does, and gives its registers.
    pub fn registers(&self, device: Arc<dyn Device>) -> Result<impl Registers> {
        let id = device.id();
        let backend = Local::new(self, device, Options::default())?;
        let (kind, model): (_, Box<dyn Model>) = match &self.bus {
            Some(bus) => (SLOT_PCI, Box::new(Pci::resume(self, bus, backend)?)),
            None => (SLOT_VIRTIO, Box::new(Mmio::resume(self, backend)?)),
        };
        self.state.announce(kind, id);
        Ok(Direct(model))
    }
}

struct Direct<'a>(Box<dyn Model + 'a>);

impl Registers for Direct<'_> {
    fn read(&mut self, offset: u16, width: u8) -> u32 {
        self.0.read(offset, width)
    }

    fn write(&mut self, offset: u16, width: u8, value: u32) {
        self.0.write(offset, width, value);
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn wake(&mut self) {
        self.0.catch_up();
        self.0.wake();
    }
}
