//! What `khv gdb` reads of a guest: its page tables, and the instruction that is to be stepped.

#![no_main]

use std::cell::Cell;

use khv::guest::debugger::step::next_address;
use khv::guest::debugger::walk::translate;

libfuzzer_sys::fuzz_target!(|input: (u64, u64, [u64; 32], u32)| {
    let (satp, address, words, instruction) = input;
    let reads = Cell::new(0);
    let read = |at: u64| {
        assert!(at.is_multiple_of(8));
        reads.set(reads.get() + 1);
        Some(words[(at / 8 % 32) as usize])
    };
    if let Some(physical) = translate(satp, address, read) {
        assert_eq!(physical % 4096, address % 4096);
    }
    assert!(reads.get() <= 5);

    // From an aligned instruction, every step leads to an aligned one.
    let mut registers = words;
    registers[0] &= !1;
    assert!(next_address(instruction, &registers, address & !1).is_multiple_of(2));
});
