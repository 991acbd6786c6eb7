//! Asks a running daemon.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_REPLY: u64 = 1 << 20;

/// A daemon's counters. `path` is its control socket, or its `--socket-path`.
pub fn stats(path: &Path) -> Result<Value> {
    request(path, &json!({ "command": "stats" }))
}

/// Changes a running daemon's settings, in order, up to the first that it refuses.
pub fn set(path: &Path, settings: &[(&str, &str)]) -> Result<()> {
    for (name, value) in settings {
        request(
            path,
            &json!({ "command": "set", "name": name, "value": value }),
        )?;
    }
    Ok(())
}

fn request(path: &Path, request: &Value) -> Result<Value> {
    let beside = super::beside(path);
    let path = if beside.exists() { &beside } else { path };
    let line = exchange(path, request).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
            "no daemon listens at {path:?}\n  start it, or give the path that it has as --control"
        ),
        ErrorKind::PermissionDenied => {
            anyhow!("cannot connect to {path:?}: {cause}\n  ask as the daemon's user, or as root")
        }
        ErrorKind::WouldBlock | ErrorKind::ConnectionReset => anyhow!(
            "the daemon at {path:?} does not answer\n  see whether it is stopped, and whether \
             this is its control socket"
        ),
        _ => anyhow!("cannot ask the daemon at {path:?}: {cause}"),
    })?;

    let mut reply: Value = serde_json::from_slice(&line).unwrap_or_default();
    if let Some(error) = reply["error"].as_str() {
        bail!("{error}");
    }
    reply.get_mut("ok").map(Value::take).ok_or_else(|| {
        anyhow!(
            "{path:?} is not a control socket\n  give the path that the daemon has as --control"
        )
    })
}

fn exchange(path: &Path, request: &Value) -> std::io::Result<Vec<u8>> {
    let mut stream = crate::socket::connect(path)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{request}\n").as_bytes())?;
    let mut line = Vec::new();
    BufReader::new(stream.take(LONGEST_REPLY)).read_until(b'\n', &mut line)?;
    Ok(line)
}
