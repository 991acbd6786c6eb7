//! The entropy device: each request completes, in order, with as many bytes as it may have.

#![no_main]

use std::sync::Arc;

use arbitrary::Arbitrary;
use khv_fuzz::{Cuts, Driver, Length};
use khv_rng::{LARGEST_REQUEST, Rng};

#[derive(Arbitrary, Debug)]
enum Step {
    Request(Length, Length, Cuts),
    Run,
    SetRate(u16),
    Restart,
    Succeed,
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let rng = Rng::new(0);
    let mut driver = Driver::new(Arc::new(rng.clone()), 0);
    // A restart ends the wait for a limit that is gone.
    let finish = [Step::SetRate(0), Step::Restart, Step::Run];
    for step in steps.into_iter().take(64).chain(finish) {
        match step {
            Step::Request(sent, room, cuts) => _ = driver.add(0, &sent.bytes(), room.get(), cuts),
            Step::Run => {
                for used in driver.run() {
                    let most = used.reply.len().min(LARGEST_REQUEST);
                    assert!(used.len == most || (rng.rate() != 0 && (1..most).contains(&used.len)));
                    let (random, rest) = used.reply.split_at(used.len);
                    assert!(random.len() < 16 || random[random.len() - 16..] != [0; 16]);
                    assert!(rest == vec![0; rest.len()]);
                }
            }
            Step::SetRate(rate) => rng.set_rate(rate.into()),
            Step::Restart => driver.restart(0),
            Step::Succeed => driver.succeed(),
        }
    }
    assert_eq!(driver.in_flight(0), 0);
});
