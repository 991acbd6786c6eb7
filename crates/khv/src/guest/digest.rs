//! A sealed guest's digest, computed as the firmware will (docs/abi.md).

use std::fs::File;

use khv_abi::ioctl::Status;
use khv_abi::pages::SLOT_SERIAL;
use khv_abi::window::SOURCE_DEVICES;
use khv_abi::{MAX_GUESTS, MAX_SLOTS};
use khv_client::{Context, Error, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use sha2::{Digest, Sha256};

use super::machine::image_room;
use super::record::Record;
use super::spec::Spec;
use crate::board::Board;
use crate::board::channels::{Channel, Joined};
use crate::board::owned::Device;
use crate::boot::Memory;
use crate::boot::image::TREE_SIZE;

const PAGE: usize = 4096;

/// Reads a digest as `khv digest` and `khv show` print it.
pub fn parse_digest(text: &str) -> Result<String> {
    match text.trim() {
        hex if hex.len() == 64 && hex.bytes().all(|it| it.is_ascii_hexdigit()) => {
            Ok(hex.to_ascii_lowercase())
        }
        _ => {
            Err(Error::invalid("a digest has 64 hexadecimal digits")
                .remedy("`khv digest` prints one"))
        }
    }
}

/// A digest of all that lies below the tree.
#[derive(Clone)]
pub(super) struct Measure {
    hash: Sha256,
    offset: u64,
}

impl Measure {
    /// Reads `memory`, in which the record's images have been loaded.
    pub fn new(board: &Board, memory: &File, status: &Status, record: &Record) -> Result<Self> {
        let (room, entry) = (
            image_room(status),
            record.loaded.as_ref().map_or(0, |it| it.entry),
        );
        let (base, tree) = (status.memory_base, room - TREE_SIZE);
        let mut this = Self {
            hash: Sha256::new(),
            offset: 0,
        };
        let traits = record.traits(board)?.into();
        this.add_numbers(&[
            base,
            status.memory_size,
            room,
            entry,
            base + tree,
            traits,
            record.watchdog_milliseconds().into(),
        ]);
        let (memory, mut page) = (Memory::read_only(memory, 0, room)?, [0; PAGE]);
        while this.offset < tree {
            memory.bytes(this.offset, PAGE as u64).copy_to(&mut page);
            this.add_page(&page);
        }
        Ok(this)
    }

    fn add_numbers(&mut self, numbers: &[u64]) {
        let block = (0..8).map(|index| numbers.get(index).copied().unwrap_or(0));
        block.for_each(|number| self.hash.update(number.to_le_bytes()));
    }

    fn add_page(&mut self, page: &[u8; PAGE]) {
        if *page != [0; PAGE] {
            self.add_numbers(&[self.offset]);
            self.hash.update(page);
        }
        self.offset += PAGE as u64;
    }

    /// The digest, if the guest gets this tree and owns the record's devices.
    pub fn finish(mut self, mut tree: Vec<u8>, record: &Record) -> String {
        tree.resize(TREE_SIZE as usize, 0);
        tree.as_chunks()
            .0
            .iter()
            .for_each(|page| self.add_page(page));
        let mut requesters = Vec::from_iter(record.owned.iter().filter_map(|it| it.requester()));
        requesters.sort_unstable();
        for requester in requesters {
            self.add_numbers(&[u64::MAX, requester.into()]);
        }
        self.hash
            .finalize()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }

    /// The digest, if the guest has a UART in this slot and no other.
    fn with_uart(
        &self,
        board: &Board,
        mut status: Status,
        record: &Record,
        uart: Option<usize>,
    ) -> Result<String> {
        if let Some(slot) = uart.and_then(|slot| status.slots.get_mut(slot)) {
            slot.kind = SLOT_SERIAL;
        }
        let tree = record
            .machine(board, MAX_GUESTS, &status)?
            .tree()
            .flatten()?;
        Ok(self.clone().finish(tree, record))
    }

    /// Refuses a new guest that will not have the digest that it must, whichever slot a UART takes.
    pub fn check_new(
        &self,
        board: &Board,
        status: &Status,
        record: &Record,
        wanted: &str,
    ) -> Result<()> {
        for uart in 0..MAX_SLOTS {
            if self.with_uart(board, *status, record, Some(uart))? == wanted {
                return Ok(());
            }
        }
        require(
            &self.with_uart(board, *status, record, None)?,
            wanted,
            status,
        )
    }
}

/// Refuses a guest whose digest would be `found`.
pub(super) fn require(found: &str, wanted: &str, status: &Status) -> Result<()> {
    if found == wanted {
        return Ok(());
    }
    Err(Error::invalid(format!("its digest would be {found}, and must be {wanted}")).remedy(format!(
        "check its kernel, initrd and options, and that its memory was meant to start at {:#x}",
        status.memory_base
    )))
}

impl Board {
    /// The digest that a sealed guest will have on this board, if it has a UART in the slot `uart`.
    /// This makes no guest, so the one that it is to replace can run meanwhile.
    pub fn digest(&self, spec: &Spec, uart: Option<u32>) -> Result<String> {
        if !spec.sealed {
            return Err(Error::invalid("only a sealed guest has a digest")
                .remedy("add --sealed, or sealed = true"));
        }
        let images = spec.validate().map_err(|mut problems| problems.remove(0))?;
        let memory_base = spec.memory_base.or(images.wanted_base()).ok_or_else(|| {
            Error::invalid("a digest depends on where the guest's memory is")
                .remedy("give --memory-base, or memory_base, with an address in the pool")
        })?;
        let status = Status {
            min_harts: spec.harts,
            max_harts: spec.max_harts.unwrap_or(spec.harts),
            memory_base,
            memory_size: spec.memory,
            shared_size: spec.shared_size(),
            window_base: self.info()?.window_base,
            ..Default::default()
        };
        let (mut record, mut source) = (Record::new(self, spec)?, SOURCE_DEVICES);
        for path in &spec.devices {
            record
                .owned
                .push(Device::find(self, path)?.foresee(&mut source));
        }
        let channels = self.channels()?;
        for wish in &spec.channels {
            let Some(Channel { base, size, .. }) = wish.find(&channels)? else {
                return Err(Error::invalid(format!(
                    "a digest depends on where the channel {} is",
                    wish.name
                ))
                .remedy("make it first, with `khv channel create` and --base"));
            };
            record.channels.push(Joined {
                name: wish.name.clone(),
                memory: *base..base + size,
                read_only: wish.read_only,
            });
        }
        let memory = File::from(
            memfd_create(c"khv-digest", MFdFlags::MFD_CLOEXEC).doing("make room for the images")?,
        );
        memory.set_len(spec.memory)?;
        record.loaded = Some(images.load(&memory, memory_base)?);
        Measure::new(self, &memory, &status, &record)?.with_uart(
            self,
            status,
            &record,
            uart.map(|it| it as usize),
        )
    }
}
