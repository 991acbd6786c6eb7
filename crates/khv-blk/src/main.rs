//! The `khv-blk` program: flags, sandbox and control socket around [`khv_blk::Disk`].

mod sandbox;
mod seed;
mod stats;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use khv_blk::{BackupService, Disk};
use khv_client::backup;
use khv_daemon::{Daemon, Result};
use khv_options::disk::Options;
use khv_units::{parse_byte_rate, parse_count_rate, parse_size};

use crate::sandbox::sandbox;
use crate::stats::stats;

/// How often to see whether the image has grown. inotify would cost every write an event.
const REFRESH: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    khv_daemon::main("block", &["read-only", "blk-file"], run)
}

fn run(options: Options) -> Result<()> {
    let disk = match options.cloud_init {
        Some(_) => seed::open(&options)?,
        None => Disk::open(&options.path, &options.config)?,
    };
    disk.byte_limit().set_rate(options.bps);
    disk.request_limit().set_rate(options.iops);

    let [counted, resized, metered, paced, watched] = [(); 5].map(|()| disk.clone());
    let backups = BackupService::new(&disk);
    let tended = backups.clone();
    let daemon = Daemon::for_options(&options)?;
    if let Some((_, slot)) = daemon.guest() {
        disk.reserve_serial(slot)?;
    }
    let served = daemon
        .sandbox(sandbox(&disk))
        .stats(move || stats(&counted))
        .action("size", move |size| Ok(resized.resize(parse_size(size)?)?))
        .service(backup::SERVICE, move |files| backups.start(files))
        .limit(
            "bps",
            disk.byte_limit().rate(),
            parse_byte_rate,
            move |rate| {
                metered.byte_limit().set_rate(rate);
            },
        )
        .limit(
            "iops",
            disk.request_limit().rate(),
            parse_count_rate,
            move |rate| {
                paced.request_limit().set_rate(rate);
            },
        )
        .background(move || {
            loop {
                std::thread::sleep(REFRESH);
                // Storage that cannot be measured cannot be read, and the guest hears of that.
                let _ = watched.refresh();
                tended.refresh();
            }
        })
        .serve(Arc::new(disk.clone()));
    let closed = disk.close();
    served.and(Ok(closed?))
}
