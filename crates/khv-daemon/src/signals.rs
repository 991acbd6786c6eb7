//! The ways in which the process ends, each of which removes its sockets.

use std::io;

use khv_client::service::ending_signals;
use nix::libc::{self, c_int, c_void, siginfo_t};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::{log, report, socket};

/// Until serving starts there is nothing to finish, so a signal ends the process at once.
pub(crate) fn install() {
    ending_signals().for_each(|signal| handle(signal, SigHandler::SigAction(end_now)));
    handle(Signal::SIGSYS, SigHandler::SigAction(report_refused_call));
    // A write past `ulimit -f` is the guest's I/O error, not the daemon's end.
    handle(Signal::SIGXFSZ, SigHandler::SigIgn);

    // A daemon with a dead worker would look alive and serve nothing.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if report::can_be_heard() {
            print(panic);
        }
        socket::remove_all();
        std::process::abort();
    }));
}

/// From now on the ending signals interrupt no thread, and make this descriptor readable instead.
pub(crate) fn divert() -> nix::Result<SignalFd> {
    let set = SigSet::from_iter(ending_signals());
    set.thread_block()?;
    SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
}

/// Whether SIGTERM, SIGINT or SIGHUP has come since serving began.
///
/// A daemon that still has work after serving asks this, since those signals do not interrupt it.
pub fn is_told_to_exit() -> bool {
    // SAFETY: the set is initialised before use, and the calls touch nothing else.
    unsafe {
        let mut pending = std::mem::zeroed();
        libc::sigpending(&mut pending);
        ending_signals().any(|signal| libc::sigismember(&pending, signal as c_int) == 1)
    }
}

/// Ends the process without waiting for its other threads.
pub(crate) fn exit(status: c_int) -> ! {
    socket::remove_all();
    socket::remove_empty();
    // SAFETY: `_exit` may be called anywhere, a signal handler included.
    unsafe { libc::_exit(status) }
}

fn handle(signal: Signal, handler: SigHandler) {
    // SAFETY: none of our handlers allocates or takes a lock.
    let _ = unsafe {
        sigaction(
            signal,
            &SigAction::new(handler, SaFlags::empty(), SigSet::empty()),
        )
    };
}

extern "C" fn end_now(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
    exit(0)
}

/// The start of the `siginfo_t` that seccomp fills in, on 64-bit Linux.
#[repr(C)]
struct RefusedCall {
    header: [c_int; 3],
    address: *mut c_void,
    number: c_int,
}

extern "C" fn report_refused_call(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    use io::Write;

    // SAFETY: the kernel passes a whole `siginfo_t`, which is larger than this.
    let number = unsafe { (*info.cast::<RefusedCall>()).number };
    let mut line = io::Cursor::new([0; 256]);
    let _ = writeln!(
        line,
        "{}: the sandbox refused system call {number} on {}\n  \
         this is an attack or a bug; if you trust the guest, --sandbox off avoids it",
        log::program(),
        std::env::consts::ARCH,
    );
    if report::can_be_heard() {
        let _ = nix::unistd::write(io::stderr(), &line.get_ref()[..line.position() as usize]);
    }
    exit(128 + signal)
}
