//! A client of the QEMU Machine Protocol, which is a line of JSON each way.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

/// A connection to QEMU's monitor.
pub struct Qmp(BufReader<UnixStream>);

impl Qmp {
    /// Greets QEMU. The socket's read time-out limits the wait for this answer and for each later one.
    pub fn new(socket: UnixStream) -> Result<Self> {
        let mut qmp = Self(BufReader::new(socket));
        qmp.execute("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    /// Runs a command, and returns its result.
    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments });
        let sent = self
            .0
            .get_mut()
            .write_all(format!("{request}\n").as_bytes());
        sent.with_context(|| format!("cannot send {command} to QEMU"))?;
        // The greeting and events come on the same socket, and are passed over.
        for line in (&mut self.0).lines() {
            let line = line.with_context(|| format!("QEMU did not answer {command}"))?;
            let mut reply: Value = serde_json::from_str(&line)?;
            let error = &reply["error"];
            ensure!(error.is_null(), "QEMU refused {command}: {}", error["desc"]);
            if let Some(result) = reply.get_mut("return") {
                return Ok(result.take());
            }
        }
        bail!("QEMU ended before it answered {command}")
    }
}
