//! The one thread that serves every outlet, and never waits for any one client.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use khv_client::sys;
use khv_console::WindowSize;
use khv_daemon::Result;
use khv_transport::Signal;
use nix::poll::{PollFd, PollFlags};

use crate::outlet::{Outlet, Source};

/// How long readers that take nothing may hold up a daemon that must go.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long they may take nothing before the kernel is given their output. A client that only
/// sends has left by then, since its writes fail, and so takes none of it along.
const PAUSE: Duration = Duration::from_secs(2);

/// Serves until `ending` is raised. `resize` is told when the first port's pseudo-terminal has a
/// new size.
pub fn serve(outlets: &mut [Outlet], ending: &Signal, resize: impl Fn(WindowSize)) -> Result<()> {
    while let Some(ready) = wait(outlets, Some(ending), None)? {
        for (number, source, events) in ready {
            if number == 0
                && let Some(size) = outlets[0].resized(source, events)
            {
                resize(size);
            }
            outlets[number].advance(source, events);
        }
        outlets.iter_mut().for_each(Outlet::tidy);
    }
    Ok(())
}

/// Serves until the clients have the guest's last output, or have stalled while `must_go`.
pub fn finish(outlets: &mut [Outlet], must_go: impl Fn() -> bool) -> Result<()> {
    outlets.iter_mut().for_each(Outlet::wind_up);
    let (mut least, mut moved) = (u64::MAX, Instant::now());
    let mut paced = true;
    while let left @ 1.. = outlets.iter_mut().map(Outlet::flush).sum() {
        if paced && left >= least && moved.elapsed() >= PAUSE {
            outlets.iter_mut().for_each(Outlet::hand_over);
            paced = false;
            continue;
        }
        let is_stalled = left >= least && moved.elapsed() >= PATIENCE;
        if is_stalled && (must_go() || !outlets.iter().any(Outlet::is_awaited)) {
            break;
        } else if is_stalled || left < least {
            (least, moved) = (left, Instant::now());
        }
        let patience = if paced { PAUSE } else { PATIENCE }.saturating_sub(moved.elapsed());
        for (number, source, events) in wait(outlets, None, Some(patience))?.unwrap_or_default() {
            outlets[number].advance(source, events);
        }
        outlets.iter_mut().for_each(Outlet::tidy);
    }
    outlets.iter().for_each(Outlet::report);
    Ok(())
}

type Ready = Vec<(usize, Source, PollFlags)>;

/// Sleeps until something is ready, and says what in which outlet. `None` once `ending` is raised.
fn wait(
    outlets: &[Outlet],
    ending: Option<&Signal>,
    timeout: Option<Duration>,
) -> Result<Option<Ready>> {
    let (mut sources, mut fds) = (Vec::new(), Vec::new());
    for (number, outlet) in outlets.iter().enumerate() {
        for (source, fd) in outlet.interests() {
            sources.push((number, source));
            fds.push(fd);
        }
    }
    fds.extend(ending.map(|signal| PollFd::new(signal.as_fd(), PollFlags::POLLIN)));
    sys::poll(&mut fds, timeout)?;
    let is_ending = fds[sources.len()..]
        .iter()
        .any(|fd| !sys::happened(fd).is_empty());
    let all = sources
        .into_iter()
        .zip(fds)
        .map(|((number, source), fd)| (number, source, sys::happened(&fd)));
    let ready = all.filter(|(.., events)| !events.is_empty());
    Ok((!is_ending).then(|| ready.collect()))
}
