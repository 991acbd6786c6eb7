//! Each of the root's CPUs loads from all that a seal closes to it.

use std::thread;
use std::time::{Duration, Instant};

use khv_abi::ioctl::Touch;
use khv_abi::refusal::REFUSED_NO_SEALING;
use khv_client::{Error, Result};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::fences::{firmware, samples};
use super::probe::{PATIENCE, Probe};
use crate::board::layout::{Layout, check_resets};

pub fn try_root(probe: &Probe, layout: &Layout) -> Result<String> {
    let created =
        check_resets(probe.board).map(|()| probe.create("idle", |spec| spec.sealed = true));
    let guest = match created {
        Ok(Ok(guest)) => guest,
        Ok(Err(error)) if error.refusal().reason != REFUSED_NO_SEALING => return Err(error),
        _ => return Ok("not tried, as this board refuses to seal".into()),
    };
    guest.start(probe.board)?;
    let began = Instant::now();
    while guest.log(0)?.bytes.is_empty() && began.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(10));
    }
    let status = guest.status()?;
    let shared = status.memory_base + status.memory_size - status.shared_size;
    let closed = [
        (
            "a sealed guest's memory",
            Vec::from_iter(Some(status.memory_base..shared)),
        ),
        ("the firmware's memory", firmware()),
        ("a second view of memory", layout.aliases.clone()),
        ("a register that resets the board", layout.guarded.clone()),
    ];
    let faults = |address| {
        probe
            .board
            .ask(Touch {
                address,
                ..Default::default()
            })
            .map(|it| it.faulted != 0)
    };
    let try_cpu = |cpu: usize| -> Result<bool> {
        let mut only = CpuSet::new();
        if only
            .set(cpu)
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &only))
            .is_err()
        {
            return Ok(false);
        }
        if faults(shared)? {
            return Err(Error::invalid(format!(
                "CPU {cpu} cannot read a sealed guest's shared memory"
            )));
        }
        for (what, ranges) in &closed {
            for address in ranges.iter().flat_map(samples) {
                if !faults(address)? {
                    return Err(Error::invalid(format!(
                        "the root's CPU {cpu} can read {what}, at {address:#x}"
                    ))
                    .remedy("do not rely on a seal, and report this"));
                }
            }
        }
        Ok(true)
    };
    // In a thread, so that ours keeps its affinity.
    let tried = thread::scope(|scope| {
        let all = scope.spawn(|| {
            (0..CpuSet::count())
                .map(|cpu| try_cpu(cpu).map(u32::from))
                .sum::<Result<u32>>()
        });
        all.join().expect("it does not panic")
    })?;
    Ok(format!(
        "none of the root's {tried} CPUs reaches a sealed guest, the firmware, an alias or a reset"
    ))
}
