//! A stand-in for the firmware and the module, and a driver that uses it.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

use khv_abi::pages::{self, Access, SlotPage};
use khv_rig::{DEADLINE, Ring, wait_until};

use super::common::{FEATURES, request};
use crate::area::Area;
use crate::slot::Slot;
use crate::slot::pci_state::Bus;
use crate::slot::state::State;
use crate::{Ended, History, Memory, Result, Signal};

pub const STATUS: u16 = 0x70;
pub const RUNNING: u32 = 15;
pub const BARS: u64 = 0x1_7f34_0000;
pub const FILES: [u64; 2] = [0x2800_2000, 0x2800_5000];

/// All that outlives a daemon.
pub struct Guest {
    pub memory: khv_rig::Memory,
    pub rings: Vec<Ring>,
    pub interrupts: [Signal; 2],
    pub doorbells: u32,
    pub sealed: bool,
    pub legacy: bool,
    /// With these, the transport is PCI.
    pub messages: Option<Vec<Signal>>,
    pages: Area,
    state: State,
    control: Signal,
    notifies: Vec<Signal>,
    /// Closing these is the hang-up of a destroyed guest.
    pub files: Vec<UnixStream>,
}

pub struct Daemon(Signal, Option<JoinHandle<Result<Ended>>>);

impl Daemon {
    pub fn wait(mut self) -> Result<Ended, String> {
        let ended = self.1.take().unwrap().join().unwrap();
        ended.map_err(|error| error.to_string())
    }

    pub fn stop(self) {
        self.0.raise();
        assert_eq!(self.wait(), Ok(Ended::Stopped));
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.raise();
        self.1.take().map(JoinHandle::join);
    }
}

impl Guest {
    pub fn new() -> Self {
        let signal = || Signal::new().unwrap();
        let memory = khv_rig::Memory::new(16 << 20);
        let pages = Area::private(pages::SLOT_SIZE as usize / 8).unwrap();
        Self {
            rings: (0..2).map(|_| Ring::new(&memory, 16, FEATURES)).collect(),
            memory,
            interrupts: [signal(), signal()],
            doorbells: 0,
            sealed: false,
            legacy: false,
            messages: None,
            state: State::new(pages.clone()),
            pages,
            control: signal(),
            notifies: (0..khv_abi::MAX_QUEUES).map(|_| signal()).collect(),
            files: Vec::new(),
        }
    }

    pub fn page(&self) -> &SlotPage {
        self.state.page()
    }

    pub fn attach(
        &mut self,
        serve: impl FnOnce(Slot, &Signal) -> Result<Ended> + Send + 'static,
    ) -> Daemon {
        let (ours, theirs) = UnixStream::pair().unwrap();
        self.files.push(ours);
        let memory_file = self.memory.file().as_fd().try_clone_to_owned().unwrap();
        let slot = Slot {
            guest: 1,
            number: 0,
            file: Arc::new(File::from(OwnedFd::from(theirs))),
            memory_file: Arc::new(memory_file.into()),
            memory_range: (khv_rig::Memory::BASE, self.memory.size()),
            memory_offset: 0,
            sealed: self.sealed,
            legacy: self.legacy,
            bus: self.messages.clone().map(|messages| {
                Box::new(Bus {
                    bars: BARS,
                    files: FILES.into(),
                    messages,
                })
            }),
            memory: Memory::new(self.memory.mapping().clone()),
            state: State::new(self.pages.clone()),
            notes: self.state.notes(),
            announced: Signal::new().unwrap(),
            history: match self.page().kind.load(SeqCst) {
                pages::SLOT_EMPTY => History::Fresh,
                _ => History::Running,
            },
            control: self.control.clone(),
            interrupts: self.interrupts.clone(),
            notifies: self.notifies.clone(),
        };
        let stop = Signal::new().unwrap();
        Daemon(
            stop.clone(),
            Some(thread::spawn(move || serve(slot, &stop))),
        )
    }

    /// Says whether the doorbell rang.
    fn enqueue(&self, bit: u64, signal: &Signal) -> bool {
        let was_clear = self.page().fifo.fetch_or(bit, SeqCst) & bit == 0;
        if was_clear {
            signal.raise();
        }
        was_clear
    }

    pub fn access(&self, offset: u16, width: u8, written: Option<u32>) -> u32 {
        let page = self.page();
        let tag = Access::unpack(page.request.load(SeqCst))
            .tag
            .wrapping_add(1);
        let word = u64::from(tag) << pages::ACCESS_TAG_SHIFT
            | u64::from(width) << pages::ACCESS_WIDTH_SHIFT
            | u64::from(offset) << pages::ACCESS_OFFSET_SHIFT
            | written.map_or(0, |value| pages::ACCESS_WRITE | u64::from(value));
        page.request.store(word, SeqCst);
        self.enqueue(pages::FIFO_CONTROL, &self.control);
        wait_until("a reply", || {
            Access::unpack(page.reply.load(SeqCst)).tag == tag
        });
        page.reply.load(SeqCst) as u32
    }

    pub fn read(&self, offset: u16) -> u32 {
        self.access(offset, 4, None)
    }

    pub fn write(&self, offset: u16, value: u32) {
        self.access(offset, 4, Some(value));
    }

    /// As when the guest powers off.
    pub fn ask_for_reset(&self) {
        self.page().resets.fetch_add(1, SeqCst);
        self.enqueue(pages::FIFO_CONTROL, &self.control);
    }

    pub fn wait_for_reset(&self) {
        let page = self.page();
        wait_until("the reset", || {
            page.resets_done.load(SeqCst) == page.resets.load(SeqCst)
        });
    }

    /// Returns whether the device accepted them.
    pub fn negotiate(&self, features: u64) -> bool {
        self.write(STATUS, 0);
        self.write(STATUS, 3);
        for half in 0..2 {
            self.write(0x24, half);
            self.write(0x20, (features >> (32 * half)) as u32);
        }
        self.write(STATUS, 11);
        self.read(STATUS) == 11
    }

    pub fn set_up_queue(&mut self, queue: usize) {
        self.rings[queue].reset(0);
        let layout = self.rings[queue].layout();
        self.write(0x30, queue as u32);
        self.write(0x38, layout.size.into());
        for (offset, address) in [
            (0x80, layout.descriptors),
            (0x90, layout.available),
            (0xa0, layout.used),
        ] {
            self.write(offset, address as u32);
            self.write(offset + 4, (address >> 32) as u32);
        }
        self.write(0x44, 1);
    }

    pub fn boot(&mut self, features: u64) {
        assert!(self.negotiate(features));
        (0..self.rings.len()).for_each(|queue| self.set_up_queue(queue));
        self.write(STATUS, RUNNING);
    }

    pub fn notify(&mut self, queue: usize) {
        self.doorbells += u32::from(self.enqueue(1 << queue, &self.notifies[queue]));
    }

    pub fn send(&mut self, queue: usize, bytes: &[u8]) {
        self.rings[queue].add(&request(&self.memory, bytes));
        if self.rings[queue].kick() {
            self.notify(queue);
        }
    }

    /// The length of the next completion, which an interrupt must announce.
    pub fn receive(&mut self, queue: usize) -> u32 {
        loop {
            if let Some(used) = self.rings[queue].pop() {
                return used.len;
            }
            if !self.rings[queue].enable_interrupts() {
                assert!(self.interrupts[0].wait(Some(DEADLINE)), "no interrupt");
                self.interrupts[0].take();
            }
        }
    }

    #[track_caller]
    pub fn assert_works(&mut self) {
        for queue in 0..self.rings.len() {
            self.send(queue, b"hello");
            assert_eq!(self.receive(queue), 5);
        }
    }

    #[track_caller]
    pub fn take_config_interrupt(&self) {
        assert!(self.interrupts[1].wait(Some(DEADLINE)) && self.interrupts[1].take());
    }
}
