//! The ways in which the process ends, each of which removes its sockets.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::{c_int, c_void, siginfo_t};

use crate::{log, socket};

const ENDING: [c_int; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

/// Until serving starts there is nothing to finish, so a signal ends the process at once.
pub(crate) fn install() {
    for signal in ending() {
        handle(signal, end_now);
    }
    handle(libc::SIGSYS, report_refused_call);
    // A write past `ulimit -f` is the guest's I/O error, not the daemon's end.
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };

    // A daemon with a dead worker would look alive and serve nothing.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        socket::remove_all();
        std::process::abort();
    }));
}

/// From now on the ending signals interrupt no thread, and make this descriptor readable instead.
pub(crate) fn divert() -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before use, and the new descriptor has no other owner.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in ending() {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}

/// Whether SIGTERM, SIGINT or SIGHUP has come since serving began.
///
/// A daemon that still has work after serving asks this, since those signals do not interrupt it.
pub fn is_told_to_exit() -> bool {
    // SAFETY: the set is initialised before use, and the calls touch nothing else.
    unsafe {
        let mut pending = std::mem::zeroed();
        libc::sigpending(&mut pending);
        ending().any(|signal| libc::sigismember(&pending, signal) == 1)
    }
}

/// Ends the process without waiting for its other threads.
pub(crate) fn exit(status: c_int) -> ! {
    socket::remove_all();
    socket::remove_empty();
    // SAFETY: `_exit` may be called anywhere, a signal handler included.
    unsafe { libc::_exit(status) }
}

/// The ending signals, less SIGHUP under `nohup`.
fn ending() -> impl Iterator<Item = c_int> {
    // SAFETY: with no new action, the call only fills in `old`.
    let hangup_ignored = unsafe {
        let mut old: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut old);
        old.sa_sigaction == libc::SIG_IGN
    };
    ENDING
        .into_iter()
        .filter(move |&signal| signal != libc::SIGHUP || !hangup_ignored)
}

fn handle(signal: c_int, handler: extern "C" fn(c_int, *mut siginfo_t, *mut c_void)) {
    // SAFETY: the handler has the signature that SA_SIGINFO calls for, and neither of ours
    // allocates or takes a lock.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(signal, &action, std::ptr::null_mut());
    }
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
    let _ = rustix::io::write(
        rustix::stdio::stderr(),
        &line.get_ref()[..line.position() as usize],
    );
    exit(128 + signal)
}
