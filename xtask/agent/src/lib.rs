//! What the host and the emulated root's agent say to each other over a virtio serial port.

use std::io::{self, Read, Write};

/// What a [`Message`] asks or reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// To the host: the root has booted.
    Ready,
    /// To the agent: the data is the next part of a job's standard input.
    Input,
    /// To the agent: start the job, whose script is the data.
    Run,
    /// To the host: a job, or a process that it left behind, wrote the data to standard output.
    Stdout,
    /// To the host: the same for standard error.
    Stderr,
    /// To the host: the job's shell has ended, and the data is its status, in one byte.
    Exit,
}

/// One message, in either direction.
#[derive(Debug)]
pub struct Message {
    /// What it asks or reports.
    pub kind: Kind,
    /// The job that it is about, numbered by the host.
    pub job: u32,
    /// See [`Kind`].
    pub data: Vec<u8>,
}

/// Writes one message.
pub fn send(mut port: impl Write, kind: Kind, job: u32, data: &[u8]) -> io::Result<()> {
    let length = u32::try_from(data.len()).map_err(io::Error::other)?;
    let header = [kind as u32, job, length].map(u32::to_le_bytes);
    port.write_all(&[header.as_flattened(), data].concat())
}

/// Reads one message.
pub fn receive(mut port: impl Read) -> io::Result<Message> {
    use Kind::{Exit, Input, Ready, Run, Stderr, Stdout};

    let mut header = [[0; 4]; 3];
    port.read_exact(header.as_flattened_mut())?;
    let [kind, job, length] = header.map(u32::from_le_bytes);
    let kind = [Ready, Input, Run, Stdout, Stderr, Exit]
        .into_iter()
        .find(|known| *known as u32 == kind)
        .ok_or_else(|| io::Error::other(format!("unknown kind of message {kind}")))?;
    let mut data = vec![0; length as usize];
    port.read_exact(&mut data)?;
    Ok(Message { kind, job, data })
}
