//! The client gets the first CPU that this process may use, and the daemon the second.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::LazyLock;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Worked out once, as pinning narrows what the kernel reports.
static CPUS: LazyLock<[CpuSet; 2]> = LazyLock::new(|| {
    let allowed = sched_getaffinity(THIS_THREAD).expect("sched_getaffinity");
    let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
    [(); 2].map(|()| {
        let mut set = CpuSet::new();
        set.set(cpus.next().expect("benchmarks need two CPUs"))
            .expect("a CPU that fits the set");
        set
    })
});

/// The numbers of the client's CPU and the daemon's, for programs that pin themselves.
pub fn cpus() -> [usize; 2] {
    CPUS.map(|set| {
        (0..CpuSet::count())
            .find(|&cpu| set.is_set(cpu) == Ok(true))
            .expect("one CPU")
    })
}

/// Pins this thread, and those that it starts, to the client's CPU.
pub fn pin_client() {
    sched_setaffinity(THIS_THREAD, &CPUS[0]).expect("sched_setaffinity");
}

/// Pins this thread to the daemon's CPU, for a baseline that has no daemon.
pub fn pin_daemon() {
    sched_setaffinity(THIS_THREAD, &CPUS[1]).expect("sched_setaffinity");
}

/// Makes `command` run on the client's CPU.
pub fn on_client_cpu(command: &mut Command) -> &mut Command {
    on(CPUS[0], command)
}

/// Makes `command` run on the daemon's CPU.
pub fn on_daemon_cpu(command: &mut Command) -> &mut Command {
    on(CPUS[1], command)
}

fn on(cpu: CpuSet, command: &mut Command) -> &mut Command {
    // SAFETY: one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(THIS_THREAD, &cpu)?)) }
}
