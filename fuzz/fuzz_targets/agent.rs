//! Whatever a guest's agent sends to `khv exec`, and what of it reaches a terminal.

#![no_main]

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use khv_exec::frame::Frame;
use khv_exec::{Agent, Escaped};

/// Less than a socket holds, so that all can be sent before any is read.
const MOST: usize = 64 << 10;

/// Mostly sound frames, as random bytes would seldom get past the first length.
#[derive(Arbitrary, Debug)]
enum Piece {
    Hello,
    Output(Vec<u8>),
    Errors(Vec<u8>),
    Taken,
    Exit(u8),
    Any(u8, Vec<u8>),
    Bytes(Vec<u8>),
}

impl Piece {
    fn encode(self, wire: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::Hello => Frame::Hello(Vec::new()).write(wire),
            Self::Output(data) => Frame::Output(data).write(wire),
            Self::Errors(data) => Frame::Errors(data).write(wire),
            Self::Taken => Frame::Taken.write(wire),
            Self::Exit(status) => Frame::Exit(status).write(wire),
            Self::Any(kind, data) => {
                wire.write_all(&[&[kind][..], &(data.len() as u32).to_le_bytes(), &data].concat())
            }
            Self::Bytes(bytes) => wire.write_all(&bytes),
        }
    }
}

/// `Agent::run` does not wait for the thread that reads its input, so the last one looks like a leak.
#[unsafe(no_mangle)]
extern "C" fn __lsan_is_turned_off() -> std::ffi::c_int {
    1
}

libfuzzer_sys::fuzz_target!(|pieces: Vec<Piece>| {
    let mut wire = Vec::new();
    for piece in pieces {
        let _ = piece.encode(&mut wire);
    }
    wire.truncate(MOST);
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(&wire).unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    let Ok(Some(agent)) = Agent::greet(ours) else {
        return;
    };

    let (mut shown, mut errors) = (Vec::new(), Vec::new());
    let status = agent.run(
        &["true".into()],
        io::empty(),
        Escaped::new(&mut shown),
        &mut errors,
    );

    // A terminal is shown the whole output as text, wherever the frames have cut it.
    let (mut rest, mut output, mut expected) = (&wire[..], Vec::new(), (None, Vec::new()));
    Frame::read(&mut rest).unwrap();
    while expected.0.is_none() {
        match Frame::read(&mut rest) {
            Ok(Frame::Output(data)) => output.extend(data),
            Ok(Frame::Errors(data)) => expected.1.extend(data),
            Ok(Frame::Exit(status)) => expected.0 = Some(status),
            Ok(Frame::Taken) => {}
            _ => break,
        }
    }
    assert_eq!((status.ok(), errors), expected);
    let shown = String::from_utf8(shown).unwrap();
    assert_eq!(
        shown,
        khv_units::escape(&String::from_utf8_lossy(&output), &['\n', '\t'])
    );
    assert!(!shown.contains(|c: char| c.is_control() && !"\n\t".contains(c)));
});
