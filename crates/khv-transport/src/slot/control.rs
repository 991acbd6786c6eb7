//! The loop that answers a slot's resets and synchronous accesses.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use khv_abi::pages::{ACCESS_TAKEN, Access, FIFO_CONTROL, SlotPage};
use nix::poll::PollFlags;

use super::{Registers, Slot};
use crate::signal::wait_until_ready;
use crate::{Ended, Result, Signal};
use khv_client::Context;

/// What is behind a slot's registers.
pub(super) trait Model: Registers {
    /// [`Registers::wake`] is also called after a sleep of this length.
    fn patience(&self) -> Option<Duration> {
        None
    }
    /// Serves what the guest has notified so far.
    fn catch_up(&mut self) {}
}

impl Model for dyn Registers + '_ {}

pub(super) fn run(slot: &Slot, model: &mut (impl Model + ?Sized), stop: &Signal) -> Result<Ended> {
    let page = slot.state.page();
    let ended = loop {
        // Pairs with the firmware's `khv_fifo_push`: whatever the look misses rings the doorbell.
        slot.control.take();
        page.fifo.fetch_and(!FIFO_CONTROL, SeqCst);
        answer(page, model);

        let readable = |fd| (fd, PollFlags::POLLIN);
        let fds = [
            Some(readable(stop.as_fd())),
            // With no event asked for, only the hang-up of a destroyed guest is reported.
            Some((slot.file.as_fd(), PollFlags::empty())),
            model.wake_on().map(readable),
            Some(readable(slot.control.as_fd())),
        ];
        match wait_until_ready(fds, model.patience()).doing("wait for the guest")? {
            [true, ..] => break Ended::Stopped,
            [_, true, ..] => break Ended::Disconnected,
            [_, _, true, _] | [.., false] => model.wake(),
            _ => {}
        }
    };
    // A guest's end and its daemon's often come together. Its last notifies are still served.
    reset_if_due(page, model);
    Ok(ended)
}

fn reset_if_due(page: &SlotPage, model: &mut (impl Model + ?Sized)) {
    let resets = page.resets.load(SeqCst);
    if resets != page.resets_done.load(Relaxed) {
        model.reset();
        // Pairs with the module's acquire in `try_prepare`: no I/O reaches guest memory any more.
        page.resets_done.store(resets, Release);
    }
}

fn answer(page: &SlotPage, model: &mut (impl Model + ?Sized)) {
    // Pairs with the release in `ask_daemon`, so every reset before the request is seen too.
    let access = Access::unpack(page.request.load(SeqCst));
    reset_if_due(page, model);
    if access.tag == Access::unpack(page.reply.load(Acquire)).tag {
        return;
    }
    model.catch_up();
    let value = match access.written {
        None => model.read(access.offset, access.width),
        Some(value) => {
            page.reply.fetch_or(ACCESS_TAKEN, Relaxed);
            model.write(access.offset, access.width, value);
            0
        }
    };
    // Pairs with the firmware's acquire in `answered`.
    page.reply.store(access.reply(value), Release);
}
