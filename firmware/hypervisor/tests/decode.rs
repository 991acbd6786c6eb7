//! Instruction decoding, against encodings from GNU as and the Zcb tables.

use khv_hypervisor::decode::Access;
use khv_hypervisor::decode::Kind::{Load, LoadUnsigned, Store};

#[test]
fn integer_accesses_are_decoded() {
    for (instruction, kind, width, register) in [
        (0x0005_8503, Load, 1, 10),
        (0x0025_9f83, Load, 2, 31),
        (0x0605_a783, Load, 4, 15),
        (0x0005_c083, LoadUnsigned, 1, 1),
        (0x0005_e503, LoadUnsigned, 4, 10),
        (0x0005_8023, Store, 1, 0),
        (0x04e5_a823, Store, 4, 14),
        (0x0005_b503, Load, 8, 10),
        (0x00a5_b023, Store, 8, 10),
        (0x6188, Load, 8, 10),
        (0xe188, Store, 8, 10),
        (0x51bc, Load, 4, 15),
        (0xc9a0, Store, 4, 8),
        (0x4282, Load, 4, 5),
        (0xc07e, Store, 4, 31),
        (0x8188, LoadUnsigned, 1, 10),
        (0x8588, LoadUnsigned, 2, 10),
        (0x85c8, Load, 2, 10),
        (0x8988, Store, 1, 10),
        (0x8d88, Store, 2, 10),
    ] {
        let access = Access::decode(instruction).unwrap();
        assert_eq!(
            (access.kind, access.width, access.register),
            (kind, width, register)
        );
    }
}

#[test]
fn float_vector_and_atomic_accesses_are_not() {
    let long = [0x0005_a507, 0x0205_8007, 0x00a5_a52f];
    for instruction in long.into_iter().chain([0x2188, 0xa188, 0]) {
        assert_eq!(Access::decode(instruction), None);
    }
}

#[test]
fn only_a_signed_load_extends_the_sign() {
    let extend = |instruction| Access::decode(instruction).unwrap().extend(0x1280);
    assert_eq!(extend(0x0005_8503), -128i64 as u64);
    assert_eq!(extend(0x0005_c083), 0x80);
}
