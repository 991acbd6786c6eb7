//! The virtio-mmio registers with no module or firmware, for a fuzzer.

use std::fs::File;
use std::sync::Arc;

use khv_abi::pages::{SLOT_SIZE, SLOT_VIRTIO};

use super::backend::Local;
use super::control::Model;
use super::mmio::Mmio;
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

    /// Takes the device up as a daemon does, and gives its registers.
    pub fn registers(&self, device: Arc<dyn Device>) -> Result<impl Registers> {
        let id = device.id();
        let model = Mmio::resume(self, Local::new(self, device, Options::default())?)?;
        self.state.announce(SLOT_VIRTIO, id);
        Ok(Direct(model))
    }
}

struct Direct<M>(M);

impl<M: Model> Registers for Direct<M> {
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
