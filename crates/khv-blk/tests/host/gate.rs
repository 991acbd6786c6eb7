//! Stopping a daemon in some kinds of system call until the test lets the call go on, or fails it.
//!
//! This is seccomp's user notification: see seccomp_unotify(2).

use std::io;
use std::mem::{size_of, zeroed};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use khv_rig::{DEADLINE, Process};
use nix::libc;

use crate::site::Site;

pub struct Gate(OwnedFd);

/// A call in which one of the daemon's threads is stopped.
#[must_use]
pub struct Call {
    id: u64,
    pub number: libc::c_long,
}

/// A control message with one descriptor.
#[repr(C)]
struct Rights(libc::cmsghdr, RawFd);

impl Gate {
    /// Starts a daemon, each of whose calls of `number` stops at the gate.
    pub fn start(site: &Site, command: &mut Command, number: libc::c_long) -> (Process, Self) {
        let (mut daemon, gate) = Self::spawn(command, [number]);
        daemon.wait_for_socket(&site.socket);
        (daemon, gate)
    }

    /// Likewise for several kinds of call, without waiting for the daemon to listen.
    pub fn spawn<const N: usize>(
        command: &mut Command,
        numbers: [libc::c_long; N],
    ) -> (Process, Self) {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        // SAFETY: this makes system calls, and allocates nothing.
        unsafe { command.pre_exec(move || pass(&theirs, Some(listen(numbers)?)).map(drop)) };
        let daemon = Process::spawn(command);
        // SAFETY: the descriptor has just arrived, and has no other owner.
        let listener = unsafe { OwnedFd::from_raw_fd(pass(&ours, None).unwrap()) };
        (daemon, Self(listener))
    }

    fn has_call_within(&self, timeout: Duration) -> bool {
        let mut polled = libc::pollfd {
            fd: self.0.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: it is an array of one.
        unsafe { libc::poll(&mut polled, 1, timeout.as_millis() as i32) };
        polled.revents & libc::POLLIN != 0
    }

    /// Whether a call has come that [`Self::next`] has not returned.
    pub fn has_call(&self) -> bool {
        self.has_call_within(Duration::ZERO)
    }

    #[track_caller]
    pub fn next(&self) -> Call {
        assert!(self.has_call_within(DEADLINE), "no call came to the gate");
        self.receive().unwrap()
    }

    /// The next call, or `None` once the daemon has gone.
    pub fn next_until_exit(&self) -> Option<Call> {
        self.has_call_within(DEADLINE).then(|| self.receive())?
    }

    fn receive(&self) -> Option<Call> {
        // SAFETY: the ioctl fills in a zeroed `seccomp_notif`.
        unsafe {
            let mut call: libc::seccomp_notif = zeroed();
            let fd = self.0.as_raw_fd();
            let received = libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) == 0;
            let (id, number) = (call.id, call.data.nr.into());
            received.then_some(Call { id, number })
        }
    }

    pub fn allow(&self, call: Call) {
        self.answer(call, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
    }

    pub fn fail(&self, call: Call, errno: i32) {
        self.answer(call, -errno, 0);
    }

    fn answer(&self, Call { id, .. }: Call, error: i32, flags: u32) {
        let answer = libc::seccomp_notif_resp {
            id,
            val: 0,
            error,
            flags,
        };
        let fd = self.0.as_raw_fd();
        // SAFETY: the ioctl reads a `seccomp_notif_resp`.
        let sent = unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
        assert_eq!(sent, 0);
    }
}

/// Installs the filter, and returns the descriptor that hears of the calls.
fn listen<const N: usize>(numbers: [libc::c_long; N]) -> io::Result<RawFd> {
    use libc::*;
    let step = |code: u32, jt, k| sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let mut steps = [step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW); 16];
    steps[0] = step(BPF_LD | BPF_W | BPF_ABS, 0, 0);
    for (index, number) in numbers.into_iter().enumerate() {
        steps[1 + index] = step(BPF_JMP | BPF_JEQ | BPF_K, (N - index) as u8, number as u32);
    }
    steps[N + 2] = step(BPF_RET | BPF_K, 0, SECCOMP_RET_USER_NOTIF);
    let program = sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    let (mode, flags) = (SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the calls only read the program.
    match unsafe {
        prctl(PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize);
        syscall(SYS_seccomp, mode, flags, &program)
    } {
        -1 => Err(io::Error::last_os_error()),
        fd => Ok(fd as RawFd),
    }
}

/// Sends a descriptor, or with `None` receives one.
fn pass(socket: &UnixDatagram, fd: Option<RawFd>) -> io::Result<RawFd> {
    // SAFETY: zeros are valid for both structures, and the message points only to `rights`.
    unsafe {
        let mut rights = Rights(zeroed(), fd.unwrap_or(-1));
        rights.0.cmsg_len = libc::CMSG_LEN(size_of::<RawFd>() as u32) as _;
        (rights.0.cmsg_level, rights.0.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        let mut message: libc::msghdr = zeroed();
        message.msg_control = (&raw mut rights).cast();
        message.msg_controllen = size_of::<Rights>() as _;
        match match fd {
            Some(_) => libc::sendmsg(socket.as_raw_fd(), &message, 0),
            None => libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC),
        } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(rights.1),
        }
    }
}
