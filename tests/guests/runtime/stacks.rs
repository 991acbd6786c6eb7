//! Stacks, their guards, and exceptions.

use core::arch::global_asm;
use core::hint::{black_box, spin_loop};
use core::mem::MaybeUninit;

use khv_guest::sbi::Error;
use khv_guest::{Lock, harts, println};

type Work = fn(usize);

static WORK: Lock<Option<(Work, usize)>> = Lock::new(None);

pub fn on_hart(hart: usize, work: Work, argument: usize) {
    if hart == 0 {
        work(argument);
    } else {
        WORK.with(|place| *place = Some((work, argument)));
        let run = |_| {
            let (work, argument) = WORK.with(Option::take).unwrap();
            work(argument);
        };
        harts::start(hart, run).unwrap();
        await_stop(hart);
    }
    println!("survived");
}

fn await_stop(hart: usize) {
    while !harts::is_stopped(hart) {
        spin_loop();
    }
}

/// Takes a little more than this many KiB of stack, in small frames.
#[inline(never)]
pub fn recurse(kibibytes: usize) {
    let mut frame = [0u8; 1024];
    black_box(&mut frame);
    if kibibytes > 1 {
        recurse(kibibytes - 1);
    }
    black_box(&mut frame);
}

/// Takes this many frames of 30 KiB, and touches only their ends. A guard of one page would miss them.
#[inline(never)]
pub fn leap(frames: usize) {
    let mut frame = MaybeUninit::<[u8; 30 << 10]>::uninit();
    // SAFETY: the byte is the frame's first.
    unsafe { frame.as_mut_ptr().cast::<u8>().write_volatile(1) };
    if frames > 1 {
        leap(frames - 1);
    }
    black_box(&mut frame);
}

/// Runs more numbers in turn than there are stacks, beside a hart whose stack must not be given away.
pub fn any_numbers() {
    static PLACES: Lock<[usize; 32]> = Lock::new([0; 32]);
    fn note(hart: usize) {
        let local = 0u8;
        PLACES.with(|places| places[hart] = black_box(&raw const local) as usize >> 12);
    }

    harts::start(1, |hart| {
        note(hart);
        loop {
            spin_loop();
        }
    })
    .unwrap();
    while PLACES.with(|places| places[1]) == 0 {}
    for hart in (2..32).chain(2..4) {
        harts::start(hart, note).unwrap();
        await_stop(hart);
        assert!(PLACES.with(|places| ![0, places[1]].contains(&places[hart])));
    }
    assert_eq!(harts::start(1, note), Err(Error::ALREADY_AVAILABLE));
    assert_eq!(harts::start(32, note), Err(Error::INVALID_PARAM));
    println!("survived");
}

global_asm!(
    r"
    .globl fill_and_fault, faulting_store
fill_and_fault:
    .irp n, 1,2,3,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    li x\n, \n
    .endr
faulting_store:
    sd zero, 8(zero)
    "
);

/// Logs an instruction's address, and faults there with N in each register xN but `tp`.
pub fn fault() {
    unsafe extern "C" {
        safe fn fill_and_fault() -> !;
        fn faulting_store();
    }
    println!("{:#x}", faulting_store as *const () as usize);
    fill_and_fault()
}
