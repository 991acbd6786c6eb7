//! What travels on a connection: a byte for the kind, 4 for the length in little endian, the data.

use std::io::{self, ErrorKind, Read, Write};

/// The most data in a frame. No argument of a Linux command is longer.
pub const LARGEST: usize = 128 << 10;
/// How much input or output a sender puts in one frame.
pub const CHUNK: usize = 32 << 10;
/// How many frames of input the root may send ahead of [`Frame::Taken`].
///
/// So the agent can always read on. Otherwise a hang-up would wait behind input that the command
/// never takes, and the command would outlive `khv exec`.
pub const WINDOW: usize = 4;

/// One message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// The agent's first: it is at the root's service. The data is for later versions.
    Hello(Vec<u8>),
    /// The agent's only one, in a sealed guest that has not opted in.
    Sealed,
    /// From the root: the next word of the command.
    Argument(Vec<u8>),
    /// From the root: run those words.
    Run,
    /// From the root, in place of a command: exit once the boot is over, with 0 if it succeeded.
    AwaitBoot,
    /// From the root: the command's input, or its end if this is empty.
    Input(Vec<u8>),
    /// From the agent: the command has been given one frame of input.
    Taken,
    /// From the agent: the command's standard output.
    Output(Vec<u8>),
    /// From the agent: its standard error.
    Errors(Vec<u8>),
    /// The agent's last: the command's status, as a shell gives it.
    Exit(u8),
}

impl Frame {
    /// Reads the next. One that is malformed is [`ErrorKind::InvalidData`].
    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let mut header = [0; 5];
        from.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let length = u32::from_le_bytes(length) as usize;
        let malformed = || {
            let problem = format!("there is no frame of kind {kind} with {length} bytes");
            io::Error::new(ErrorKind::InvalidData, problem)
        };
        if length > LARGEST {
            return Err(malformed());
        }
        let mut data = vec![0; length];
        from.read_exact(&mut data)?;
        Ok(match (kind, &data[..]) {
            (b'H', _) => Self::Hello(data),
            (b'S', []) => Self::Sealed,
            (b'A', _) => Self::Argument(data),
            (b'R', []) => Self::Run,
            (b'B', []) => Self::AwaitBoot,
            (b'I', _) => Self::Input(data),
            (b'T', []) => Self::Taken,
            (b'O', _) => Self::Output(data),
            (b'E', _) => Self::Errors(data),
            (b'X', &[status]) => Self::Exit(status),
            _ => return Err(malformed()),
        })
    }

    /// Sends it.
    pub fn write(&self, mut to: impl Write) -> io::Result<()> {
        let (kind, data) = match self {
            Self::Hello(data) => (b'H', &data[..]),
            Self::Sealed => (b'S', &[][..]),
            Self::Argument(data) => (b'A', &data[..]),
            Self::Run => (b'R', &[][..]),
            Self::AwaitBoot => (b'B', &[][..]),
            Self::Input(data) => (b'I', &data[..]),
            Self::Taken => (b'T', &[][..]),
            Self::Output(data) => (b'O', &data[..]),
            Self::Errors(data) => (b'E', &data[..]),
            Self::Exit(status) => (b'X', std::slice::from_ref(status)),
        };
        if data.len() > LARGEST {
            return Err(ErrorKind::ArgumentListTooLong.into());
        }
        to.write_all(&[&[kind][..], &(data.len() as u32).to_le_bytes(), data].concat())
    }
}

/// The next piece of a stream, for one frame. It is empty at the stream's end.
pub fn chunk(mut from: impl Read) -> io::Result<Vec<u8>> {
    let mut data = vec![0; CHUNK];
    loop {
        match from.read(&mut data) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            length => {
                data.truncate(length?);
                return Ok(data);
            }
        }
    }
}
