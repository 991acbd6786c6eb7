//! Carrying a frontend's notes from the serving thread to the main one, where settings are applied.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};

use khv_transport::{Notes, Signal};

use super::settings::{Settings, Source};

/// The serving thread's end.
#[derive(Clone)]
pub(crate) struct Courier {
    parcels: Sender<(Notes, Sender<()>)>,
    arrived: Signal,
}

/// The main thread's end of a [`Courier`].
pub(crate) struct Deliveries {
    parcels: Receiver<(Notes, Sender<()>)>,
    pub(crate) arrived: Signal,
}

impl Courier {
    pub(crate) fn new() -> io::Result<(Self, Deliveries)> {
        let (arrived, (sender, parcels)) = (Signal::new()?, mpsc::channel());
        let courier = Self {
            parcels: sender,
            arrived: arrived.clone(),
        };
        Ok((courier, Deliveries { parcels, arrived }))
    }

    /// Returns once the settings have been applied, or the daemon is ending.
    pub(crate) fn deliver(&self, notes: &Notes) {
        let (receipt, signed) = mpsc::channel();
        let _ = self.parcels.send((notes.clone(), receipt));
        self.arrived.raise();
        // Dropping the receipt is what signs it.
        let _ = signed.recv();
    }
}

impl Deliveries {
    pub(crate) fn take(&self, settings: &mut Settings) {
        self.arrived.take();
        for (notes, _receipt) in self.parcels.try_iter() {
            settings.recall(notes, Source::Frontend);
        }
    }
}
