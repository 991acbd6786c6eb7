//! `--cpu`, `--rt-priority` and `--lock-memory`.

use std::io;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, ensure};
use khv_transport::WorkerHook;
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CpuSet, capabilities, sched_getaffinity, sched_setaffinity};

/// A list of CPUs that is not empty.
#[derive(Clone, Debug)]
pub(crate) struct Cpus(Vec<usize>);

impl FromStr for Cpus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |text: &str| {
            let cpu = text
                .trim()
                .parse::<usize>()
                .ok()
                .filter(|&cpu| cpu < CpuSet::MAX_CPU);
            cpu.ok_or_else(|| anyhow!("{text:?} is not a CPU's number; write it like 2 or 2-3,6"))
        };
        let mut cpus = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = number(first)?..=number(last)?;
            ensure!(
                !range.is_empty(),
                "{part:?} counts down; put the lower CPU first"
            );
            cpus.extend(range);
        }
        Ok(Self(cpus))
    }
}

/// What each worker does first. It is tried here, so that a wrong flag is refused at the start.
pub(crate) fn worker_hook(cpus: Option<Cpus>, priority: Option<u8>) -> Result<WorkerHook> {
    if let Some(Cpus(cpus)) = &cpus {
        let before = sched_getaffinity(None)?;
        // A restart must not fail because one of the CPUs has been lent to a guest since.
        for &cpu in cpus.iter().filter(|&&cpu| !is_offline(cpu)) {
            pin(cpu).map_err(|_| {
                anyhow!(
                    "cannot run on CPU {cpu}: it is absent, or outside this process's cpuset\n  \
                     give --cpu one that `lscpu -e` shows as online"
                )
            })?;
        }
        sched_setaffinity(None, &before)?;
    }
    if let Some(priority) = priority {
        try_priority(priority).map_err(|cause| {
            anyhow!(
                "cannot take real-time priority {priority}: {cause}\n  \
                 run with CAP_SYS_NICE, or raise `ulimit -r` (LimitRTPRIO= in a unit)"
            )
        })?;
    }
    Ok(Arc::new(move |worker| {
        if let Some(Cpus(cpus)) = &cpus {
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
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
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

    let limit = raise_limit(Resource::Memlock);
    mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE)
        .map_err(|cause| anyhow!("cannot lock memory: {cause}\n  {REMEDY}"))?;
    if let Some(limit) = limit.map(khv_units::Size)
        && !capabilities(None)?
            .effective
            .contains(CapabilitySet::IPC_LOCK)
    {
        tracing::warn!("only {limit} can be locked, the guest's memory included; {REMEDY}");
    }
    Ok(())
}

/// Raises a soft limit to the hard one, and returns that.
pub(crate) fn raise_limit(resource: Resource) -> Option<u64> {
    let mut limit = getrlimit(resource);
    limit.current = limit.maximum;
    // The old limit is still a working one.
    let _ = setrlimit(resource, limit);
    limit.maximum
}
