//! A vhost-user frontend's messages, over a socket pair, with files of our own.
//!
//! Serving must end, answer only what was asked, and leave no descriptor open.

#![no_main]

use std::fs::{self, File};
use std::io::{IoSlice, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use arbitrary::Arbitrary;
use khv_fuzz::{Number, Sink};
use khv_transport::{Options, Signal, vhost_user};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

const SIZE: u64 = 64 << 10;
/// Where the frontend says that it has the memory, which starts at 0 in the guest.
const MAPPED_AT: u64 = 1 << 32;
/// With the bits for logging, the protocol's features, EVENT_IDX and VERSION_1.
const FEATURES: u64 = 1 << 26 | 1 << 29 | 1 << 30 | 1 << 32;

#[derive(Arbitrary, Debug)]
struct Input {
    /// Offsets in the memory and in the in-flight area, and the words that are there.
    contents: Vec<(bool, u8, u16)>,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
struct Step {
    what: What,
    wants_reply: bool,
    /// A word of the last message's body, and what is put there.
    damage: Option<(u8, Number)>,
}

#[derive(Arbitrary, Debug)]
enum What {
    Negotiate(u64),
    SetMemory,
    AddRegion,
    RemoveRegion,
    StartRing(u8, u8),
    /// A request whose body is two halves, such as a ring and its size.
    Halves(u8, u8, Number),
    GetInflight,
    SetInflight,
    SetLog,
    Config(bool, Number, u8),
    Any(u8, Vec<Number>, u8, Vec<Attached>),
    Header([u32; 3]),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Attached {
    Memory,
    Inflight,
    Log,
    Event,
    Socket,
}

struct Message(u32, Vec<u8>, Vec<Attached>);

fn message(request: u32, words: &[u64], files: &[Attached]) -> Message {
    let body = words.iter().flat_map(|word| word.to_ne_bytes());
    Message(request, body.collect(), files.into())
}

/// The requests' numbers are from QEMU's docs/interop/vhost-user.rst.
fn messages(what: &What) -> Vec<Message> {
    let region = |request, count| {
        message(
            request,
            &[count, 0, SIZE, MAPPED_AT, 0],
            &[Attached::Memory],
        )
    };
    let inflight = [SIZE, 0, 3 | 256 << 16];
    match *what {
        What::Negotiate(refused) => vec![
            message(3, &[], &[]),
            message(16, &[!0], &[]),
            message(2, &[FEATURES & !refused], &[]),
        ],
        What::SetMemory => vec![region(5, 1)],
        What::AddRegion => vec![region(37, 0)],
        What::RemoveRegion => vec![message(38, &[0, 0, SIZE, MAPPED_AT, 0], &[])],
        What::StartRing(ring, order) => {
            let (ring, at) = (u64::from(ring % 4), MAPPED_AT);
            vec![
                message(8, &[ring | 1 << (32 + order % 17)], &[]),
                message(13, &[ring], &[Attached::Event]),
                message(12, &[ring], &[Attached::Event]),
                message(18, &[ring | 1 << 32], &[]),
                message(9, &[ring, at, at + 384, at + 256, 0], &[]),
            ]
        }
        What::Halves(request, low, high) => {
            let body = u64::from(low % 4) | high.get() << 32;
            vec![message((request % 48).into(), &[body], &[])]
        }
        What::GetInflight => vec![message(31, &inflight, &[])],
        What::SetInflight => vec![message(32, &inflight, &[Attached::Inflight])],
        What::SetLog => vec![message(6, &[SIZE, 0], &[Attached::Log])],
        What::Config(set, offset, len) => {
            let place = offset.get() & 0xffff_ffff | u64::from(len) << 32;
            let mut config = message(24 + u32::from(set), &[place], &[]);
            config.1.extend([0; 4].into_iter().chain(0..len));
            vec![config]
        }
        What::Any(request, ref words, missing, ref files) => {
            let words: Vec<_> = words.iter().map(|word| word.get()).collect();
            let mut any = message((request % 48).into(), &words, &files[..files.len().min(3)]);
            (any.1).truncate(any.1.len().saturating_sub((missing % 8).into()));
            vec![any]
        }
        What::Header(_) => Vec::new(),
    }
}

/// Without blocking: what does not fit in the socket is left out.
fn send(socket: &UnixStream, header: [u32; 3], body: &[u8], files: &[BorrowedFd]) {
    let bytes = [header.map(u32::to_ne_bytes).as_flattened(), body].concat();
    let files: Vec<_> = files.iter().map(AsRawFd::as_raw_fd).collect();
    let control = (!files.is_empty()).then_some(ControlMessage::ScmRights(&files));
    let (data, flags) = ([IoSlice::new(&bytes)], MsgFlags::MSG_DONTWAIT);
    let _ = sendmsg::<()>(socket.as_raw_fd(), &data, control.as_slice(), flags, None);
}

fn serve(input: Input) {
    let files = [(); 3].map(|()| File::from(memfd_create("fuzz", MFdFlags::MFD_CLOEXEC).unwrap()));
    files.iter().for_each(|file| file.set_len(SIZE).unwrap());
    files[1].write_all_at(b"KHVinfl1", 0).unwrap();
    for (inflight, word, value) in input.contents {
        let offset = u64::from(word) * if inflight { 8 } else { 2 };
        let file = &files[usize::from(inflight)];
        file.write_all_at(&value.to_le_bytes(), offset).unwrap();
    }
    let (event, channel) = (Signal::new().unwrap(), UnixStream::pair().unwrap());
    let (mut ours, theirs) = UnixStream::pair().unwrap();

    let mut asked = Vec::new();
    for step in input.steps.into_iter().take(24) {
        let mut messages = messages(&step.what);
        if let (Some(Message(_, body, _)), Some((word, value))) = (messages.last_mut(), step.damage)
        {
            let word = body.as_chunks_mut().0.get_mut(usize::from(word % 5));
            word.into_iter()
                .for_each(|word| *word = value.get().to_ne_bytes());
        }
        for Message(request, body, attached) in messages {
            let fds = attached.iter().map(|&attached| match attached {
                Attached::Event => event.as_fd(),
                Attached::Socket => channel.1.as_fd(),
                file => files[file as usize].as_fd(),
            });
            let header = [
                request,
                1 + 8 * u32::from(step.wants_reply),
                body.len() as u32,
            ];
            send(&ours, header, &body, &fds.collect::<Vec<_>>());
            asked.push(request);
        }
        if let What::Header(header) = step.what {
            send(&ours, header, &[], &[]);
            asked.push(header[0]);
            break;
        }
    }
    ours.shutdown(Shutdown::Write).unwrap();
    let (device, stop) = (Arc::new(Sink::default()), Signal::new().unwrap());
    let _ = vhost_user::serve(device, theirs, &Options::default(), &stop);

    let (mut asked, mut header) = (asked.into_iter(), [[0; 4]; 3]);
    while ours.read_exact(header.as_flattened_mut()).is_ok() {
        let [request, flags, len] = header.map(u32::from_ne_bytes);
        assert!(flags == 5 && asked.any(|asked| asked == request));
        ours.read_exact(&mut vec![0; len as usize]).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let open = || fs::read_dir("/proc/self/fd").unwrap().count();
    let before = open();
    serve(input);
    assert!(open() <= before, "a descriptor has leaked");
});
