//! A VMM's balloon: it frees the pages that the guest gives up and no other, whatever it is told.

#![no_main]

use std::sync::Arc;
use std::time::Duration;

use arbitrary::Arbitrary;
use khv_balloon::{Balloon, Goal, Settings};
use khv_fuzz::{Cuts, Driver, GuestMemory, Length, Number};
use khv_transport::Device;

const PAGE: u64 = 4096;
const INFLATE: u16 = 0;
const DEFLATE: u16 = 1;
const STATS: u16 = 2;
const F_STATS_VQ: u64 = 2;

#[derive(Arbitrary, Debug)]
enum Page {
    /// Counted down from a little past the end of memory.
    Near(u8),
    Any(Number),
}

impl Page {
    /// Never one of the driver's own.
    fn number(&self) -> u32 {
        let number = match self {
            Self::Near(back) => GuestMemory::END / PAGE + 2 - u64::from(back % 11),
            Self::Any(number) => number.get(),
        } as u32;
        let taken = GuestMemory::BASE..Driver::BUFFERS_END;
        number * u32::from(!taken.contains(&(u64::from(number) * PAGE)))
    }
}

#[derive(Arbitrary, Debug)]
enum Step {
    /// Whether to inflate, the pages, and how many stray bytes follow.
    Move(bool, Vec<Page>, u8, Cuts),
    Statistics(Vec<(u8, Number)>, u8, Cuts),
    Report(bool, Length, Cuts),
    Configure(u8, Number),
    SetGoal(Option<Number>),
    Restart(u8),
    Succeed,
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Step>)| {
    let mut settings = Settings::default();
    settings.stats_interval = Some(Duration::from_nanos(1));
    let balloon = Balloon::new(Some(1 << 30), settings).unwrap();
    let mut driver = Driver::new(Arc::new(balloon.clone()), input.0.into());
    let spare = Driver::BUFFERS_END..GuestMemory::END;
    let ones = vec![1; (spare.end - spare.start) as usize];
    driver.memory.write(spare.start, &ones);

    for step in input.1.into_iter().take(64) {
        let padded = |mut bytes: Vec<u8>, stray: u8| {
            bytes.resize(bytes.len() + usize::from(stray % 4), 0xff);
            bytes
        };
        match step {
            Step::Move(inflate, pages, stray, cuts) => {
                let bytes = pages.iter().flat_map(|page| page.number().to_le_bytes());
                let queue = if inflate { INFLATE } else { DEFLATE };
                driver.add(queue, &padded(bytes.collect(), stray), 0, cuts);
            }
            Step::Statistics(values, stray, cuts) if driver.features & F_STATS_VQ != 0 => {
                let entry = |(tag, value): &(u8, Number)| {
                    [&[tag % 20, 0][..], &value.get().to_le_bytes()].concat()
                };
                let bytes = values.iter().flat_map(entry).collect();
                driver.add(STATS, &padded(bytes, stray), 0, cuts);
            }
            Step::Statistics(..) => {}
            Step::Report(last, len, cuts) => {
                driver.add(3 + u16::from(last), &[], len.get(), cuts);
            }
            Step::Configure(offset, value) => {
                balloon.write_config((offset % 16).into(), &value.get().to_le_bytes()[..4]);
            }
            Step::SetGoal(size) => {
                let _ = balloon.set_goal(size.map_or(Goal::Auto, |size| Goal::Size(size.get())));
            }
            Step::Restart(queue) => driver.restart(queue.into()),
            Step::Succeed => driver.succeed(),
        }
        for used in driver.run().iter().filter(|used| used.queue == INFLATE) {
            let pages = used.request.as_chunks().0.iter();
            let pages = pages.map(|&bytes| u64::from(u32::from_le_bytes(bytes)) * PAGE);
            for address in pages.filter(|address| spare.contains(address)) {
                driver.memory.expect(address, &[0; PAGE as usize]);
            }
        }
        assert_eq!(driver.in_flight(INFLATE) + driver.in_flight(DEFLATE), 0);
        let status = balloon.status().unwrap();
        assert!(status.target <= status.maximum && status.ignored.is_multiple_of(PAGE));
    }
});
