//! gdb's connection. gdbstub reads and writes single bytes, so both directions have a buffer.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;

pub struct Connection {
    pub input: BufReader<UnixStream>,
    output: BufWriter<UnixStream>,
}

impl Connection {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self {
            output: BufWriter::new(stream.try_clone()?),
            input: BufReader::new(stream),
        })
    }
}

impl gdbstub::conn::Connection for Connection {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.output.write_all(&[byte])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

impl gdbstub::conn::ConnectionExt for Connection {
    fn read(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        // gdbstub does not flush a bare acknowledgement.
        self.output.flush()?;
        self.input.read_exact(&mut byte).map(|()| byte[0])
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.input.fill_buf()?.first().copied())
    }
}
