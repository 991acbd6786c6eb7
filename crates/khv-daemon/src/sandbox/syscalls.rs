//! The seccomp filters.
//!
//! The lists name only calls that x86-64, aarch64 and riscv64 share, except where they say so.

use std::collections::BTreeMap;

use anyhow::Result;
use nix::libc::*;
use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::SeccompCmpOp::{Eq, Ge, Le, MaskedEq};
use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule};

use super::dialer::{ADDRESS_LENGTH, STRIDE};
use super::rules::Sandbox;
use crate::socket;

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Descriptors that the daemon holds.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_lseek, SYS_close, SYS_dup,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs,
    SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_shutdown,
    SYS_getsockopt, SYS_getsockname, SYS_listen,
    // Waiting.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_ppoll, SYS_eventfd2,
    SYS_timerfd_create, SYS_timerfd_settime, SYS_futex, SYS_sched_yield, SYS_restart_syscall,
    SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_gettimeofday,
    // Memory, and the file that holds a frontend's record of requests in flight.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_memfd_create, SYS_ftruncate,
    // Threads and signals.
    SYS_exit, SYS_exit_group, SYS_getpid, SYS_gettid, SYS_rseq, SYS_set_robust_list,
    SYS_sched_getaffinity, SYS_getrandom,
    SYS_rt_sigaction, SYS_rt_sigpending, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack,
    #[cfg(target_arch = "x86_64")] SYS_epoll_wait,
    #[cfg(target_arch = "x86_64")] SYS_poll,
];

/// Calls that libraries try, and can do without. They fail as if the kernel lacked them.
#[rustfmt::skip]
const ABSENT: &[c_long] = &[
    // Its flags are in memory, out of seccomp's sight. The C library falls back on `clone`.
    SYS_clone3,
    // The allocator reads /sys and /proc, and a backtrace reads the program.
    SYS_openat, SYS_readlinkat, SYS_getcwd,
    // A device that finds no io_uring has another way.
    SYS_io_uring_setup,
    #[cfg(target_arch = "x86_64")] SYS_open,
    #[cfg(target_arch = "x86_64")] SYS_readlink,
    #[cfg(target_arch = "riscv64")] 258, // riscv_hwprobe
];

/// Lengths of a `sockaddr_un`: the family alone, and with a NUL and five digits (unix(7)).
const UNNAMED_LENGTH: c_int = 2;
const AUTOBOUND_LENGTH: c_int = 8;

type Rules = BTreeMap<c_long, Vec<SeccompRule>>;

pub(super) fn restrict(sandbox: &Sandbox) -> Result<()> {
    let any_arguments = |number: &c_long| (*number, Vec::new());
    let absent = ABSENT
        .iter()
        .filter(|number| !sandbox.syscalls.contains(number));
    let mut allowed = conditional(sandbox)?;
    allowed.extend(
        ALLOWED
            .iter()
            .chain(ABSENT)
            .chain(&sandbox.syscalls)
            .map(any_arguments),
    );

    // A filter has one action for what it lists, so there are two. The stricter verdict wins.
    let no_such_call = SeccompAction::Errno(ENOSYS as u32);
    apply(
        absent.map(any_arguments).collect(),
        no_such_call,
        SeccompAction::Allow,
    )?;
    apply(allowed, SeccompAction::Allow, SeccompAction::Trap)
}

fn apply(rules: Rules, listed: SeccompAction, others: SeccompAction) -> Result<()> {
    let filter = SeccompFilter::new(rules, others, listed, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter_all_threads(
        &BpfProgram::try_from(filter)?,
    )?)
}

/// The calls that are allowed with certain arguments only.
fn conditional(sandbox: &Sandbox) -> Result<Rules> {
    let is = |index, value: c_int| SeccompCondition::new(index, Dword, Eq, u64::from(value as u32));
    let masked = |index, mask: c_int, value: c_int| {
        SeccompCondition::new(index, Dword, MaskedEq(mask as u64), value as u64)
    };
    let at = |index, address: *const u8| SeccompCondition::new(index, Qword, Eq, address as u64);
    let mut rules = Rules::new();
    let mut allow = |number, conditions| -> Result<()> {
        rules
            .entry(number)
            .or_default()
            .push(SeccompRule::new(conditions)?);
        Ok(())
    };

    allow(SYS_mmap, vec![masked(2, PROT_EXEC, 0)?])?;
    allow(SYS_mprotect, vec![masked(2, PROT_EXEC, 0)?])?;
    allow(SYS_clone, vec![masked(0, CLONE_THREAD, CLONE_THREAD)?])?;
    allow(SYS_tgkill, vec![is(0, std::process::id() as c_int)?])?;
    allow(SYS_sched_setaffinity, vec![is(0, 0)?])?;
    allow(SYS_sched_setscheduler, vec![is(0, 0)?])?;
    for option in [PR_SET_NAME, PR_GET_NAME, PR_SET_TIMERSLACK, PR_SET_VMA] {
        allow(SYS_prctl, vec![is(0, option)?])?;
    }
    // Not F_SETOWN, which would signal another process.
    let fcntls = [
        F_GETFD,
        F_SETFD,
        F_GETFL,
        F_SETFL,
        F_DUPFD_CLOEXEC,
        F_GET_SEALS,
        F_ADD_SEALS,
    ];
    for &command in fcntls.iter().chain(&sandbox.fcntls) {
        allow(SYS_fcntl, vec![is(1, command)?])?;
    }
    for option in [SO_SNDBUF, SO_RCVBUF, SO_SNDTIMEO, SO_RCVTIMEO] {
        allow(SYS_setsockopt, vec![is(1, SOL_SOCKET)?, is(2, option)?])?;
    }
    let ioctls = [FIONBIO as u32, FIONREAD as u32];
    for &request in ioctls.iter().chain(&sandbox.ioctls) {
        allow(SYS_ioctl, vec![is(1, request as c_int)?])?;
    }
    for file in socket::made() {
        allow(
            SYS_unlinkat,
            vec![is(0, AT_FDCWD)?, at(1, file.address())?, is(2, 0)?],
        )?;
    }

    // Not datagram sockets, which can send to any address without connecting.
    let unix = |kind| anyhow::Ok(vec![is(0, AF_UNIX)?, masked(1, 0xf, kind)?]);
    allow(SYS_socketpair, unix(SOCK_STREAM)?)?;
    allow(SYS_socketpair, unix(SOCK_SEQPACKET)?)?;
    // khv-transport connects to itself, under a name that the kernel picks. The lengths leave no
    // room for a path to bind, nor for that of another program's socket.
    allow(SYS_socket, unix(SOCK_SEQPACKET)?)?;
    allow(SYS_bind, vec![is(2, UNNAMED_LENGTH)?])?;
    allow(SYS_connect, vec![is(2, AUTOBOUND_LENGTH)?])?;
    if !sandbox.dialers.is_empty() || !sandbox.socket_folders.is_empty() {
        allow(SYS_socket, unix(SOCK_STREAM)?)?;
    }
    for dialer in &sandbox.dialers {
        if let Some(table) = dialer.table() {
            let address = |test, value| SeccompCondition::new(1, Qword, test, value);
            let entry = vec![
                address(Ge, *table.start() as u64)?,
                address(Le, *table.end() as u64)?,
                address(MaskedEq(STRIDE as u64 - 1), 0)?,
                is(2, ADDRESS_LENGTH as c_int)?,
            ];
            allow(SYS_connect, entry)?;
        }
        if let Some((address, length)) = dialer.numbered() {
            allow(SYS_connect, vec![at(1, address)?, is(2, length as c_int)?])?;
        }
    }
    for &opcode in sandbox.ring_registrations.iter().flatten() {
        allow(SYS_io_uring_register, vec![is(1, opcode as c_int)?])?;
    }

    if !sandbox.socket_folders.is_empty() {
        rules.insert(SYS_connect, Vec::new());
    }
    if sandbox.ring_registrations.is_some() {
        rules.insert(SYS_io_uring_enter, Vec::new());
    }
    Ok(rules)
}
