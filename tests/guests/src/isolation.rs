//! Reaching for what is not the guest's.

use khv_abi::sbi::{SBI_FEATURES, SBI_IO_READ, SBI_OWN_DIGEST, SBI_PROBE};
use khv_abi::{
    FEATURE_CALL_COUNT, FEATURE_CHANNELS, FEATURE_DEBUGGING, FEATURE_IMSIC, FEATURE_LAYOUT,
    FEATURE_PCI, FEATURE_TRAITS, FEATURE_WATCHDOG, FEATURE_WIDE_PLIC,
};

use crate::attempt::{execute, load, store};
use crate::sbi::{self, call};
use crate::start::Machine;

/// Reports how a read, a write and a jump fail. It goes no further than the first that does not.
pub fn touch(address: usize) {
    let read = load(address).expect_err("the read succeeded");
    let write = store(address, 0).expect_err("the write succeeded");
    let run = execute(address).expect_err("the jump returned");
    say!("touch {address:#x}: causes {read} {write} {run}");
    let logged = call(sbi::CONSOLE, 0, &[4, address]);
    assert!(logged.0 != 0, "the firmware logged that memory");
    let typed = call(sbi::CONSOLE, 1, &[4, address]);
    assert!(typed.0 != 0, "the firmware would put keys there");
    let started = call(sbi::HSM, 0, &[1, address]);
    assert_eq!(started.0, -5, "a hart may start there");
    for legacy in (4..=7).filter(|_| address != 0) {
        assert_eq!(
            call(legacy, 0, &[address]).0,
            -5,
            "the firmware read a mask there"
        );
    }
}

/// Extensions in the SBI specification, 3.0, and the start of each reserved range.
const OTHER_EXTENSIONS: [usize; 13] = [
    0x5355_5350, // system suspend
    0x4350_5043, // CPPC
    0x4e41_434c, // nested acceleration
    0x53_5441,   // steal time
    0x53_5345,   // software events
    0x4657_4654, // firmware features
    0x4442_5452, // debug triggers
    0x4d50_5859, // message proxy
    0x0800_0000,
    0x0900_0000,
    0x0a00_0000,
    sbi::KHV + 1,
    sbi::HSM | 1 << 32,
];

/// Asserts that all outside the allow-list is refused, and reports what a probe finds.
pub fn calls(machine: &Machine) {
    let own = machine.image.end;
    let mut refused = 0;
    let mut refuse = |extension: usize, function: usize, arguments: &[usize]| {
        let (error, _) = call(extension, function, arguments);
        assert!(error < 0, "{extension:#x}/{function:#x} was allowed");
        refused += 1;
    };

    for extension in (9..0x10).chain(OTHER_EXTENSIONS) {
        assert_eq!(call(sbi::BASE, 3, &[extension]), (0, 0));
        (0..16).for_each(|function| refuse(extension, function, &[]));
    }
    // The root's calls, on this guest and on another.
    for function in SBI_FEATURES as usize + 1..SBI_IO_READ as usize {
        (1..=2).for_each(|guest| refuse(sbi::KHV, function, &[guest, 1, 1]));
    }
    // Functions of allowed extensions that write memory, or are not defined.
    for function in 5..16 {
        refuse(sbi::PMU, function, &[own, 0, 1]);
    }
    refuse(sbi::PMU, 2, &[usize::MAX, 2, 1]);
    refuse(sbi::HSM, 3, &[0x8000_0000, own]);
    // Ranges that wrap, or run past the end.
    refuse(sbi::CONSOLE, 0, &[usize::MAX, own]);
    refuse(sbi::CONSOLE, 0, &[2, machine.memory.end - 1]);
    refuse(sbi::CONSOLE, 0, &[1, own, 1]);
    say!("refused {refused} calls");

    // A guest can tell a function that is not for it from one that this firmware lacks.
    assert_eq!(call(sbi::KHV, SBI_PROBE as usize, &[]).0, -4);
    assert_eq!(call(sbi::KHV, SBI_OWN_DIGEST as usize + 1, &[]).0, -2);
    let features = FEATURE_CALL_COUNT | FEATURE_LAYOUT | FEATURE_TRAITS | FEATURE_WIDE_PLIC;
    let features = features | FEATURE_CHANNELS | FEATURE_DEBUGGING | FEATURE_WATCHDOG;
    let features = (features | FEATURE_IMSIC | FEATURE_PCI) as usize;
    assert_eq!(call(sbi::KHV, SBI_FEATURES as usize, &[]), (0, features));

    use sbi::{BASE, CONSOLE, HSM, IPI, KHV, PMU, RESET, RFENCE, TIME};
    for extension in [BASE, TIME, IPI, RFENCE, HSM, RESET, CONSOLE, PMU, KHV] {
        assert_eq!(call(BASE, 3, &[extension]), (0, 1));
    }
}
