//! Frames in both directions, and the control queue. A frame passes whole and in order, or not at all.

#![no_main]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use arbitrary::Arbitrary;
use khv_fuzz::{Cuts, Driver, Length, Number, Used};
use khv_net::{Net, Wire};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};

const F_MRG_RXBUF: u64 = 1 << 15;
const F_CTRL_VQ: u64 = 1 << 17;
const F_MQ: u64 = 1 << 22;
const F_VERSION_1: u64 = 1 << 32;

#[derive(Arbitrary, Debug)]
struct Input {
    refused: u64,
    mtu: Option<u8>,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Transmit(Length, Cuts),
    Offer(Length, Cuts),
    /// The first two bytes of the header, and the frame.
    Arrive([u8; 2], Length),
    Control([u8; 2], Number, u8, u8, Cuts),
    Plug(bool),
    Run,
    Restart(u8),
    Succeed,
}

fn wire() -> (OwnedFd, OwnedFd) {
    let kind = SockType::SeqPacket;
    socketpair(AddressFamily::Unix, kind, None, SockFlag::SOCK_NONBLOCK).unwrap()
}

/// Those before it were dropped.
fn take_frame(sent: &mut VecDeque<Vec<u8>>, frame: &[u8]) {
    while sent.pop_front().expect("the frame was sent") != frame {}
}

/// The frames in the receive queue's buffers. All the buffers of one are published together.
fn received(used: &[Used], header: usize, mergeable: bool) -> Vec<Vec<u8>> {
    let mut buffers = used.iter().filter(|used| used.queue == 0);
    let mut frames = Vec::new();
    while let Some(first) = buffers.next() {
        let (mut bytes, mut count) = (first.reply[..first.len].to_vec(), 1);
        while mergeable && (bytes.len() < header || count < bytes[10]) {
            let next = buffers.next().expect("the rest of the frame");
            bytes.extend(&next.reply[..next.len]);
            count += 1;
        }
        frames.push(bytes.split_off(header));
    }
    frames
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let ((ours, theirs), (_idle, second)) = (wire(), wire());
    let (mac, mtu) = ("02:00:00:00:00:01".parse().unwrap(), input.mtu);
    let mtu = mtu.map(|mtu| 68 + 200 * u16::from(mtu));
    let net = Arc::new(Net::new(Wire::pretend(vec![theirs, second]), mac, mtu).unwrap());
    let mut driver = Driver::new(net.clone(), input.refused);
    let features = driver.features;
    let has = |bits| features & bits != 0;
    let header = 10 + 2 * usize::from(has(F_VERSION_1 | F_MRG_RXBUF));
    let control = if has(F_MQ) { 4 } else { 2 };

    let (mut transmitted, mut arrived) = (VecDeque::new(), VecDeque::new());
    let mut frame = vec![0; 1 << 17];
    let finish = [Step::Run, Step::Run];
    for (number, step) in (0..64).zip(input.steps).chain((0..).zip(finish)) {
        let numbered = |len: Length| [&[number], &len.bytes()[..]].concat();
        match step {
            Step::Transmit(len, cuts) => {
                driver.add(1, &numbered(len), 0, cuts);
                transmitted.push_back(numbered(len));
            }
            Step::Offer(room, cuts) => _ = driver.add(0, &[], room.get(), cuts),
            Step::Arrive(start, len) => {
                let bytes = [&start[..], &[0; 10][..header - 2], &numbered(len)].concat();
                let _ = send(ours.as_raw_fd(), &bytes, MsgFlags::empty());
                arrived.push_back(numbered(len));
            }
            Step::Control(command, value, len, room, cuts) if has(F_CTRL_VQ) => {
                let bytes = [&command[..], &value.get().to_le_bytes()].concat();
                let len = usize::from(len % 11);
                driver.add(control, &bytes[..len], (room % 3).into(), cuts);
            }
            Step::Control(..) => {}
            Step::Plug(plugged) => net.set_plugged(plugged),
            Step::Restart(queue) => driver.restart(queue.into()),
            Step::Succeed => driver.succeed(),
            Step::Run => {
                for frame in received(&driver.run(), header, has(F_MRG_RXBUF)) {
                    take_frame(&mut arrived, &frame);
                }
                let mut was_idle = true;
                while let Ok(len) = recv(ours.as_raw_fd(), &mut frame, MsgFlags::empty()) {
                    take_frame(&mut transmitted, &frame[..len]);
                    was_idle = false;
                }
                assert!(!was_idle || driver.in_flight(1) == 0);
                assert_eq!(driver.in_flight(control), 0);
                assert!((1..=2).contains(&net.active_pairs()));
            }
        }
    }
});
