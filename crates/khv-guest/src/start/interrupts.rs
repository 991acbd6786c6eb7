//! Interrupt handlers.
//!
//! A hart names its handlers, and then calls [`enable`]. A handler runs on that hart, on the stack
//! of the code that it interrupts, and is not interrupted itself. It may use floating point. It
//! reaches the rest of the program through statics: atomics, or a [`Lock`].

use core::arch::asm;
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

use khv_abi::MAX_GUEST_HARTS;
use khv_abi::window::SOURCE_LAST;

use super::home::Home;
use crate::cpu::{self, EXTERNAL_INTERRUPT, SOFTWARE_INTERRUPT, TIMER_INTERRUPT};
use crate::timer::{Periodic, Tick};
use crate::{Lock, Plic};

/// One hart's.
struct Handlers {
    /// The interrupts that it has a handler for, as bits of `sie`.
    mask: usize,
    tick: Option<(Periodic, fn(Tick))>,
    signal: Option<fn()>,
}

const NONE: Handlers = Handlers {
    mask: 0,
    tick: None,
    signal: None,
};

static HARTS: [Lock<Handlers>; MAX_GUEST_HARTS as usize] = [const { Lock::new(NONE) }; _];
/// Each is null or a `fn()`. They have no lock, as one is read for every interrupt.
static SOURCES: [AtomicPtr<()>; SOURCE_LAST as usize + 1] =
    [const { AtomicPtr::new(null_mut()) }; _];

fn own() -> &'static Lock<Handlers> {
    &HARTS[Home::own().hart]
}

fn change(how: impl FnOnce(&mut Handlers)) {
    own().with(|handlers| {
        how(handlers);
        // SAFETY: each of these has a handler.
        unsafe { asm!("csrw sie, {}", in(reg) handlers.mask) };
    });
}

/// Has the calling hart run `handler` for a source of the [`Plic`], with a priority from 1 to 7.
///
/// The source is claimed before and completed after. In between, the handler must quiet the device,
/// or it runs again at once. [`Plic::disable`] ends this.
pub fn on_source(source: u32, priority: u32, handler: fn()) {
    cpu::without_interrupts(|| {
        let Some(place) = SOURCES.get(source as usize) else {
            panic!("the PLIC has sources 1 to {SOURCE_LAST}, not {source}");
        };
        place.store(handler as *mut (), Release);
        Plic::of_hart(Home::own().hart).enable(source, priority);
        change(|handlers| handlers.mask |= EXTERNAL_INTERRUPT);
    });
}

/// Has the calling hart run `handler` at each tick of its timer, until [`stop_ticks`].
pub fn on_tick(timer: Periodic, handler: fn(Tick)) {
    change(|handlers| {
        timer.arm();
        handlers.tick = Some((timer, handler));
        handlers.mask |= TIMER_INTERRUPT;
    });
}

/// Undoes [`on_tick`]. A handler that calls it runs only once.
pub fn stop_ticks() {
    change(|handlers| {
        handlers.tick = None;
        handlers.mask &= !TIMER_INTERRUPT;
    });
}

/// Has the calling hart run `handler` after [`harts::signal`](crate::harts::signal). Signals that
/// come before it has started count as one.
pub fn on_signal(handler: fn()) {
    change(|handlers| {
        handlers.signal = Some(handler);
        handlers.mask |= SOFTWARE_INTERRUPT;
    });
}

/// Lets the calling hart's handlers run from now on. Do not call it while holding a [`Lock`].
pub fn enable() {
    cpu::expect_handlers();
    // An earlier `await_interrupt` has left its own bits in `sie`.
    change(|_| {});
    // SAFETY: `sie` has only interrupts with a handler.
    unsafe { asm!("csrsi sstatus, {}", const cpu::SSTATUS_SIE) };
}

/// Sleeps until `done`, which it asks at first and after each of the calling hart's interrupts.
///
/// No handler runs between the question and the sleep, so what a handler sets is never overslept.
pub fn sleep_until(mut done: impl FnMut() -> bool) {
    let mut look = || {
        let done = done();
        if !done {
            cpu::sleep();
        }
        done
    };
    while !cpu::without_interrupts(&mut look) {}
}

/// A hart that starts again has no handlers.
pub(super) fn forget() {
    if own().with(|handlers| core::mem::replace(handlers, NONE).mask) & EXTERNAL_INTERRUPT != 0 {
        (1..=SOURCE_LAST).for_each(|source| Plic::of_hart(Home::own().hart).disable(source));
    }
}

/// Takes the interrupt's number. No lock is held while a handler runs, so it may name other handlers.
#[inline]
pub(super) fn dispatch(number: usize) {
    if number == EXTERNAL_INTERRUPT.ilog2() as usize {
        serve_source();
    } else {
        serve_local(1 << number);
    }
}

/// It is kept out of line, or a source would pay to save the registers that it needs.
#[inline(never)]
fn serve_local(interrupt: usize) {
    match interrupt {
        TIMER_INTERRUPT => serve_tick(),
        SOFTWARE_INTERRUPT => serve_signal(),
        _ => panic!("the interrupt {interrupt:#x} of sie has no handler"),
    }
}

#[cold]
#[inline(never)]
fn unhandled(source: u32) -> ! {
    panic!("source {source} has no handler; enable it with interrupts::on_source")
}

fn serve_tick() {
    let due = own().with(|handlers| {
        let (timer, handler) = handlers.tick.as_mut()?;
        let tick = timer.poll();
        timer.arm();
        Some((*handler, tick?))
    });
    if let Some((handler, tick)) = due {
        handler(tick);
    }
}

fn serve_signal() {
    // SAFETY: clears the interrupt. The fence has the handler see what was written before any
    // signal that this has cleared.
    unsafe { asm!("csrc sip, {}", "fence", in(reg) SOFTWARE_INTERRUPT) };
    if let Some(handler) = own().with(|handlers| handlers.signal) {
        handler();
    }
}

#[inline]
fn serve_source() {
    let plic = Plic::of_hart(Home::own().hart);
    // Another hart may have claimed it.
    let Some(source) = plic.claim() else { return };
    let handler = SOURCES[source as usize % SOURCES.len()].load(Acquire);
    // SAFETY: only `on_source` stores there.
    let Some(handler) = (unsafe { core::mem::transmute::<*mut (), Option<fn()>>(handler) }) else {
        unhandled(source)
    };
    handler();
    plic.complete(source);
}
