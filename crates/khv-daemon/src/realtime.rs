//! `--cpu`, `--rt-priority` and `--lock-memory`.

use std::io;
use std::sync::Arc;

use khv_client::sys::{CapabilitySet, capabilities};
use khv_client::{Error, Result};
use khv_transport::WorkerHook;
use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::mman::{MlockAllFlags, mlockall};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// What each worker does first. It is tried here, so that a wrong flag is refused at the start.
pub(crate) fn worker_hook(cpus: Option<Box<[usize]>>, priority: Option<u8>) -> Result<WorkerHook> {
    if let Some(cpus) = &cpus {
        let before = sched_getaffinity(THIS_THREAD)?;
        // A restart must not fail because one of the CPUs has been lent to a guest since.
        for &cpu in cpus.iter().filter(|&&cpu| !is_offline(cpu)) {
            pin(cpu).map_err(|_| {
                Error::invalid(format!(
                    "cannot run on CPU {cpu}: it is absent, or outside this process's cpuset"
                ))
                .remedy("give --cpu one that `lscpu -e` shows as online")
            })?;
        }
        sched_setaffinity(THIS_THREAD, &before)?;
    }
    if let Some(priority) = priority {
        try_priority(priority).map_err(|cause| {
            Error::from(cause)
                .context(format!("cannot take real-time priority {priority}"))
                .remedy("run with CAP_SYS_NICE, or raise `ulimit -r` (LimitRTPRIO= in a unit)")
        })?;
    }
    Ok(Arc::new(move |worker| {
        if let Some(cpus) = &cpus {
            let cpu = cpus[worker % cpus.len()];
            if pin(cpu).is_err() {
                tracing::warn!(
                    "worker {worker} runs on any CPU, since CPU {cpu} is offline or lent to a guest"
                );
            }
        }
        priority.map_or(Ok(()), |priority| {
            schedule(libc::SCHED_FIFO, priority.into())
        })
    }))
}

fn is_offline(cpu: usize) -> bool {
    let online = std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/online"));
    online.is_ok_and(|online| online.starts_with(b"0"))
}

fn pin(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu)?;
    Ok(sched_setaffinity(THIS_THREAD, &set)?)
}

fn try_priority(priority: u8) -> io::Result<()> {
    let mut before = libc::sched_param { sched_priority: 0 };
    // SAFETY: the first call writes only `before`.
    let policy = unsafe {
        libc::sched_getparam(0, &mut before);
        libc::sched_getscheduler(0)
    };
    schedule(libc::SCHED_FIFO, priority.into())?;
    schedule(policy, before.sched_priority)
}

fn schedule(policy: i32, sched_priority: i32) -> io::Result<()> {
    // SAFETY: the call only reads the parameter.
    match unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Locks every page that is mapped now or later.
pub(crate) fn lock_memory() -> Result<()> {
    const REMEDY: &str = "run with CAP_IPC_LOCK, or raise `ulimit -l` (LimitMEMLOCK= in a unit)";

    let limit = raise_limit(Resource::RLIMIT_MEMLOCK);
    mlockall(MlockAllFlags::MCL_CURRENT | MlockAllFlags::MCL_FUTURE).map_err(|cause| {
        Error::from(cause)
            .context("cannot lock memory")
            .remedy(REMEDY)
    })?;
    if let Some(limit) = limit.map(khv_units::Size)
        && !capabilities(None)
            .map_err(io::Error::from)?
            .effective
            .contains(CapabilitySet::IPC_LOCK)
    {
        tracing::warn!("only {limit} can be locked, the guest's memory included; {REMEDY}");
    }
    Ok(())
}

/// Raises a soft limit to the hard one, and returns that.
pub(crate) fn raise_limit(resource: Resource) -> Option<u64> {
    let (_, most) = getrlimit(resource).ok()?;
    // The old limit is still a working one.
    let _ = setrlimit(resource, most, most);
    (most != RLIM_INFINITY).then_some(most)
}
