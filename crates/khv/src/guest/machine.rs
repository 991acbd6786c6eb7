//! The machine that a guest is shown, from what the module and its record say.

use std::mem::offset_of;

use khv_abi::ioctl::Status;
use khv_abi::pages::{GuestPage, MIRROR_STRIDE, MIRRORS, SLOT_SERIAL, SLOT_UART};
use khv_abi::traits::{
    TRAIT_CONSOLE, TRAIT_IMSIC, TRAIT_LEGACY_VIRTIO, TRAIT_PCI, TRAIT_VIRTIO_PCI,
};
use khv_abi::window::{SOURCE_LAST, SOURCE_LAST_NARROW};
use khv_abi::{FEATURE_PCI, FEATURE_TRAITS, FEATURE_WIDE_PLIC};
use khv_client::{Error, Result};

use super::handle::Guest;
use super::record::Record;
use crate::board::Board;
use crate::board::owned::Owned;
use crate::boot::map::Map;
use crate::boot::tree::Machine;

/// Whether the guest is sealed, or has such a guest's layout with the seal off.
pub(super) fn has_private_part(status: &Status) -> bool {
    status.shared_size != status.memory_size
}

/// The memory that holds the images and the tree: all that is not shared.
pub(super) fn image_room(status: &Status) -> u64 {
    match has_private_part(status) {
        true => status.memory_size - status.shared_size,
        false => status.memory_size,
    }
}

impl Record {
    fn is_linux(&self) -> bool {
        self.loaded.as_ref().is_some_and(|it| it.linux)
    }

    pub(super) fn traits(&self, board: &Board) -> Result<u32> {
        // A sealed guest's digest covers its traits and its tree, so it keeps those that it had.
        let could_drive = (self.is_linux() || self.boot.is_from_disk()) && !self.sealed;
        let has_bus =
            could_drive && self.owned.iter().any(Owned::is_function) && board.has(FEATURE_PCI);
        Ok(self
            .boot
            .traits(self.is_linux(), board.has(FEATURE_TRAITS))?
            | (TRAIT_PCI * u32::from(has_bus))
            | (TRAIT_IMSIC * u32::from(self.plic_reason().is_none())))
    }

    /// The machine of guest `number`, without a seed for its random numbers.
    pub(super) fn machine(
        &self,
        board: &Board,
        number: u32,
        status: &Status,
    ) -> Result<Machine<'_>> {
        let traits = self.traits(board)?;
        let is_uart =
            |kind| kind == SLOT_UART || kind == SLOT_SERIAL && traits & TRAIT_CONSOLE == 0;
        let uarts = (0..).zip(&status.slots).filter(|(_, it)| is_uart(it.kind));
        let files = self.files.as_ref().filter(|_| traits & TRAIT_IMSIC != 0);
        let on_bus = |it: &Owned| Some((it.slot(status)?.slot, it.source));
        Ok(Machine {
            // A digest must not depend on the number that a guest happens to get.
            model: match has_private_part(status) {
                true => "KHV sealed guest".into(),
                false => format!("KHV {}", board.title(number)),
            },
            cpus: &self.cpus,
            files,
            functions: (traits & TRAIT_PCI != 0)
                .then(|| self.owned.iter().filter_map(on_bus).collect()),
            tells_of_slots: board.has(FEATURE_PCI) && !has_private_part(status),
            harts: match self.boot.is_foreign() || self.files.is_some() {
                true => status.max_harts.min(self.cpus.count),
                false => self.cpus.count,
            },
            memory: status.memory_base..status.memory_base + status.memory_size,
            map: self.map(board, number, status)?,
            sources: match board.has(FEATURE_WIDE_PLIC) {
                true => SOURCE_LAST,
                false => SOURCE_LAST_NARROW,
            },
            uarts: uarts.map(|(slot, _): (u32, _)| 1 << slot).sum(),
            legacy_virtio: traits & TRAIT_LEGACY_VIRTIO != 0,
            virtio_pci: traits & TRAIT_VIRTIO_PCI != 0,
            command_line: self.boot.command_line(traits, status.min_harts)?,
            names_console: self.boot.is_foreign(),
            initrd: self.loaded.as_ref().and_then(|it| it.initrd.clone()),
            seed: None,
            shared: status.memory_size - image_room(status),
            owned: &self.owned,
            channels: &self.channels,
            watchdog: self.watchdog,
        })
    }

    pub(super) fn map(&self, board: &Board, number: u32, status: &Status) -> Result<Map> {
        let traits = self.traits(board)?;
        let mut map = Map::new(status.window_base, traits, status.cluster != 0);
        // Linux completes each claim before the next, which the mirror needs. The firmware must be
        // able to write the mirror back, if Linux can map it uncached.
        if self.is_linux()
            && traits & TRAIT_IMSIC == 0
            && !(self.boot.is_foreign() || has_private_part(status) || status.cluster != 0)
            && (self.cpus.has("zicbom") || !self.cpus.has("svpbmt"))
        {
            map.use_mirror(status.window_base + MIRRORS + u64::from(number - 1) * MIRROR_STRIDE);
        }
        // A program that looks for the clock that it owns must not find ours.
        let owns_clock = self
            .owned
            .iter()
            .any(|it| it.node_name().starts_with("rtc@"));
        map.clock
            .take_if(|_| owns_clock || !board.has(FEATURE_TRAITS));

        match self
            .owned
            .iter()
            .find(|it| it.registers.iter().any(|it| map.overlaps(it)))
        {
            Some(device) => Err(Error::invalid(format!(
                "the device {} is at an address where the machine virt has one of its own",
                device.path
            ))
            .remedy("run the guest on the bare metal, or on the default machine")),
            None => Ok(map),
        }
    }
}

impl Guest {
    /// Gives `show` the machine that the guest would find if it were started now.
    pub fn describe_machine<T>(
        &self,
        board: &Board,
        show: impl FnOnce(Machine<'_>) -> T,
    ) -> Result<T> {
        let record = board.record(self.number())?;
        record
            .machine(board, self.number(), &self.status()?)
            .map(show)
    }

    /// Whether its UART's daemon shows its log, as the two are one device.
    pub fn logs_to_uart(&self) -> bool {
        let traits = || -> Result<u64> {
            let _pinned = self.pin()?;
            Ok(self.page()?.word(offset_of!(GuestPage, traits)))
        };
        traits().is_ok_and(|it| it & u64::from(TRAIT_CONSOLE) != 0)
    }
}
