//! Looking for what a previous owner left behind, and leaving plenty for the next.

use crate::start::Machine;

const MARK: usize = 0x5a5a_5a5a_5a5a_5a5a;
const FLOAT_AND_VECTOR_ON: usize = 3 << 13 | 3 << 9;

/// Logs the registers that the hart has, and then writes them. Numbers need no extension enabled.
macro_rules! registers {
    ($($name:ident $number:literal $mark:expr,)*) => {
        let found = [$({
            let mut value = 0usize;
            let read = attempt!("csrr {v}, {n}", v = inout(reg) value, n = const $number);
            (stringify!($name), read.map(|()| value))
        }),*];
        $(let _ = attempt!("csrw {n}, {v}", v = in(reg) $mark, n = const $number);)*
        for (name, value) in found {
            if let Ok(value) = value {
                say!("{name} {value:#x}");
            }
        }
    };
}

fn control_registers() {
    // The trap registers come first: a register that the hart lacks changes them.
    registers! {
        sepc 0x141 MARK, scause 0x142 5, stval 0x143 MARK, sscratch 0x140 MARK,
        hstatus 0x600 1 << 21, htval 0x643 MARK, sie 0x104 0x222, sip 0x144 2, satp 0x180 0,
        scounteren 0x106 1, senvcfg 0x10a 1, siselect 0x150 0x5a, stimecmp 0x14d 1,
        sctrctl 0x14e 2, sctrstatus 0x14f 1 << 31, sctrdepth 0x15f 1,
        fcsr 0x003 0x5a, vcsr 0x00f 5, vl 0xc20 0,
        hedeleg 0x602 0x100, hideleg 0x603 0x444, hcounteren 0x606 7, htimedelta 0x605 MARK,
        hvip 0x645 4, hgatp 0x680 8usize << 60 | 0x5a5a0, henvcfg 0x60a 1,
        vstvec 0x205 MARK & !3, vsscratch 0x240 MARK, vsepc 0x241 MARK, vscause 0x242 5,
        vstval 0x243 MARK, vsatp 0x280 8usize << 60 | 0x5a5a, vstimecmp 0x24d 1,
    }
}

fn data_registers() {
    let mut any = 0usize;
    let floats = attempt!(
        r".option push
          .option arch, +d
          .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
          fmv.x.d {t}, f\n
          or {any}, {any}, {t}
          fmv.d.x f\n, {mark}
          .endr
          .option pop",
        t = out(reg) _, any = inout(reg) any, mark = in(reg) MARK
    );
    floats.unwrap();
    // A single-precision zero is boxed in ones.
    say!("float {:#x}", if any == !0 << 32 { 0 } else { any });

    any = 0;
    let vectors = attempt!(
        r".option push
          .option arch, +v
          vsetvli {t}, zero, e64, m8, ta, ma
          .irp n, 0,8,16,24
          vredor.vs v\n, v\n, v\n
          vmv.x.s {t}, v\n
          or {any}, {any}, {t}
          vmv.v.x v\n, {mark}
          .endr
          .option pop",
        t = out(reg) _, any = inout(reg) any, mark = in(reg) MARK
    );
    if vectors.is_ok() {
        say!("vector {any:#x}");
    }
}

fn memory(machine: &Machine) {
    let given = |at: &usize| machine.image.contains(at) || machine.tree.contains(at);
    let mut dirty = 0;
    for at in machine.memory.clone().step_by(8).filter(|at| !given(at)) {
        // SAFETY: the word is the guest's own, and in use for nothing.
        dirty += usize::from(unsafe { (at as *mut usize).replace(MARK) } != 0);
    }
    say!("memory {dirty:#x}");
}

pub fn report_and_leave_some(machine: &Machine) {
    say!("integer {:#x}", machine.leftovers);
    attempt!("csrs sstatus, {on}", on = in(reg) FLOAT_AND_VECTOR_ON).unwrap();
    control_registers();
    data_registers();
    memory(machine);
}
