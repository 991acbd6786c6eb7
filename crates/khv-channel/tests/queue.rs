//! The queue, over plain memory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use khv_channel::{Doorbell, Error, Members, Receiver, Region, Sender};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Default)]
struct Bell(AtomicU32);

impl Doorbell for Bell {
    fn ring(&self, _: Members) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// Room for four messages of 9 to 16 bytes.
fn memory() -> Vec<AtomicU64> {
    Vec::from_iter((0..16 + 4 * 3).map(|_| AtomicU64::new(0)))
}

#[test]
fn messages_arrive_in_order_through_a_full_queue_and_restarts_of_both_ends() {
    let (memory, bell) = (memory(), Bell::default());
    let region = Region::new(&memory, true);
    let mut next = 0u8..;
    for expected in 0..20 {
        let mut sender = Sender::new(region, &bell).unwrap();
        while sender.send(&[next.start; 11]).is_ok() {
            next.next();
        }
        assert_eq!(next.start, expected + 4);
        assert_eq!(
            Receiver::new(region).unwrap().receive(),
            Ok(Some([expected; 11]))
        );
    }
}

#[test]
fn a_read_only_receiver_writes_nothing_and_is_told_how_many_it_lost() {
    let (memory, bell) = (memory(), Bell::default());
    let mut sender = Sender::new(Region::new(&memory, true), &bell).unwrap();
    let read_only = Region::new(&memory, false);
    let mut receiver = Receiver::<[u64; 2]>::new(read_only).unwrap();
    (0..7u64).for_each(|it| sender.overwrite(&[it; 2]));
    let before = format!("{memory:?}");
    receiver.set_polling(true);
    assert_eq!(receiver.receive(), Err(Error::Lost(3)));
    (3..7).for_each(|it| assert_eq!(receiver.receive(), Ok(Some([it; 2]))));
    assert_eq!(receiver.receive(), Ok(None));
    assert_eq!(
        Receiver::new(read_only).unwrap().receive(),
        Ok(Some([3u64; 2]))
    );
    assert_eq!(format!("{memory:?}"), before);
    assert_eq!(
        Sender::<u8, _>::new(read_only, &bell).err(),
        Some(Error::ReadOnly)
    );
}

#[test]
fn a_polling_receiver_is_not_rung_and_one_of_another_type_is_told() {
    let (memory, bell) = (memory(), Bell::default());
    let region = Region::new(&memory, true);
    let mut sender = Sender::new(region, &bell).unwrap();
    let mut receiver = Receiver::<u32>::new(region).unwrap();
    for polling in [true, false] {
        receiver.set_polling(polling);
        sender.send(&1u64).unwrap();
        assert_eq!(bell.0.load(Relaxed), u32::from(!polling));
        assert_eq!(receiver.receive(), Err(Error::Mismatch));
    }
    assert_eq!(
        Receiver::<[u8; 96]>::new(region).err(),
        Some(Error::TooSmall)
    );
}

#[test]
fn a_receiver_that_is_being_overtaken_gets_whole_messages_and_counts_the_rest() {
    const COUNT: u64 = 200_000;
    let (memory, bell) = (memory(), Bell::default());
    let mut receiver = Receiver::<[u64; 2]>::new(Region::new(&memory, false)).unwrap();
    let mut sender = Sender::new(Region::new(&memory, true), &bell).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || (0..COUNT).for_each(|it| sender.overwrite(&[it, !it])));
        let mut expected = 0;
        while expected < COUNT {
            expected += match receiver.receive() {
                Ok(None) => 0,
                Err(Error::Lost(count)) => count,
                other => {
                    assert_eq!(other, Ok(Some([expected, !expected])));
                    1
                }
            };
        }
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_queue_works_again_when_a_peer_has_stopped_scribbling(
        scribbles in prop::collection::vec((0..28usize, prop_oneof![0..8u64, any::<u64>(), u64::MAX - 8..], 0..3), 0..60),
    ) {
        let (memory, bell) = (memory(), Bell::default());
        let region = Region::new(&memory, true);
        let mut sender = Sender::new(region, &bell).unwrap();
        let mut receiver = Receiver::<[u64; 2]>::new(region).unwrap();
        for (word, value, step) in scribbles {
            memory[word].store(value, Relaxed);
            match step {
                0 => _ = sender.send(&[1u64, 1]),
                1 => _ = receiver.receive(),
                _ => {}
            }
        }
        // Each side's first steps put its own words right.
        for _ in 0..3 {
            _ = sender.send(&[2, 2]);
            prop_assert!((0..8).any(|_| receiver.receive() == Ok(None)));
        }
        prop_assert_eq!(sender.send(&[3, 4]), Ok(()));
        prop_assert_eq!(receiver.receive(), Ok(Some([3, 4])));
    }
}
