//! Running `systemctl`, `getfacl` and `setfacl`.

use std::ffi::OsStr;
use std::process::Stdio;

use khv_client::{Context, Error, ErrorKind, Result};
use tokio::process::Command;

/// Runs a program, and returns what it prints. The error is its first complaint.
pub async fn output(
    program: &str,
    arguments: impl IntoIterator<Item: AsRef<OsStr>>,
) -> Result<String> {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env("LC_ALL", "C")
        .env_remove("NOTIFY_SOCKET");
    let output = command
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await;
    let output = output.context(|| format!("cannot run {program}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    Err(Error::new(
        ErrorKind::Other,
        match String::from_utf8_lossy(&output.stderr).lines().next() {
            Some(line) => line.into(),
            None => format!("{program} failed ({})", output.status),
        },
    ))
}
