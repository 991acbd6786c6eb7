//! A slot's device as a virtio-pci function.

use std::sync::atomic::Ordering::SeqCst;

use khv_abi::pages::{MESSAGE_MASKED, MESSAGE_PENDING, SLOT_PCI, SLOT_PCI_CONFIG};
use khv_rig::DEADLINE;

use super::common::{Echo, FEATURES};
use super::firmware::{BARS, Daemon, FILES, Guest};
use super::serve;
use crate::Signal;

const CONFIG: u16 = SLOT_PCI_CONFIG as u16;
const COMMAND: u16 = CONFIG + 4;
const MESSAGE_CONTROL: u16 = CONFIG + 0x42;
const TABLE: u16 = 0x800;

/// A guest whose queue 1 runs, and has vector 4.
fn booted() -> (Guest, Daemon) {
    let mut guest = Guest::new();
    guest.messages = Some((0..33).map(|_| Signal::new().unwrap()).collect());
    let daemon = serve(&mut guest, Echo::new());
    let layout = guest.rings[1].layout();
    let mut writes = vec![(COMMAND, 2, 6), (0x14, 1, 3)];
    for half in 0..2 {
        writes.extend([(0x08, 4, half), (0x0c, 4, (FEATURES >> (32 * half)) as u32)]);
    }
    writes.extend([
        (0x14, 1, 11),
        (0x16, 2, 1),
        (0x18, 2, layout.size.into()),
        (0x1a, 2, 4),
    ]);
    for (at, address) in [
        (0x20, layout.descriptors),
        (0x28, layout.available),
        (0x30, layout.used),
    ] {
        writes.extend([(at, 4, address as u32), (at + 4, 4, (address >> 32) as u32)]);
    }
    for (offset, width, value) in writes.into_iter().chain([(0x1c, 2, 1), (0x14, 1, 15)]) {
        guest.access(offset, width, Some(value));
    }
    (guest, daemon)
}

fn aim(guest: &Guest, address: u64, identity: u32) {
    let words = [address as u32, (address >> 32) as u32, identity, 0];
    (0..)
        .zip(words)
        .for_each(|(at, word)| guest.write(TABLE + 4 * 16 + 4 * at, word));
    guest.access(MESSAGE_CONTROL, 2, Some(0x8000));
}

fn message(guest: &Guest) -> u32 {
    guest.page().messages[1].load(SeqCst)
}

#[track_caller]
fn take_message(guest: &Guest) {
    let signal = &guest.messages.as_ref().unwrap()[1];
    assert!(signal.wait(Some(DEADLINE)) && signal.take());
}

#[test]
fn the_capabilities_lead_to_every_part_and_one_is_a_way_into_the_bar() {
    let (guest, _daemon) = booted();
    assert_eq!(guest.page().kind.load(SeqCst), SLOT_PCI);
    let next = |at: &u16| Some((guest.read(CONFIG + at) >> 8 & 0xff) as u16).filter(|&it| it != 0);
    let list = Vec::from_iter(std::iter::successors(
        Some(guest.read(CONFIG + 0x34) as u16),
        next,
    ));
    let kinds = list
        .iter()
        .map(|at| guest.read(CONFIG + at))
        .map(|it| (it & 0xff, it >> 24));
    assert_eq!(
        Vec::from_iter(kinds),
        [(0x11, 0), (9, 1), (9, 2), (9, 3), (9, 4), (9, 5)]
    );

    let last = CONFIG + list[5];
    guest.write(last + 8, 0x14);
    guest.write(last + 12, 1);
    assert_eq!(guest.read(last + 16), 15);
}

#[test]
fn the_bar_shows_its_size_and_decodes_only_among_the_pages_for_bars() {
    let (guest, _daemon) = booted();
    let page = || guest.page().bar.load(SeqCst);
    assert_eq!((guest.read(CONFIG + 0x10), page()), (BARS as u32 | 4, 1));
    guest.write(CONFIG + 0x10, u32::MAX);
    assert_eq!((guest.read(CONFIG + 0x10), page()), (0xffff_f004, 0));
    for (offset, number) in [(0xf000, 16), (0x1_0000, 0), (0x2000, 3)] {
        guest.write(CONFIG + 0x10, BARS as u32 + offset);
        assert_eq!(page(), number);
    }
    guest.access(COMMAND, 2, Some(4));
    assert_eq!(page(), 0);
}

#[test]
fn a_message_goes_only_to_a_file_of_the_guests_and_a_successor_keeps_its_aim() {
    let (mut guest, daemon) = booted();
    assert_eq!(message(&guest), 0);
    for (address, identity) in [
        (FILES[0] + 0x1000, 7),
        (FILES[1] | 1 << 32, 7),
        (FILES[1], 0x1007),
    ] {
        aim(&guest, address, identity);
        assert!(message(&guest) >> 16 > 32, "{address:#x}");
    }
    aim(&guest, FILES[1], 7);
    daemon.stop();
    let _daemon = serve(&mut guest, Echo::new());
    assert_eq!(guest.access(0x1a, 2, None), 4);
    assert_eq!(message(&guest), 2 << 16 | 7);
    guest.send(1, b"hello");
    take_message(&guest);
}

#[test]
fn a_message_that_was_due_while_it_was_masked_is_pending_and_then_sent() {
    let (guest, _daemon) = booted();
    aim(&guest, FILES[0], 7);
    for (offset, width, on, off) in [
        (TABLE + 4 * 16 + 12, 4, 1, 0),
        (MESSAGE_CONTROL, 2, 0xc000, 0x8000),
    ] {
        guest.access(offset, width, Some(on));
        guest.messages.as_ref().unwrap()[1].take();
        assert_eq!(
            guest.page().messages[1].fetch_or(MESSAGE_PENDING, SeqCst),
            MESSAGE_MASKED
        );
        assert_eq!(guest.read(0xc00), 1 << 4);
        guest.access(offset, width, Some(off));
        take_message(&guest);
        assert_eq!((guest.read(0xc00), message(&guest)), (0, 1 << 16 | 7));
    }
}

#[test]
fn a_reset_forgets_the_vectors_and_the_guests_end_forgets_the_function() {
    let (guest, _daemon) = booted();
    aim(&guest, FILES[0], 7);
    // So does the end of bus mastering.
    guest.access(COMMAND, 2, Some(2));
    assert_eq!(
        [guest.access(0x14, 1, None), guest.access(0x1a, 2, None)],
        [0, 0xffff]
    );
    assert_eq!(guest.read(TABLE + 4 * 16 + 8), 7);
    guest.ask_for_reset();
    guest.wait_for_reset();
    assert_eq!(guest.read(TABLE + 4 * 16 + 8), 7);
    guest.page().stops.fetch_add(1, SeqCst);
    guest.ask_for_reset();
    guest.wait_for_reset();
    assert_eq!(
        [
            guest.read(TABLE + 4 * 16 + 12),
            guest.access(COMMAND, 2, None)
        ],
        [1, 0]
    );
    assert_eq!((guest.page().bar.load(SeqCst), message(&guest)), (0, 0));
}
