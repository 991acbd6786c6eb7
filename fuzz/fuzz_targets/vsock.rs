//! A guest's packets, and host programs at the other end. The sockets are in a folder of our own.

#![no_main]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arbitrary::Arbitrary;
use khv_fuzz::{Cuts, Driver, Length, Number, Used};
use khv_vsock::{Config, Vsock};
use nix::sys::socket::{
    self, AddressFamily, Backlog, MsgFlags, Shutdown, SockFlag, SockType, UnixAddr,
};

const RX: u16 = 0;
const TX: u16 = 1;
const EVENTS: u16 = 2;
const HEADER: usize = 44;
const GUEST: u64 = 3;
const PEER: u64 = 4;
const KINDS: [SockType; 2] = [SockType::Stream, SockType::SeqPacket];
/// The device's own listeners, then the host's ports 0 and 1, and the peer's. Each pair has both kinds.
const NAMES: [&str; 6] = ["g", "g.seqpacket", "g_0", "g_1", "p", "p.seqpacket"];

thread_local! {
    static LISTENERS: (tempfile::TempDir, Vec<OwnedFd>) = listen();
}

#[derive(Arbitrary, Debug)]
struct Packet {
    /// With none, it goes back along the route of the latest packet that the guest got.
    route: Option<Route>,
    op: u8,
    flags: u8,
    payload: Option<Length>,
    credit: Option<(Number, Number)>,
    /// An offset in the header, and what is put there.
    damage: Option<(u8, u8)>,
    cuts: Cuts,
}

#[derive(Arbitrary, Debug)]
struct Route {
    to_peer: bool,
    seqpacket: bool,
    port: bool,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Send(Packet),
    /// Without a run, so that packets come in batches.
    Queue(Packet),
    Offer(u8, Length, Cuts),
    OfferEvent(u8),
    Connect(bool, Line),
    Say(u8, Line),
    Write(u8, Length),
    Read(u8),
    Shut(u8, bool),
    Close(u8),
    Restart(u8),
    Succeed,
}

#[derive(Arbitrary, Debug)]
enum Line {
    Connect(u8),
    From(u8, u8, u8),
    Ok,
    Any(Vec<u8>),
}

impl Line {
    fn bytes(self) -> Vec<u8> {
        match self {
            Self::Connect(port) => format!("CONNECT {port}\n").into(),
            Self::From(port, cid, from) => format!("CONNECT {port} FROM {cid} {from}\n").into(),
            Self::Ok => b"OK 1\n".into(),
            Self::Any(bytes) => bytes,
        }
    }
}

fn socket(dir: &Path, number: usize) -> (OwnedFd, UnixAddr) {
    let (kind, flags) = (KINDS[number % 2], SockFlag::SOCK_NONBLOCK);
    let socket = socket::socket(AddressFamily::Unix, kind, flags, None).unwrap();
    (socket, UnixAddr::new(&dir.join(NAMES[number])).unwrap())
}

fn listen() -> (tempfile::TempDir, Vec<OwnedFd>) {
    let dir = tempfile::tempdir().unwrap();
    let listeners = (0..NAMES.len()).map(|number| {
        let (socket, address) = socket(dir.path(), number);
        socket::bind(socket.as_raw_fd(), &address).unwrap();
        socket::listen(&socket, Backlog::new(128).unwrap()).unwrap();
        socket
    });
    let listeners = listeners.collect();
    (dir, listeners)
}

fn accept_all(listeners: &[OwnedFd]) -> Vec<OwnedFd> {
    let waiting = |listener: &OwnedFd| {
        let listener = listener.as_raw_fd();
        std::iter::from_fn(move || socket::accept4(listener, SockFlag::SOCK_NONBLOCK).ok())
    };
    // SAFETY: each descriptor is new, so nothing else owns it.
    let own = |fd| unsafe { OwnedFd::from_raw_fd(fd) };
    listeners.iter().flat_map(waiting).map(own).collect()
}

fn encode(packet: &Packet, latest: &[u8; HEADER]) -> Vec<u8> {
    let payload = packet.payload.map_or(Vec::new(), Length::bytes);
    let mut bytes = [&[0; HEADER][..], &payload].concat();
    let mut put = |at: usize, value: &[u8]| bytes[at..][..value.len()].copy_from_slice(value);
    put(0, &[GUEST as u8]);
    if let Some(route) = &packet.route {
        put(8, &[if route.to_peer { PEER as u8 } else { 2 }]);
        put(16, &[route.port.into()]);
        put(20, &[route.seqpacket.into()]);
        put(28, &[1 + u8::from(route.seqpacket)]);
    } else {
        put(8, &latest[..8]);
        put(16, &latest[20..24]);
        put(20, &latest[16..20]);
        put(28, &latest[28..30]);
    }
    let credit = packet.credit.map(|(room, taken)| (room.get(), taken.get()));
    let (room, taken) = credit.unwrap_or((1 << 18, 0));
    put(24, &(payload.len() as u32).to_le_bytes());
    put(30, &[packet.op % 9]);
    put(32, &[packet.flags]);
    put(36, &(room as u32).to_le_bytes());
    put(40, &(taken as u32).to_le_bytes());
    if let Some((at, byte)) = packet.damage {
        put(usize::from(at) % HEADER, &[byte]);
    }
    bytes
}

/// The header of a packet for the guest, unless its buffer was too small for one.
fn check(used: &Used) -> Option<[u8; HEADER]> {
    let header = *(used.queue == RX && used.len != 0).then(|| used.reply.first_chunk().unwrap())?;
    let len = u32::from_le_bytes(header[24..28].try_into().unwrap()) as usize;
    assert_eq!(header[8..16], GUEST.to_le_bytes());
    assert_eq!(used.len, HEADER + len);
    assert!(len <= 64 << 10 && (1..=7).contains(&header[30]) && (len == 0 || header[30] == 5));
    Some(header)
}

fn run(refused: u8, steps: Vec<Step>, dir: PathBuf, listeners: &[OwnedFd]) {
    let mut config = Config::new(GUEST as u32, dir.join("g"));
    config.peer.push((PEER as u32, dir.join("p")));
    (config.max_connections, config.buffer_size) = (6, 128 << 10);
    let mut vsock = Vsock::new(config).unwrap();
    for listener in &listeners[..2] {
        vsock.accept_from(listener.try_clone().unwrap()).unwrap();
    }
    let vsock = Arc::new(vsock);
    let mut driver = Driver::new(vsock.clone(), refused.into());
    let (mut hosts, mut latest) = (Vec::<OwnedFd>::new(), [0; HEADER]);
    let (mut may_wait, mut scratch) = (false, vec![0; 1 << 16]);

    for step in steps.into_iter().take(64) {
        let count = hosts.len().max(1);
        let host = |pick: u8| hosts.get(usize::from(pick) % count);
        let say = |host: Option<&OwnedFd>, bytes: Vec<u8>| {
            host.map(|host| socket::send(host.as_raw_fd(), &bytes, MsgFlags::MSG_NOSIGNAL));
        };
        match step {
            Step::Send(packet) => _ = driver.add(TX, &encode(&packet, &latest), 0, packet.cuts),
            Step::Queue(packet) => {
                driver.add(TX, &encode(&packet, &latest), 0, packet.cuts);
                continue;
            }
            Step::Offer(count, room, cuts) => {
                (0..=count % 8).for_each(|_| _ = driver.add(RX, &[], room.get(), cuts));
            }
            Step::OfferEvent(room) => _ = driver.add(EVENTS, &[], room.into(), Cuts::default()),
            Step::Connect(seqpacket, line) => {
                let (socket, address) = socket(&dir, seqpacket.into());
                socket::connect(socket.as_raw_fd(), &address).unwrap();
                say(Some(&socket), line.bytes());
                hosts.push(socket);
            }
            Step::Say(pick, line) => say(host(pick), line.bytes()),
            Step::Write(pick, len) => say(host(pick), len.bytes()),
            Step::Read(pick) => {
                let flags = MsgFlags::empty();
                host(pick).map(|host| socket::recv(host.as_raw_fd(), &mut scratch, flags));
            }
            Step::Shut(pick, reading) => {
                let how = [Shutdown::Write, Shutdown::Read][usize::from(reading)];
                host(pick).map(|host| socket::shutdown(host.as_raw_fd(), how));
            }
            Step::Close(_) if hosts.is_empty() => {}
            Step::Close(pick) => _ = hosts.remove(usize::from(pick) % count),
            Step::Restart(queue) => driver.restart(queue.into()),
            Step::Succeed => {
                driver.succeed();
                may_wait = true;
            }
        }
        latest = driver
            .run()
            .iter()
            .filter_map(check)
            .fold(latest, |_, new| new);
        hosts.extend(accept_all(&listeners[2..]));
        // Only a successor holds packets back, until it has told the guest of the reset.
        assert!(may_wait || driver.in_flight(TX) == 0);
    }
    drop((hosts, driver));
    accept_all(listeners);
    assert_eq!(vsock.wait_for_delivery(Duration::from_secs(3600)), 0);
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Step>)| {
    LISTENERS.with(|(dir, listeners)| run(input.0, input.1, dir.path().into(), listeners));
});
