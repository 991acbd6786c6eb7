//! The metrics that stand for each device's own figures.

use super::text::{Labels, Metric, metric};

/// A figure's name in `khv stats`, its metric's name, and that one's help.
type Row = (&'static str, &'static str, &'static str);

#[rustfmt::skip]
const DISK: &[Row] = &[
    ("size", "disk_size_bytes", "The disk's size"),
    ("reads", "disk_reads_total", "Reads"),
    ("bytes_read", "disk_read_bytes_total", "Bytes read"),
    ("writes", "disk_writes_total", "Writes"),
    ("bytes_written", "disk_written_bytes_total", "Bytes written"),
    ("flushes", "disk_flushes_total", "Flushes"),
    ("discards", "disk_discards_total", "Discards"),
    ("write_zeroes", "disk_write_zeroes_total", "Requests to write zeros"),
    ("errors", "disk_errors_total", "Requests that failed"),
    ("throttled", "disk_throttled_total", "Times that a limit made requests wait"),
    ("held", "disk_held_requests", "Requests that wait for room on the storage"),
    ("storage_full", "disk_storage_full", "Whether the storage is full"),
    ("flush_failed", "disk_flush_failed", "Whether a flush has failed"),
];

#[rustfmt::skip]
const NET: &[Row] = &[
    ("link", "net_link_up", "Whether the guest is told that its link is up"),
    ("active_pairs", "net_active_pairs", "Queue pairs that get frames"),
    ("forged", "net_forged_frames_total", "Frames from an address that the switch's port may not use"),
    ("ports", "switch_ports", "A switch's ports, with its uplink"),
    ("addresses", "switch_addresses", "The addresses that a switch knows"),
];

/// Those under `rx` and `tx`.
#[rustfmt::skip]
const TRAFFIC: &[Row] = &[
    ("frames", "net_frames_total", "Frames passed on, where rx is to the guest or the uplink"),
    ("bytes", "net_bytes_total", "Bytes of the frames passed on"),
    ("dropped", "net_dropped_frames_total", "Frames dropped"),
];

#[rustfmt::skip]
const VSOCK: &[Row] = &[
    ("connections", "vsock_connections", "Open connections"),
    ("buffered_bytes", "vsock_buffered_bytes", "Bytes that wait in the daemon"),
    ("attempts", "vsock_attempts_total", "Attempts to connect"),
    ("refusals", "vsock_refusals_total", "Attempts that were refused"),
    ("bad_packets", "vsock_bad_packets_total", "Malformed packets from the guest"),
];

#[rustfmt::skip]
const BALLOON: &[Row] = &[
    ("size", "balloon_size_bytes", "The memory that the guest says it has"),
    ("target", "balloon_target_bytes", "The memory that the guest has been told to have"),
    ("inflated", "balloon_inflated_bytes_total", "Memory that the guest has given up"),
    ("deflated", "balloon_deflated_bytes_total", "Memory that the guest has taken back"),
    ("reported", "balloon_reported_bytes_total", "Memory that the guest has reported as free"),
    ("waiting", "balloon_waiting", "Whether the guest waits for memory that its cluster lacks"),
];

/// The metric and the labels for the figure at `path` in the statistics of `program`.
pub(super) fn find(program: &str, path: &str, labels: &Labels) -> Option<(Metric, Labels)> {
    // A switch's own traffic is that of its uplink.
    let of_net = path.strip_prefix("uplink.").unwrap_or(path);
    let (rows, figure, labels) = match (program, of_net.split_once('.')) {
        ("khv-net", Some((way @ ("rx" | "tx"), figure))) => {
            (TRAFFIC, figure, labels.and("direction", way))
        }
        ("khv-net", _) => (NET, of_net, labels.clone()),
        ("khv-blk", _) => (DISK, path, labels.clone()),
        ("khv-vsock", _) => (VSOCK, path, labels.clone()),
        ("khv-balloon", _) => (BALLOON, path, labels.clone()),
        _ => return None,
    };
    let &(_, name, help) = rows.iter().find(|(name, ..)| *name == figure)?;
    Some((metric(name, help), labels))
}
