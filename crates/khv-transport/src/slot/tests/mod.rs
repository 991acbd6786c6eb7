//! A slot's registers, resets and succession, against a stand-in for the firmware.

#[path = "../../../tests/common/mod.rs"]
mod common;
mod firmware;
mod forward;
mod pci;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use khv_rig::{feature, wait_until};

use self::common::lines::Lines;
use self::common::{Echo, FEATURES, SLOW};
use self::firmware::{Daemon, Guest, RUNNING, STATUS};
use super::Registers;
use crate::{Activation, Device, Ended, Handler, History, Options};

fn serve(guest: &mut Guest, device: Arc<dyn Device>) -> Daemon {
    guest.attach(|slot, stop| slot.serve(device, &Options::default(), stop))
}

fn booted() -> (Guest, Arc<Echo>, Daemon) {
    let (mut guest, device) = (Guest::new(), Echo::new());
    let daemon = serve(&mut guest, device.clone());
    guest.boot(FEATURES | 1);
    (guest, device, daemon)
}

#[test]
fn the_registers_describe_the_device() {
    let (guest, _device, _daemon) = booted();
    assert_eq!(
        [0, 4, 8].map(|offset| guest.read(offset)),
        [0x7472_6976, 2, 42]
    );
    let select = |register, value, result| {
        guest.write(register, value);
        guest.read(result)
    };
    assert_eq!(
        [0, 1, 2].map(|half| select(0x14, half, 0x10)),
        [0x3000_0003, 1, 0]
    );
    assert_eq!(
        [1, 2, 0x1_0000].map(|queue| select(0x30, queue, 0x34)),
        [256, 0, 0]
    );
    assert_eq!(
        [1, 2, 4].map(|width| guest.access(0x104, width, None)),
        [5, 0x605, 0x0807_0605]
    );
    assert_eq!([guest.read(0xb0), guest.read(0xffc)], [u32::MAX, 0]);
    let page = guest.page();
    assert_eq!(
        (page.kind.load(SeqCst), page.device_id.load(SeqCst)),
        (1, 42)
    );
}

#[test]
fn features_that_were_not_offered_and_legacy_drivers_are_refused_with_the_reason() {
    let (mut guest, device, lines) = (Guest::new(), Echo::new(), Lines::default());
    let (served, log) = (device.clone(), lines.clone());
    let _daemon = guest.attach(|slot, stop| {
        tracing::subscriber::with_default(log, || slot.serve(served, &Options::default(), stop))
    });
    guest.boot(FEATURES | 1);
    assert!(!guest.negotiate(FEATURES | 4));
    guest.write(STATUS, RUNNING);
    assert_eq!((guest.read(STATUS), device.handlers().len()), (3, 2));
    guest.write(STATUS, 7);
    let log = lines.0.lock().unwrap().concat();
    for reason in ["features 0x4", "legacy"] {
        assert!(log.contains(reason), "{log}");
    }
}

#[test]
fn a_legacy_driver_is_served_where_the_guest_has_that_trait_also_by_a_successor() {
    let mut guest = Guest::new();
    guest.legacy = true;
    let daemon = serve(&mut guest, Echo::new());
    assert_eq!(guest.read(4), 1);
    // Its features are cut down to those that are offered, and it never sets FEATURES_OK.
    for (register, value) in [(0x28, 16), (STATUS, 3), (0x20, FEATURES as u32 | 4)] {
        guest.write(register, value);
    }
    for (queue, ring) in (0..).zip(&guest.rings) {
        let layout = ring.layout();
        let page = (layout.descriptors / 16) as u32;
        guest.write(0x30, queue);
        guest.write(0x38, layout.size.into());
        guest.write(0x3c, 1 << layout.used.trailing_zeros());
        guest.write(0x40, page);
        assert_eq!(guest.read(0x40), page);
    }
    // It may use its queues before DRIVER_OK, and write its features again.
    guest.assert_works();
    guest.write(0x20, FEATURES as u32 | 1);
    guest.write(STATUS, 7);
    guest.assert_works();
    daemon.stop();
    let _successor = serve(&mut guest, Echo::new());
    guest.assert_works();
}

#[test]
fn a_driver_that_knows_only_the_first_word_of_features_is_served() {
    let (mut guest, device) = (Guest::new(), Echo::new());
    let served = device.clone();
    let _daemon = guest.attach(|slot, stop| slot.serve(served, &Options::default(), stop));
    let features = FEATURES & !feature::VERSION_1;
    guest.boot(features);
    guest.assert_works();
    assert_eq!(device.handlers()[0].0, features);
}

#[test]
fn a_reset_with_io_in_flight_leaves_no_late_completion_twice() {
    let (mut guest, device, _daemon) = booted();
    for _ in 0..2 {
        guest.send(0, &[SLOW]);
        device.wait_until_held(1);
        guest.write(STATUS, 0);
        assert_eq!(device.shared.held.load(SeqCst), 0);
        assert_eq!([guest.read(STATUS), guest.read(0x44)], [0, 0]);
        guest.boot(FEATURES);
        guest.assert_works();
        assert_eq!(guest.rings[0].used_index(), 1);
    }
}

#[test]
fn a_synchronous_access_is_answered_after_every_earlier_notify() {
    let (mut guest, _device, _daemon) = booted();
    for round in 1..=200 {
        guest.send(1, b"x");
        guest.read(STATUS);
        assert_eq!(guest.rings[1].used_index(), round);
        guest.receive(1);
    }
}

#[test]
fn a_notify_from_before_its_queue_ran_neither_is_lost_nor_silences_the_doorbell() {
    let mut guest = Guest::new();
    let _daemon = serve(&mut guest, Echo::new());
    guest.negotiate(FEATURES);
    guest.set_up_queue(0);
    guest.send(0, b"early");
    (0..100).for_each(|_| guest.notify(0));
    assert_eq!(guest.doorbells, 1);
    guest.write(STATUS, RUNNING);
    assert_eq!(guest.receive(0), 5);
    wait_until("the FIFO to empty", || guest.page().fifo.load(SeqCst) == 0);

    guest.set_up_queue(1);
    guest.assert_works();
}

#[test]
fn a_successor_completes_what_was_in_flight_and_knows_what_was_written() {
    let (mut guest, device, daemon) = booted();
    device.shared.forgetful.store(true, SeqCst);
    guest.access(0x101, 1, Some(9));
    guest.send(0, &[SLOW]);
    guest.assert_works();
    daemon.stop();
    guest.send(0, b"new");

    let successor = Echo::new();
    successor.shared.hurry.store(true, SeqCst);
    let _daemon = serve(&mut guest, successor.clone());
    assert_eq!([guest.receive(0), guest.receive(0)], [1, 3]);
    assert_eq!(
        (guest.read(STATUS), guest.read(0x100)),
        (RUNNING, 0x0403_0901)
    );
    assert_eq!(
        (guest.rings[0].used_index(), successor.handlers()),
        (3, vec![(FEATURES | 1, true); 2])
    );
}

#[test]
fn a_successor_knows_what_was_written_before_the_driver_set_any_status() {
    let mut guest = Guest::new();
    let daemon = serve(&mut guest, Echo::new());
    guest.access(0x101, 1, Some(9));
    daemon.stop();
    let _daemon = serve(&mut guest, Echo::new());
    assert_eq!(guest.read(0x100), 0x0403_0901);
}

#[test]
fn a_successor_that_offers_less_is_refused_and_changes_nothing() {
    struct Lesser(u32, u64, u16);
    impl Device for Lesser {
        fn id(&self) -> u32 {
            self.0
        }
        fn features(&self) -> u64 {
            self.1
        }
        fn queue_count(&self) -> u16 {
            self.2
        }
        fn handler(&self, _: &Activation) -> io::Result<Box<dyn Handler>> {
            unreachable!("it never runs")
        }
    }
    let (mut guest, _device, daemon) = booted();
    daemon.stop();
    for (device, reason) in [
        (Lesser(2, 1, 2), "as virtio device 42, not 2"),
        (
            Lesser(42, 2, 2),
            "with feature bits [0], which are not offered now",
        ),
        (Lesser(42, 1, 1), "with 2 queues, and now it has 1"),
        (Lesser(42, 1, 33), "a slot carries at most 32"),
    ] {
        let error = serve(&mut guest, Arc::new(device)).wait().unwrap_err();
        assert!(error.contains(reason), "{error}");
    }
    let daemon = serve(&mut guest, Echo::new());
    guest.assert_works();

    daemon.stop();
    guest.ask_for_reset();
    let _daemon = serve(&mut guest, Arc::new(Lesser(2, 0, 1)));
    guest.wait_for_reset();
    assert_eq!([guest.read(8), guest.read(STATUS)], [2, 0]);
}

#[test]
fn a_change_of_configuration_interrupts_also_if_no_daemon_ran_then() {
    let (mut guest, device, daemon) = booted();
    let generation = guest.read(0xfc);
    device.config.lock().unwrap()[0] = 99;
    assert_ne!(guest.read(0xfc), generation);
    device.changed.raise();
    guest.take_config_interrupt();

    daemon.stop();
    let _daemon = serve(&mut guest, Echo::new());
    guest.take_config_interrupt();
}

#[test]
fn a_malformed_or_misplaced_ring_asks_for_a_reset() {
    let (mut guest, _device, _daemon) = booted();
    guest.rings[0].set_available_index(1000);
    guest.notify(0);
    guest.take_config_interrupt();
    assert_eq!(guest.read(STATUS), RUNNING | 64);

    guest.negotiate(FEATURES);
    guest.write(0x44, 1);
    guest.write(STATUS, RUNNING);
    assert_eq!(guest.read(STATUS), RUNNING | 64);
    guest.boot(FEATURES);
    guest.assert_works();
}

#[test]
fn any_accesses_leave_a_device_that_works_after_a_reset() {
    let (mut guest, _device, _daemon) = booted();
    let mut seed = 1u64;
    let mut random = |below: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % below
    };
    for _ in 0..1000 {
        let value = [None, Some(0), Some(1), Some(15), Some(32), Some(u32::MAX)][random(6)];
        guest.access(4 * random(0x44) as u16, [4, 4, 4, 2, 1][random(5)], value);
    }
    guest.boot(FEATURES);
    guest.assert_works();
}

#[test]
fn a_guest_that_stops_is_drained_and_one_that_is_destroyed_ends_the_daemon() {
    let (mut guest, device, daemon) = booted();
    guest.send(0, &[SLOW]);
    device.wait_until_held(1);
    guest.ask_for_reset();
    guest.wait_for_reset();
    assert_eq!(
        (device.shared.held.load(SeqCst), guest.read(STATUS)),
        (0, 0)
    );
    guest.files.clear();
    assert_eq!(daemon.wait(), Ok(Ended::Disconnected));
}

#[test]
fn what_a_guest_made_available_before_it_stopped_is_served_even_as_the_daemon_ends() {
    let (mut guest, _device, daemon) = booted();
    guest.assert_works();
    wait_until("the worker to sleep", || guest.rings[0].wants_kick());
    guest.rings[0].add(&common::request(&guest.memory, b"bye"));
    guest.rings[0].publish();
    guest.page().resets.fetch_add(1, SeqCst);
    daemon.stop();
    assert_eq!(guest.rings[0].used_index(), 2);
}

#[test]
fn registers_answer_while_a_handler_waits_for_its_storage_and_a_reset_asks_for_more_time() {
    let (mut guest, device, _daemon) = booted();
    let gate = device.shared.gate.lock().unwrap();
    guest.send(0, b"slow");
    for _ in 0..20 {
        assert_eq!(guest.read(0x100), 0x0403_0201);
    }
    std::thread::scope(|scope| {
        scope.spawn(|| guest.write(STATUS, 0));
        wait_until("the write to be taken up", || {
            guest.page().reply.load(SeqCst) & khv_abi::pages::ACCESS_TAKEN != 0
        });
        drop(gate);
    });
    assert_eq!(guest.rings[0].used_index(), 1);
}

#[test]
fn notes_outlive_a_reset_and_the_daemon_and_can_refuse_the_guest() {
    let (mut guest, device, daemon) = booted();
    let (notes, history) = device.last_recall();
    assert!(history == History::Fresh && notes.set("refuse", "it is another disk"));
    guest.boot(FEATURES);
    daemon.stop();

    let successor = Echo::new();
    let refusal = serve(&mut guest, successor.clone()).wait();
    assert_eq!(refusal, Err("it is another disk".into()));
    assert_eq!(successor.last_recall().1, History::Running);
    notes.remove("refuse");
    let _daemon = serve(&mut guest, successor);
    guest.assert_works();
}

#[test]
fn a_register_device_sees_each_access_and_keeps_its_keepsake() {
    struct Scratch(super::Keepsake);
    impl Registers for Scratch {
        fn read(&mut self, offset: u16, _: u8) -> u32 {
            self.0[usize::from(offset)].load(SeqCst) as u32
        }
        fn write(&mut self, offset: u16, _: u8, value: u32) {
            self.0[usize::from(offset)].store(value.into(), SeqCst);
        }
    }
    let mut guest = Guest::new();
    for count in 0..2 {
        let _daemon = guest.attach(|slot, stop| {
            let mut scratch = Scratch(slot.keepsake());
            slot.serve_uart(&mut scratch, stop)
        });
        assert_eq!(guest.access(31, 1, None), count);
        guest.access(31, 1, Some(count + 1));
    }
    assert_eq!(guest.page().kind.load(SeqCst), khv_abi::pages::SLOT_UART);
}
