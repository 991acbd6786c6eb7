//! khv-transport's ring holds in every execution that loom finds under Rust's memory model, and
//! fails without any one kind of its barriers.

mod atomic;
mod driver;
mod transport;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use atomic::Barrier;
use transport::journal::Journal;
use transport::running::Running;
use transport::stats::Counters;
// The ring looks for these at the top of its crate.
use transport::{Memory, area, notifier, serve, stats};

/// Runs a ring, with or without EVENT_IDX, against the driver, and says whether all went well.
type Scenario = fn(Running, bool) -> bool;

fn always_holds(scenario: Scenario, event_idx: bool, left_out: Option<Barrier>) -> bool {
    let holds = Arc::new(AtomicBool::new(true));
    let verdict = holds.clone();
    loom::model(move || {
        atomic::reset(left_out);
        let journal = Journal::private(driver::LAYOUT.size).unwrap();
        let mut ring = Running::start(driver::LAYOUT, Memory, event_idx, journal).unwrap();
        ring.call = Some(notifier::Notifier);
        holds.fetch_and(scenario(ring, event_idx), Relaxed);
    });
    verdict.load(Relaxed)
}

fn check(needed: Barrier, scenario: Scenario) {
    for event_idx in [false, true] {
        let holds = |left_out| always_holds(scenario, event_idx, left_out);
        assert!(holds(None), "it fails; EVENT_IDX is {event_idx}");
        assert!(
            !holds(Some(needed)),
            "it holds without {needed:?}; EVENT_IDX is {event_idx}"
        );
    }
}

#[test]
fn the_ring_pops_the_head_that_was_offered() {
    check(Barrier::Acquire, |mut ring, _| {
        let driver = thread::spawn(driver::offer);
        let head = serve(&mut ring, &Counters::default());
        driver.join().unwrap();
        head.is_none_or(|head| head == driver::HEAD)
    });
}

#[test]
fn a_driver_takes_the_head_that_was_completed() {
    check(Barrier::Release, |mut ring, _| {
        driver::offer();
        let driver = thread::spawn(driver::take);
        serve(&mut ring, &Counters::default()).unwrap();
        let head = driver.join().unwrap();
        head.is_none_or(|head| head == driver::HEAD.into())
    });
}

#[test]
fn a_driver_that_asks_for_interrupts_gets_one_or_sees_the_buffer() {
    check(Barrier::Fence, |mut ring, event_idx| {
        driver::set_interrupts_wanted(event_idx, false);
        driver::offer();
        let driver = thread::spawn(move || {
            driver::set_interrupts_wanted(event_idx, true);
            driver::take()
        });
        let counters = Counters::default();
        serve(&mut ring, &counters).unwrap();
        driver.join().unwrap().is_some() || counters.interrupts.0.get() == 1
    });
}

#[test]
fn a_ring_that_starts_to_doze_is_kicked_or_sees_the_buffer() {
    check(Barrier::Fence, |mut ring, event_idx| {
        // A look at the empty ring turns kicks off.
        driver::age_available_event();
        assert_eq!(serve(&mut ring, &Counters::default()), None);
        let driver = thread::spawn(move || {
            driver::offer();
            driver::must_kick(event_idx)
        });
        ring.set_enabled(false);
        driver.join().unwrap() || serve(&mut ring, &Counters::default()).is_some()
    });
}
