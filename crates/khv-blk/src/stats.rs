//! What the `khv-blk` program answers to `stats`.

use khv_blk::Disk;
use khv_daemon::{Value, json};

pub(crate) fn stats(disk: &Disk) -> Value {
    let counts = disk.counts();
    json!({
        "size": disk.size(),
        "format": disk.format().to_string(),
        "engine": disk.engine().to_string(),
        "write_cache": disk.write_cache(),
        "flush_failed": disk.flush_failed(),
        "storage_full": counts.held > 0,
        "held": counts.held,
        "bps": disk.byte_limit().rate(),
        "iops": disk.request_limit().rate(),
        "reads": counts.reads,
        "bytes_read": counts.bytes_read,
        "writes": counts.writes,
        "bytes_written": counts.bytes_written,
        "flushes": counts.flushes,
        "discards": counts.discards,
        "write_zeroes": counts.write_zeroes,
        "errors": counts.errors,
        "throttled": counts.throttled,
    })
}
