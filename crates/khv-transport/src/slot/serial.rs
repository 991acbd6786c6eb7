//! The other end of the 16550 that is in the firmware.

use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use khv_abi::FEATURE_TRAITS;
use khv_abi::ioctl::{MAP_LOG, MAP_SERIAL};
use khv_abi::pages::*;
use khv_abi::traits::TRAIT_CONSOLE;
use khv_client::Context;
use nix::poll::PollFlags;

use super::Slot;
use super::page::Page;
use crate::area::Area;
use crate::signal::wait_until_ready;
use crate::{Ended, Result, Signal};

/// While output keeps coming it is fetched at this pace, and the guest rings no doorbell.
const PACE: Duration = Duration::from_millis(10);
/// The last two words of the keepsake say how far each ring has been read.
const POSITIONS: usize = 30;

/// Whoever is at the other end of a guest's serial line.
pub trait Terminal {
    /// Takes the guest's output.
    fn output(&mut self, bytes: &[u8]);

    /// Gives as much input as there is and `room` takes, and returns how much.
    fn input(&mut self, room: &mut [u8]) -> usize;

    /// Raised when there is new input. The slot lowers it.
    fn has_input(&self) -> &Signal;
}

/// What the firmware's 16550 writes to.
pub struct Serial {
    page: Page,
    /// Its own ring and the log, each with the offset of its head in the page.
    rings: [(Area, usize); 2],
}

impl Serial {
    /// Whether a guest's firmware has a 16550 that is also its SBI console.
    pub fn is_console_of(guest: u32) -> Result<bool> {
        let node = khv_client::GuestNode::open(guest)?;
        Ok(Page::map(node.file())?.has_trait(TRAIT_CONSOLE))
    }

    /// Passes on what was written since `position`, and gives the position to go on from.
    fn copy(&self, ring: usize, position: u64, terminal: &mut dyn Terminal) -> u64 {
        let (words, head) = &self.rings[ring];
        let size = 8 * words.len() as u64;
        let head = || {
            // Pairs with the firmware's unlock: bytes of a later chunk show in a later head.
            fence(Acquire);
            let head = self.page.word(*head);
            // Pairs with the firmware's release of the head after the bytes.
            fence(Acquire);
            head
        };
        let end = head();
        let start = position.min(end).max(end.saturating_sub(size));
        let byte =
            |at: u64| (words[(at % size / 8) as usize].load(Relaxed) >> (8 * (at % 8))) as u8;
        let bytes: Vec<u8> = (start..end).map(byte).collect();
        let intact = (head() + LOG_CHUNK).saturating_sub(size).clamp(start, end);
        if intact > position {
            let lost = intact - position;
            tracing::warn!("the guest overwrote {lost} bytes of its output before they were read");
        }
        if intact < end {
            terminal.output(&bytes[(intact - start) as usize..]);
        }
        end
    }
}

impl Slot {
    /// The firmware's 16550, which is far faster than [`serve_uart`](Self::serve_uart). A guest has
    /// only one, so a new daemon gets it only if no other slot may have it, which `has_rival` says.
    /// Old firmware has none.
    pub fn serial(&self, has_rival: bool) -> Result<Option<Serial>> {
        let page = Page::map(&self.memory_file)?;
        let is_ours = match self.state.page().kind.load(Relaxed) {
            SLOT_EMPTY => page.has_feature(FEATURE_TRAITS) && !has_rival,
            kind => kind == SLOT_SERIAL,
        };
        if !is_ours {
            return Ok(None);
        }
        let map = |offset, size| {
            Area::map_read_only(&self.memory_file, offset, size as usize).doing("map its output")
        };
        let rings = [
            (
                map(MAP_SERIAL, SERIAL_SIZE)?,
                offset_of!(GuestPage, serial_head),
            ),
            (map(MAP_LOG, LOG_SIZE)?, offset_of!(GuestPage, log_head)),
        ];
        Ok(Some(Serial { page, rings }))
    }

    /// Moves bytes between the firmware's 16550 and `terminal`.
    pub fn serve_serial(
        self,
        serial: &Serial,
        terminal: &mut dyn Terminal,
        stop: &Signal,
    ) -> Result<Ended> {
        let page = self.state.page();
        self.announce(SLOT_SERIAL, 0);
        self.interrupts[0].raise();
        let (output, input) = (&self.notifies[0], &self.notifies[1]);
        let (mut is_flowing, mut ended) = (false, None);
        loop {
            for signal in [&self.control, output, input, terminal.has_input()] {
                signal.take();
            }
            // Pairs with the firmware's `khv_fifo_push`: whatever the look misses rings the doorbell.
            let kept = if is_flowing { FIFO_OUTPUT } else { 0 };
            page.fifo.fetch_and(kept, SeqCst);
            let resets = page.resets.load(SeqCst);
            let has_moved = self.pass_output(serial, terminal);
            page.resets_done.store(resets, Release);
            if let Some(ended) = ended {
                return Ok(ended);
            }
            self.pass_input(terminal);
            // Output has just paused. The doorbell must be armed before we sleep.
            if std::mem::replace(&mut is_flowing, has_moved) && !has_moved {
                continue;
            }

            fn readable(signal: &Signal) -> Option<(BorrowedFd<'_>, PollFlags)> {
                Some((signal.as_fd(), PollFlags::POLLIN))
            }
            let fds = [
                readable(stop),
                // With no event asked for, only the hang-up of a destroyed guest is reported.
                Some((self.file.as_fd(), PollFlags::empty())),
                readable(&self.control),
                readable(output),
                readable(input),
                readable(terminal.has_input()),
            ];
            let ready = wait_until_ready(fds, is_flowing.then_some(PACE));
            ended = match ready.doing("wait for the guest")? {
                [true, ..] => Some(Ended::Stopped),
                [_, true, ..] => Some(Ended::Disconnected),
                _ => None,
            };
        }
    }

    /// Tells whether there was any.
    fn pass_output(&self, serial: &Serial, terminal: &mut dyn Terminal) -> bool {
        let ring = usize::from(serial.page.has_trait(TRAIT_CONSOLE));
        let position = &self.state.keepsake()[POSITIONS + ring];
        let end = serial.copy(ring, position.load(Relaxed), terminal);
        position.swap(end, Relaxed) != end
    }

    fn pass_input(&self, terminal: &mut dyn Terminal) {
        let (word, mut bytes) = (&self.state.page().input, [0; 8]);
        if word.load(Relaxed) != 0 {
            return;
        }
        bytes[0] = terminal.input(&mut bytes[1..]) as u8;
        if bytes[0] != 0 {
            // The injection orders it for the firmware.
            word.store(u64::from_le_bytes(bytes), Release);
            self.interrupts[0].raise();
        }
    }
}
