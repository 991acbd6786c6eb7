//! A held guest's registers, and its memory as each hart sees it.

use std::mem::offset_of;

use khv_abi::ioctl::Status;
use khv_abi::pages::HartRecord;

use super::step::next_address;
use super::walk::translate;
use crate::boot::Memory;
use crate::guest::pause::held_at;

const PAGE: u64 = 4096;

/// The guest's memory and its held harts, for as long as it cannot be destroyed.
pub struct View<'a> {
    pub status: &'a Status,
    pub memory: Memory,
    pub held: Memory,
}

impl View<'_> {
    pub fn word(&self, hart: u32, field: usize) -> u64 {
        self.held.word(held_at(hart, field))
    }

    pub fn set_word(&self, hart: u32, field: usize, value: u64) {
        self.held.set_word(held_at(hart, field), value);
    }

    pub fn offset(&self, physical: u64) -> Option<u64> {
        physical
            .checked_sub(self.status.memory_base)
            .filter(|&it| it < self.status.memory_size)
    }

    /// The offset in memory of one of a hart's addresses.
    pub fn locate(&self, hart: u32, address: u64) -> Option<u64> {
        let read = |at| Some(self.memory.word(self.offset(at)? as usize));
        self.offset(translate(
            self.word(hart, offset_of!(HartRecord, satp)),
            address,
            read,
        )?)
    }

    /// The parts of a range that are mapped, up to the first that is not.
    fn pieces(
        &self,
        hart: u32,
        address: u64,
        len: usize,
    ) -> impl Iterator<Item = (u64, std::ops::Range<usize>)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let offset = self
                .locate(hart, address.checked_add(done as u64)?)
                .filter(|_| done < len)?;
            let part = done..len.min(done + (PAGE - offset % PAGE) as usize);
            done = part.end;
            Some((offset, part))
        })
    }

    /// Fills the start of `bytes`, and tells how far.
    pub fn read(&self, hart: u32, address: u64, bytes: &mut [u8]) -> usize {
        let pieces = self.pieces(hart, address, bytes.len());
        pieces
            .map(|(offset, part)| {
                self.memory
                    .bytes(offset, part.len() as u64)
                    .copy_to(&mut bytes[part])
            })
            .sum()
    }

    /// Writes all of `bytes`, or none.
    pub fn write(&self, hart: u32, address: u64, bytes: &[u8]) -> bool {
        let pieces = Vec::from_iter(self.pieces(hart, address, bytes.len()));
        let fits = pieces.last().map_or(0, |(_, part)| part.end) == bytes.len();
        for (offset, part) in pieces.into_iter().filter(|_| fits) {
            self.memory
                .bytes(offset, part.len() as u64)
                .copy_from(&bytes[part]);
        }
        fits
    }

    pub fn half(&self, offset: u64) -> u16 {
        let mut half = [0];
        self.memory.bytes(offset, 2).copy_to(&mut half);
        half[0]
    }

    pub fn set_half(&self, offset: u64, half: u16) {
        self.memory.bytes(offset, 2).copy_from(&[half]);
    }

    pub fn instruction(&self, hart: u32) -> u32 {
        let mut bytes = [0; 4];
        self.read(
            hart,
            self.word(hart, offset_of!(HartRecord, registers)),
            &mut bytes,
        );
        u32::from_le_bytes(bytes)
    }

    /// Where a hart's next instruction leads. One that leads nowhere leads to the trap handler.
    pub fn end_of_step(&self, hart: u32) -> Option<u64> {
        let registers =
            std::array::from_fn(|it| self.word(hart, offset_of!(HartRecord, registers) + 8 * it));
        let next = next_address(
            self.instruction(hart),
            &registers,
            self.word(hart, offset_of!(HartRecord, sepc)),
        );
        self.locate(hart, next & !1)
            .or_else(|| self.trap_handler(hart))
    }

    pub fn trap_handler(&self, hart: u32) -> Option<u64> {
        self.locate(hart, self.word(hart, offset_of!(HartRecord, stvec)) & !3)
    }
}
