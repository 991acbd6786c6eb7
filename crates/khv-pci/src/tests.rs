use khv_transport::slot::Registers;

use crate::Function;
use crate::mock::{Mock, no_changes};

const AT: u16 = khv_abi::pages::SLOT_PCI_CONFIG as u16;

#[test]
fn a_bar_shows_its_size_and_then_returns_to_its_place() {
    let function = Mock::default();
    let mut config = function.shown(&no_changes());
    for (offset, size, place) in [
        (0x10, 0xffff_c00c, 0x400c),
        (0x14, 0xffff_ffff, 4),
        (0x18, 0, 0),
        (0x1c, 0xfffe_0000, 0x4002_0000),
        (0x30, 0, 0),
    ] {
        config.write(AT + offset, 4, u32::MAX);
        assert_eq!(config.read(AT + offset, 4), size);
        config.write(AT + offset, 4, 0x8000_0000);
        assert_eq!(config.read(AT + offset, 4), place);
    }
    function.assert_unharmed();
}

#[test]
fn a_driver_reads_back_what_the_function_never_got_also_from_a_successor() {
    let (function, changes) = (Mock::default(), no_changes());
    let writes = [
        (0x04, 0x0001, 0x0001),
        (0x44, 3, 0xb),
        (0x88, 0x50a0, 0x50a0),
    ];
    for (offset, value, _) in writes {
        function.shown(&changes).write(AT + offset, 2, value);
    }
    for (offset, _, read) in writes {
        assert_eq!(function.shown(&changes).read(AT + offset, 2), read);
    }
    assert_eq!(function.read(4), 0x0010_0002);
    assert_eq!(function.shown(&changes).read(AT + 0x0e, 1), 0);
    function.assert_unharmed();
}

#[test]
fn messages_are_the_guests_to_set_up_and_are_off_once_it_has_stopped() {
    let function = Mock::default();
    let mut config = function.shown(&no_changes());
    config.write(AT + 0x54, 4, 0x2800_1000);
    config.write(AT + 0x5c, 2, 7);
    config.write(AT + 0x52, 2, 1);
    config.write(AT + 0x72, 2, 0x8000);
    let read = || [0x50, 0x54, 0x5c, 0x70].map(|it| function.read(it));
    assert_eq!(read(), [0x0181_7005, 0x2800_1000, 7, 0x8040_8011]);
    config.reset();
    assert_eq!(read(), [0x0180_7005, 0x2800_1000, 7, 0x0040_8011]);
}

#[test]
fn a_function_level_reset_resets_the_function_and_forgets_what_was_kept() {
    let function = Mock::default();
    let mut config = function.shown(&no_changes());
    config.write(AT + 0x88, 2, 0x0020);
    assert_eq!(function.0.borrow().1, 0);
    config.write(AT + 0x88, 2, 0x8020);
    assert_eq!(
        (function.0.borrow().1, config.read(AT + 0x88, 2)),
        (1, 0x2810)
    );
}

#[test]
fn no_write_changes_a_bit_that_is_not_the_guests() {
    let (function, mut random) = (Mock::default(), fastrand::Rng::with_seed(1));
    let mut config = function.shown(&no_changes());
    for _ in 0..20_000 {
        let value = [random.u32(..), 0, u32::MAX][random.usize(..3)];
        config.write(random.u16(AT - 8..AT + 264), random.u8(..6), value);
        function.assert_unharmed();
    }
}
