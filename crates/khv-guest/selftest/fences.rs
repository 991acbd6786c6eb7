//! Looking for what is not the guest's own.

use core::arch::asm;

use khv_guest::{Machine, println};

fn can_load(address: usize) -> bool {
    let loaded: usize;
    // SAFETY: a fault lands on the label, and the trap vector is put back.
    unsafe {
        asm!(
            "lla {vector}, 2f", "csrrw {vector}, stvec, {vector}",
            "li {loaded}, 0", "lw {address}, ({address})", "li {loaded}, 1",
            ".balign 4", "2: csrw stvec, {vector}",
            vector = out(reg) _, loaded = out(reg) loaded, address = inout(reg) address => _,
        );
    }
    loaded != 0
}

/// The initrd holds pairs of a fence's number and an address. This logs the first address of each
/// fence that is open, and leaves its others alone: a stray load can hang a bus.
pub fn try_list(machine: &Machine) {
    const POOL: usize = 2;

    let (own, list) = (
        &machine.memory,
        machine.initrd.clone().expect("there is a list"),
    );
    assert!(
        can_load(own.start) && can_load(own.end - 4),
        "its own memory is closed"
    );
    // SAFETY: the loader has put the list there, at a page's start.
    let list =
        unsafe { core::slice::from_raw_parts(list.start as *const [usize; 2], list.len() / 16) };
    let mut open = 0;
    for &[fence, address] in list.iter().chain(&[[POOL, own.start - 4], [POOL, own.end]]) {
        if open & 1 << fence == 0 && !own.contains(&address) && can_load(address) {
            println!("open {fence} {address:#x}");
            open |= 1 << fence;
        }
    }
}

/// Logs registers in which the hart's last owner has left something, and fills them for the next.
pub fn find_and_leave_values(machine: &Machine) {
    let (floats, supervisor): (usize, usize);
    // SAFETY: nothing else here uses these registers, or takes a trap.
    unsafe {
        asm!(
            r"li {floats}, 0
              li {supervisor}, 0
              .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
              fmv.x.w {found}, f\n
              or {floats}, {floats}, {found}
              fmv.d.x f\n, {mark}
              .endr
              .irp name, sscratch, sepc, stval
              csrrw {found}, \name, {mark}
              or {supervisor}, {supervisor}, {found}
              .endr",
            floats = out(reg) floats, supervisor = out(reg) supervisor, found = out(reg) _,
            mark = in(reg) machine.memory.start + 4,
        );
    }
    for (name, value) in [("floating-point", floats), ("supervisor", supervisor)] {
        if value != 0 {
            println!("left {name} registers uncleared");
        }
    }
}
