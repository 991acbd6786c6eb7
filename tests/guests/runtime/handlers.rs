//! Interrupt handlers.

use core::arch::asm;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use khv_guest::{Lock, Machine, POWER_BUTTON, Periodic, harts, interrupts, println};

pub const MILLISECOND: core::time::Duration = core::time::Duration::from_millis(1);

static TICKS: AtomicUsize = AtomicUsize::new(0);

pub fn tick(machine: &Machine, ticks: usize) {
    TICKS.store(ticks, SeqCst);
    interrupts::on_tick(Periodic::new(machine, MILLISECOND), |_| {
        if TICKS.fetch_sub(1, SeqCst) == 1 {
            interrupts::stop_ticks();
        }
    });
    interrupts::enable();
    interrupts::sleep_until(|| TICKS.load(SeqCst) == 0);
}

/// Overwrites every register that a function may, and the floating-point flags.
fn scribble() {
    let control: usize;
    // SAFETY: it declares what it changes.
    unsafe {
        asm!(
            r".irp r, ra,t0,t1,t2,t3,t4,t5,t6,a0,a1,a2,a3,a4,a5,a6,a7
              li \r, -1
              .endr
              .irp r, ft0,ft1,ft2,ft3,ft4,ft5,ft6,ft7,ft8,ft9,ft10,ft11,fa0,fa1,fa2,fa3,fa4,fa5,fa6,fa7
              fmv.d.x \r, a0
              .endr
              fscsr a0, a0",
            out("a0") control, clobber_abi("C")
        );
    }
    assert_eq!(control, 0, "the handler has the program's rounding");
}

/// Holds a value in each such register while ten ticks scribble on them.
pub fn registers(machine: &Machine) {
    interrupts::on_tick(Periodic::new(machine, MILLISECOND), |_| {
        scribble();
        TICKS.fetch_add(1, SeqCst);
    });
    interrupts::enable();
    let changed: usize;
    // SAFETY: it declares what it changes, and puts the rounding mode back.
    unsafe {
        asm!(
            r".macro each_integer what
              .set .Lvalue, 100
              .irp r, ra,t0,t1,t2,t3,t4,t5,t6,a0,a1,a2,a3,a4,a5,a6,a7
              \what \r
              .set .Lvalue, .Lvalue + 1
              .endr
              .endm
              .macro each_float what
              .set .Lvalue, 200
              .irp r, ft0,ft1,ft2,ft3,ft4,ft5,ft6,ft7,ft8,ft9,ft10,ft11,fa0,fa1,fa2,fa3,fa4,fa5,fa6,fa7
              \what \r
              .set .Lvalue, .Lvalue + 1
              .endr
              .endm
              .macro put r
              li \r, .Lvalue
              .endm
              .macro put_float r
              put s3
              fmv.d.x \r, s3
              .endm
              .macro check r
              xori s3, \r, .Lvalue
              or s4, s4, s3
              .endm
              .macro check_float r
              fmv.x.d s3, \r
              check s3
              .endm

              each_integer put
              each_float put_float
              li s3, 0x41
              fscsr s3
              ld s4, (s2)
              addi s4, s4, 10
              2: ld s3, (s2)
              bltu s3, s4, 2b
              fscsr s4, zero
              xori s4, s4, 0x41
              each_integer check
              each_float check_float",
            in("s2") TICKS.as_ptr(), out("s3") _, out("s4") changed, clobber_abi("C")
        );
    }
    println!("changed {changed:#x}");
}

struct Seen {
    signals: usize,
    button: bool,
}

static SEEN: Lock<Seen> = Lock::new(Seen {
    signals: 0,
    button: false,
});
static TIMER: Lock<Option<Periodic>> = Lock::new(None);

/// Hart 1 signals hart 0 from its timer's handler. Hart 0 sleeps on a timer of its own, with no
/// handler for that, until the power button is pressed.
pub fn every_kind(machine: &Machine) {
    let mut timer = Periodic::new(machine, MILLISECOND);
    TIMER.with(|place| *place = Some(timer.clone()));
    // This leaves the timer's interrupt pending and in `sie`, which `enable` must put right.
    timer.wait();
    interrupts::on_signal(|| SEEN.with(|seen| seen.signals += 1));
    interrupts::on_source(POWER_BUTTON, 1, || SEEN.with(|seen| seen.button = true));
    interrupts::enable();
    harts::start(1, |_| {
        let timer = TIMER.with(Option::take).unwrap();
        interrupts::on_tick(timer, |_| harts::signal(1).unwrap());
        interrupts::enable();
        interrupts::sleep_until(|| false);
    })
    .unwrap();
    // With the lock held so much of the time, a handler that could interrupt it would soon hang.
    while SEEN.with(|seen| seen.signals) < 50 {}
    println!("signalled");
    while !SEEN.with(|seen| seen.button) {
        timer.wait();
    }
    println!("pressed");
}
