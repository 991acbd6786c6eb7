//! The `khv-blk` program: flags, sandbox and control socket around [`khv_blk::Disk`].

mod sandbox;
mod stats;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Parser};
use khv_blk::{Config, Disk, Engine, Format};
use khv_daemon::{Daemon, Flags, Result};
use khv_units::{parse_byte_rate, parse_count_rate, parse_duration, parse_size};

use crate::sandbox::sandbox;
use crate::stats::stats;

/// How often to see whether the image has grown. inotify would cost every write an event.
const REFRESH: Duration = Duration::from_secs(1);

/// Serve a disk image or a block device as a virtio disk
#[derive(Parser)]
#[command(name = "khv-blk", version)]
struct Arguments {
    /// The image or block device
    #[arg(long, value_name = "PATH", visible_alias = "blk-file")]
    disk: PathBuf,

    /// The image's format, which is never guessed [default: raw]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,

    /// A backing file that a qcow2 image may name, or a folder of them. Repeat it for more
    #[arg(long, value_name = "PATH")]
    backing: Vec<PathBuf>,

    /// Refuse writes, and let other readers share the image
    #[arg(long, alias = "readonly")]
    read_only: bool,

    /// Bypass the host's page cache
    #[arg(long)]
    direct: bool,

    /// How many queues the guest may use, each with a thread [default: 1 with --guest, else 256]
    #[arg(long, value_name = "N", alias = "num-queues")]
    queues: Option<u16>,

    /// How to reach the storage [default: what suits it]
    #[arg(long, ignore_case = true)]
    engine: Option<Engine>,

    /// The disk's serial, of up to 20 bytes [default: the image's file name]
    #[arg(long, value_name = "TEXT")]
    serial: Option<String>,

    /// The logical block size that the guest sees
    #[arg(long, value_name = "SIZE", default_value = "512", value_parser = parse_block_size)]
    #[arg(alias = "logical-block-size")]
    block_size: u32,

    /// The size that the guest should align writes to [default: the storage's]
    #[arg(long, value_name = "SIZE", value_parser = parse_block_size)]
    physical_block_size: Option<u32>,

    /// With off, every write is flushed before it completes. The guest can switch this
    #[arg(
        long,
        value_name = "on|off",
        default_value = "on",
        hide_possible_values = true
    )]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    write_cache: bool,

    /// With off, the guest cannot make holes in the image
    #[arg(
        long,
        value_name = "on|off",
        default_value = "on",
        hide_possible_values = true
    )]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    discard: bool,

    /// Limit the bytes read and written each second, such as 50M
    #[arg(long, value_name = "RATE", default_value = "off", value_parser = parse_byte_rate)]
    bps: u64,

    /// Limit the requests each second, such as 10k
    #[arg(long, value_name = "RATE", default_value = "off", value_parser = parse_count_rate)]
    iops: u64,

    /// Lock the image only while the guest uses it, as the target of a live migration must
    #[arg(long, alias = "incoming")]
    migratable: bool,

    /// How long to wait for another process to unlock the image
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = parse_duration)]
    lock_timeout: Duration,

    /// Let flushes succeed again, after one has failed
    #[arg(long)]
    forget_failed_flush: bool,

    /// Write to the image even if its storage has no locks
    #[arg(long)]
    allow_unlocked: bool,

    /// Move a running guest over to this image, which must be an exact copy of its disk
    #[arg(long)]
    switch_image: bool,

    #[command(flatten)]
    daemon: Flags,
}

fn parse_block_size(text: &str) -> Result<u32> {
    Ok(parse_size(text)?.try_into()?)
}

impl Arguments {
    fn config(&self) -> Result<Config> {
        let mut config = Config::default();
        config.format = self.format;
        config.backing = self.backing.clone();
        config.read_only = self.read_only;
        config.direct = self.direct;
        // A frontend picks its own number, and QEMU wants one for each CPU. A KHV guest's driver
        // would set up all that it is offered.
        config.queues = match self.daemon.guest()? {
            Some(_) => self.queues.unwrap_or(1),
            None => self.queues.unwrap_or(Config::MAX_QUEUES),
        };
        config.engine = self.engine;
        config.serial = self.serial.clone();
        config.block_size = self.block_size;
        config.physical_block_size = self.physical_block_size;
        config.write_cache = self.write_cache;
        config.discard = self.discard;
        config.migratable = self.migratable;
        config.lock_timeout = self.lock_timeout;
        config.forget_failed_flush = self.forget_failed_flush;
        config.allow_unlocked = self.allow_unlocked;
        config.switch_image = self.switch_image;
        Ok(config)
    }
}

fn main() -> ExitCode {
    khv_daemon::main("block", &["read-only", "blk-file"], run)
}

fn run(arguments: Arguments) -> Result<()> {
    let disk = Disk::open(&arguments.disk, &arguments.config()?)?;
    disk.byte_limit().set_rate(arguments.bps);
    disk.request_limit().set_rate(arguments.iops);
    // A successor finds its slot however the path is spelt.
    let identity = format!("blk:{}", arguments.disk.canonicalize()?.display());

    let [counted, resized, metered, paced, watched] = [(); 5].map(|()| disk.clone());
    let daemon = Daemon::new(arguments.daemon, &identity)?;
    if let Some((_, slot)) = daemon.guest() {
        disk.reserve_serial(slot)?;
    }
    let served = daemon
        .sandbox(sandbox(&disk))
        .stats(move || stats(&counted))
        .action("size", move |size| Ok(resized.resize(parse_size(size)?)?))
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
            }
        })
        .serve(Arc::new(disk.clone()));
    let closed = disk.close();
    served.and(Ok(closed?))
}
