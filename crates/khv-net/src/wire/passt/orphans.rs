//! Waiting for the passt of a daemon that has gone.
//!
//! passt ends a moment after its socket is closed, and holds its forwarded ports until then. One
//! that starts in that moment fails, or goes without some ports of a range and says nothing. So
//! each passt has its daemon's socket in its name, from which the next can tell that it is ending.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

/// Only a passt that somebody has stopped takes longer.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// Ports, and the list of sockets, belong to a network namespace.
fn prefix() -> String {
    // A kernel that has only one has no such link.
    let namespace = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    format!("passt {} socket:", namespace.display())
}

/// The `argv[0]` of a passt that ends when `socket` is closed.
pub(super) fn name_for(socket: &UnixStream) -> io::Result<String> {
    let inode = nix::sys::stat::fstat(socket)?.st_ino;
    Ok(format!("{}{inode}", prefix()))
}

/// Returns when no passt is ending any more, or when the time is up.
pub(super) fn wait() -> io::Result<()> {
    let (prefix, start) = (prefix(), Instant::now());
    while start.elapsed() < LONGEST_WAIT {
        let mut processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
        let Some(orphan) = processes.find(|process| is_orphan(process, &prefix)) else {
            break;
        };
        tracing::info!("waiting for an earlier passt, {}, to end", orphan.display());
        while is_orphan(&orphan, &prefix) && start.elapsed() < LONGEST_WAIT {
            thread::sleep(Duration::from_millis(5));
        }
    }
    Ok(())
}

/// `process` is a folder of /proc.
fn is_orphan(process: &Path, prefix: &str) -> bool {
    let status = text(&process.join("status"));
    // A zombie has closed its sockets.
    if !status.starts_with("Name:\tpasst") || status.contains("\nState:\tZ") {
        return false;
    }
    let arguments = text(&process.join("cmdline"));
    // A process that is exiting gives up its arguments before its sockets.
    let Some((name, _)) = arguments.split_once('\0') else {
        return true;
    };
    name.strip_prefix(prefix).is_some_and(|inode| {
        let sockets = text(Path::new("/proc/thread-self/net/unix"));
        !(sockets.lines()).any(|line| line.split_whitespace().nth(6) == Some(inode))
    })
}

/// Empty if the process has gone, or is hidden from us.
fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
