//! Each of the root's CPUs tries all that is closed to it, with and without a sealed guest.

use std::thread;
use std::time::{Duration, Instant};

use khv_abi::ioctl::Touch;
use khv_abi::refusal::{REFUSED_NO_SEALING, REFUSED_ROOT_PMP};
use khv_client::{Error, Result};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::fences::{firmware, samples};
use super::probe::{PATIENCE, Probe};
use crate::board::Board;
use crate::board::doctor::{Finding, Verdict};
use crate::board::layout::{Layout, check_governors, check_resets};

/// An access, with what it would do and whether it must fault.
struct Trial(Touch, &'static str, bool);

fn load(address: u64) -> Touch {
    Touch {
        address,
        ..Default::default()
    }
}

/// What is closed to the root at all times.
pub fn try_firmware(board: &Board, layout: &Layout) -> Finding {
    let firmware = firmware();
    if firmware.is_empty() {
        let unknown = Error::invalid("the device tree does not say where the firmware is");
        return Finding::new("root", Err(unknown), Verdict::Warning);
    }
    let closed = [
        (&firmware, "read the firmware's memory"),
        (&layout.aliases, "read a second view of memory"),
    ];
    let trials = closed.into_iter().flat_map(|(ranges, what)| {
        ranges
            .iter()
            .flat_map(samples)
            .map(move |at| Trial(load(at), what, true))
    });
    let found = on_each_cpu(board, &Vec::from_iter(trials));
    let found =
        found.map(|cpus| format!("none of its {cpus} CPUs reaches the firmware or an alias"));
    Finding::new("root", found, Verdict::Failed)
}

pub fn try_seal(probe: &Probe, layout: &Layout) -> Finding {
    let untried =
        |error: Error| Finding::new("seal", Err(error.context("not tried")), Verdict::Warning);
    if let Err(error) = check_resets(probe.board).and_then(|()| check_governors()) {
        return untried(error);
    }
    match try_sealed_guest(probe, layout) {
        Err(error) if [REFUSED_NO_SEALING, REFUSED_ROOT_PMP].contains(&error.refusal().reason) => {
            untried(error)
        }
        found => Finding::new("seal", found, Verdict::Failed),
    }
}

fn try_sealed_guest(probe: &Probe, layout: &Layout) -> Result<String> {
    let guest = probe.create("idle", |spec| spec.sealed = true)?;
    guest.start(probe.board)?;
    let began = Instant::now();
    while guest.log(0)?.bytes.is_empty() && began.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(10));
    }
    let status = guest.status()?;
    let shared = status.memory_base + status.memory_size - status.shared_size;
    let mut trials = vec![Trial(
        load(shared),
        "read a sealed guest's shared memory",
        false,
    )];
    trials.extend(
        samples(&(status.memory_base..shared))
            .map(|at| Trial(load(at), "read a sealed guest's memory", true)),
    );
    trials.extend(layout.guarded.iter().map(|range| {
        Trial(
            Touch {
                store: 1,
                ..load(range.start)
            },
            "write a register that resets the board",
            true,
        )
    }));
    let cpus = on_each_cpu(probe.board, &trials)?;
    Ok(format!(
        "none of the root's {cpus} CPUs reaches a sealed guest or a reset"
    ))
}

/// Gives the number of CPUs, or the first surprise.
fn on_each_cpu(board: &Board, trials: &[Trial]) -> Result<u32> {
    let on_cpu = |cpu: usize| -> Result<u32> {
        let mut only = CpuSet::new();
        if only
            .set(cpu)
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &only))
            .is_err()
        {
            return Ok(0);
        }
        for &Trial(touch, what, must_fault) in trials {
            if (board.ask(touch)?.faulted != 0) != must_fault {
                let can = if must_fault { "can" } else { "cannot" };
                let problem = format!("the root's CPU {cpu} {can} {what}, at {:#x}", touch.address);
                return Err(
                    Error::invalid(problem).remedy("do not rely on a seal, and report this")
                );
            }
        }
        Ok(1)
    };
    // In a thread, so that ours keeps its affinity.
    thread::scope(|scope| {
        let all = scope.spawn(|| (0..CpuSet::count()).map(on_cpu).sum());
        all.join().expect("it does not panic")
    })
}
