//! MSI-X: from the driver's table to the words by which the module sends each interrupt.

use std::sync::atomic::Ordering::SeqCst;

use khv_abi::pages::{MESSAGE_FILE_SHIFT, MESSAGE_IDENTITY, MESSAGE_MASKED, MESSAGE_PENDING};

use super::Pci;
use crate::slot::backend::Backend;
use crate::slot::pci_state::ALL_MASKED;

/// A message for a file that no guest has.
const DROPPED: u32 = 0xff << MESSAGE_FILE_SHIFT;

impl<B: Backend> Pci<'_, B> {
    pub(super) fn set_vector(&self, message: usize, vector: u32) {
        self.state.vectors[message].set(u64::from(vector) + 1);
        self.publish_messages();
    }

    pub(super) fn read_table(&self, offset: u16) -> u32 {
        let Some(entry) = self.state.table.get(usize::from(offset / 16)) else {
            return 0;
        };
        match offset % 16 {
            0 => entry.address.get() as u32,
            4 => (entry.address.get() >> 32) as u32,
            8 => entry.data.get() as u32,
            _ => entry.is_masked().into(),
        }
    }

    pub(super) fn write_table(&self, offset: u16, value: u32) {
        let Some(entry) = self.state.table.get(usize::from(offset / 16)) else {
            return;
        };
        match offset % 16 {
            0 => entry.address.set_half(0, value),
            4 => entry.address.set_half(1, value),
            8 => entry.data.set_half(0, value),
            _ => entry.data.set_half(1, !value & 1),
        }
        self.publish_messages();
    }

    pub(super) fn read_pending(&self, offset: u16) -> u32 {
        let words = self.slot.state.page().messages.iter().enumerate();
        let pending = words.filter(|(_, word)| word.load(SeqCst) & MESSAGE_PENDING != 0);
        let vectors = pending.filter_map(|(message, _)| self.state.vector(message));
        let bits = vectors.fold(0u64, |bits, vector| bits | 1 << vector);
        bits.checked_shr(u32::from(offset) * 8).unwrap_or(0) as u32
    }

    pub(super) fn forget_pending(&self) {
        for word in &self.slot.state.page().messages {
            word.fetch_and(!MESSAGE_PENDING, SeqCst);
        }
    }

    /// The table can name any address. Only those of the guest's own files lead anywhere.
    fn word(&self, message: usize) -> u32 {
        if !self.state.uses_messages() {
            return 0;
        }
        let Some(entry) = self.state.vector(message).map(|it| &self.state.table[it]) else {
            return DROPPED;
        };
        let (address, identity) = (entry.address.get(), entry.data.get() as u32);
        match self.bus.files.iter().position(|&file| file == address) {
            _ if entry.is_masked() || self.state.message_control.get() & ALL_MASKED != 0 => {
                MESSAGE_MASKED
            }
            Some(file) if identity <= MESSAGE_IDENTITY => {
                (file as u32 + 1) << MESSAGE_FILE_SHIFT | identity
            }
            _ => DROPPED,
        }
    }

    pub(super) fn publish_messages(&self) {
        for (message, word) in self.slot.state.page().messages.iter().enumerate() {
            let new = self.word(message);
            // Pairs with the module's `inject`: we see its bit, or it sees that the mask is gone.
            let (Ok(old) | Err(old)) =
                word.fetch_update(SeqCst, SeqCst, |old| Some(new | old & MESSAGE_PENDING));
            // In this order, so that a successor sends it if we are killed.
            if old & MESSAGE_PENDING != 0 && new & MESSAGE_MASKED == 0 {
                self.bus.messages[message].raise();
                word.fetch_and(!MESSAGE_PENDING, SeqCst);
            }
        }
    }
}
