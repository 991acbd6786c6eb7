//! A guest writes a disk and reads it back, and each request has to ring the doorbell.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use khv_client::{Context, Error, Result, SlotState, paths};
use nix::libc::O_DIRECT;

use super::probe::{Created, PATIENCE, Probe};

const SIZE: u64 = 1 << 20;

/// The findings for the disk and the doorbell. The guest's log is added to `times`.
pub fn try_io(probe: &Probe, times: &mut String) -> Vec<(&'static str, Result<String>)> {
    let (text, rings) = match run(probe, times) {
        Ok(outcome) => outcome,
        Err(error) => return vec![("disk", Err(error))],
    };
    let doorbell = match rings {
        0 => Err(Error::invalid("it never rang")),
        _ => Ok(format!(
            "it rang {rings} times, and every request was answered"
        )),
    };
    vec![("disk", Ok(text)), ("doorbell", doorbell)]
}

fn run(probe: &Probe, times: &mut String) -> Result<(String, u64)> {
    let path = probe.folder.join("disk.img");
    File::create(&path)?.set_len(SIZE)?;
    // The storage then moves data to and from the guest's own pages, which tries the caches too.
    let is_direct = File::options()
        .read(true)
        .custom_flags(O_DIRECT)
        .open(&path)
        .is_ok();
    let guest = probe.create("disk", |_| {})?;
    let mut daemon = Command::new(paths::find_program("khv-blk")?)
        .args([
            "--guest",
            &guest.number().to_string(),
            "--poll",
            "off",
            "--log-level",
            "error",
        ])
        .args(is_direct.then_some("--direct"))
        .arg("--disk")
        .arg(&path)
        .stdin(Stdio::null())
        .spawn()
        .doing("start khv-blk")?;
    let began = Instant::now();
    while !is_served(&guest) && began.elapsed() < PATIENCE && matches!(daemon.try_wait(), Ok(None))
    {
        thread::sleep(Duration::from_millis(10));
    }
    let outcome = guest
        .finish()
        .and_then(|log| Ok((log, guest.counters(probe.board)?.doorbells)));
    drop(guest);
    let _ = daemon.kill();
    daemon.wait()?;
    let (log, rings) = outcome?;
    *times += &log;

    // The guest has written each word's offset into it, inverted.
    let expected = Vec::from_iter((0..SIZE).step_by(8).flat_map(|at| (!at).to_le_bytes()));
    if fs::read(&path)? != expected {
        return Err(Error::invalid(
            "the image does not hold what the guest wrote",
        ));
    }
    let way = if is_direct { "direct" } else { "cached" };
    Ok((
        format!("1 MiB of {way} writes is in the image, and the guest reads it back"),
        rings,
    ))
}

fn is_served(guest: &Created) -> bool {
    guest
        .slots()
        .is_ok_and(|all| all.iter().any(|it| it.state == SlotState::Ready))
}
