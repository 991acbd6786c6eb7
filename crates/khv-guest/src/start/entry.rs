//! Each hart's first instructions. The symbols are those of `khv-guest.ld`.

use core::arch::global_asm;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use khv_abi::MAX_GUEST_HARTS;

use super::home::{Home, PAGE};
use super::stacks::{Layout, Stacks, whole_pages};
use super::{guard, interrupts, trap};
use crate::virtio::Dma;
use crate::{Lock, Machine, sbi};

/// The home page of each hart number that has a stack, or 0. It changes under the lock of `LAYOUT`.
static HOMES: [AtomicUsize; MAX_GUEST_HARTS as usize] = [const { AtomicUsize::new(0) }; _];
static LAYOUT: Lock<Option<Layout>> = Lock::new(None);
/// 0 if the stacks have no guard.
static SATP: AtomicUsize = AtomicUsize::new(0);

global_asm!(
    r#"
    .section .text.khv_start, "ax"
    .globl _start
_start:
    # A flat file does not tell the loader how much memory it takes.
    lla t0, __khv_end
    bgtu t0, a1, 6f
    # Every relocation is R_RISCV_RELATIVE, and the image is linked at 0.
    lla t0, __khv_relocations
    lla t1, __khv_relocations_end
    lla t2, _start
1:  bgeu t0, t1, 2f
    ld t3, 0(t0)
    ld t4, 16(t0)
    add t3, t3, t2
    add t4, t4, t2
    sd t4, 0(t3)
    addi t0, t0, 24
    j 1b
    # A flat file ends before this, so a second start would find what the first left here.
2:  lla t0, __khv_bss
    lla t1, __khv_bss_end
3:  bgeu t0, t1, 4f
    sd zero, 0(t0)
    addi t0, t0, 8
    j 3b
4:  lla tp, __khv_end - {page}
    lla t2, {first}
    j 5f

    .globl _start_other
_start_other:
    lla t0, {homes}
    slli t1, a0, 3
    add t0, t0, t1
    ld tp, 0(t0)
    lla t2, {other}
5:  mv sp, tp
    # sstatus.FS: the compiler may use the floating-point registers anywhere.
    li t0, 1 << 13
    csrs sstatus, t0
    jr t2

    # With no stack: logs the text with the SBI's first call, and stops as failed.
6:  lla t0, 8f
    li a7, 1
7:  lbu a0, 0(t0)
    addi t0, t0, 1
    ecall
    lbu a0, 0(t0)
    bnez a0, 7b
    li a1, 1
    li a6, 0
    li a7, 0x53525354
    ecall
8:  .asciz "the program with its stack fills its memory; give the guest more\n"
    .balign 4
    "#,
    first = sym first,
    other = sym other,
    homes = sym HOMES,
    page = const PAGE,
);

unsafe extern "C" {
    safe fn _start();
    safe fn _start_other();
    safe static __khv_data: u8;
    safe static __khv_end: u8;
}

unsafe extern "Rust" {
    safe fn khv_guest_main(machine: &Machine);
    safe static KHV_GUEST_STACKS: Stacks;
}

/// Names the `fn(&Machine)` that hart 0 runs. When it returns, the guest powers off.
///
/// A second argument gives the program other [`Stacks`] than the default.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        $crate::entry!($main, $crate::Stacks::DEFAULT);
    };
    ($main:path, $stacks:expr $(,)?) => {
        #[unsafe(no_mangle)]
        fn khv_guest_main(machine: &$crate::Machine) {
            $main(machine)
        }

        #[unsafe(no_mangle)]
        static KHV_GUEST_STACKS: $crate::Stacks = $stacks;

        // It is part of the program, so that the loader puts nothing else there.
        ::core::arch::global_asm!(
            ".pushsection .khv_stack, \"aw\", @nobits",
            ".space {}",
            ".popsection",
            const $crate::Stacks::first_extent($stacks),
        );
    };
}

fn settle(hart: usize) {
    let Stacks { first, others, .. } = KHV_GUEST_STACKS;
    Home::settle(hart, whole_pages(if hart == 0 { first } else { others }));
    trap::install();
}

extern "C" fn first(_hart: usize, tree: *const u8) -> ! {
    settle(0);
    let (start, linked_end) = (_start as *const () as usize, &raw const __khv_end as usize);
    let read = |end| {
        // SAFETY: `khv start` passes the address of the device tree.
        unsafe { Machine::from_tree(tree, start..end) }.expect("this is a KHV guest")
    };
    let layout = Layout::new(KHV_GUEST_STACKS, linked_end, read(linked_end).harts);
    let tables = layout.end()..layout.end() + guard::room(layout.end() - start);
    let machine = read(tables.end);
    // The loader does not know of the other harts' stacks.
    assert!(
        !machine.free.is_empty(),
        "the program and its stacks take {} KiB, which fills its memory; give the guest more",
        machine.image.len() >> 10
    );
    if KHV_GUEST_STACKS.guarded {
        if let Some(obstacle) = guard::obstacle(&machine) {
            crate::println!("khv-guest: the stacks have no guard, because {obstacle}");
        } else {
            let code = start..&raw const __khv_data as usize;
            // SAFETY: the tables' pages are part of the image, which has been found to fit.
            let satp = unsafe { guard::build(tables, code, layout.guards()) };
            SATP.store(satp, SeqCst);
            guard::turn_on(satp);
        }
    }
    crate::virtio::note_sources(&machine);
    HOMES[0].store(layout.first_home(), SeqCst);
    LAYOUT.with(|place| *place = Some(layout));
    // SAFETY: this is the only call, and nothing has used that memory.
    unsafe { Dma::init(&machine) };
    khv_guest_main(&machine);
    sbi::power_off()
}

extern "C" fn other(hart: usize, work: *const ()) -> ! {
    settle(hart);
    if let satp @ 1.. = SATP.load(SeqCst) {
        guard::turn_on(satp);
    }
    interrupts::forget();
    // SAFETY: `start` passed a function of this type.
    let work = unsafe { core::mem::transmute::<*const (), fn(usize)>(work) };
    work(hart);
    sbi::hart::stop()
}

/// Takes a hart, which becomes number `hart` and runs `work` with that number, on a stack of the size
/// [`Stacks::others`]. When `work` returns, the hart goes back.
pub fn start(hart: usize, work: fn(usize)) -> Result<(), sbi::Error> {
    let home = HOMES.get(hart).ok_or(sbi::Error::INVALID_PARAM)?;
    LAYOUT.with(|layout| {
        if home.load(SeqCst) == 0 {
            let vacant = layout.and_then(vacant_home);
            home.store(vacant.ok_or(sbi::Error::FAILED)?, SeqCst);
        }
        let arguments = [hart, _start_other as *const () as usize, work as usize];
        // SAFETY: the number has a stack of its own, and the firmware starts no number that runs.
        unsafe { sbi::call(sbi::HSM, 0, &arguments) }.map(drop)
    })
}

/// A program may use any numbers, and there are only as many stacks as harts. So a new number gets a
/// stack that none has had, or else that of one which has stopped.
fn vacant_home(layout: Layout) -> Option<usize> {
    let is_new = |&home: &usize| HOMES.iter().all(|taken| taken.load(SeqCst) != home);
    layout.other_homes().find(is_new).or_else(|| {
        let has_left = |&hart: &usize| HOMES[hart].load(SeqCst) != 0 && sbi::hart::is_stopped(hart);
        Some(HOMES[(1..HOMES.len()).find(has_left)?].swap(0, SeqCst))
    })
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    crate::cpu::without_interrupts(|| {
        crate::println!("{info}");
        sbi::crash()
    })
}
