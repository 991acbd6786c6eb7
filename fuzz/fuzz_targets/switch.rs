//! Any frames and headers between two ports of a switch, and a port's handover. No frame arrives
//! from another address than its sender's, or with an offload that its receiver has declined.

#![no_main]

use std::io;
use std::sync::Arc;

use arbitrary::Arbitrary;
use khv_client::handover::Handover;
use khv_fuzz::{Cuts, Driver, Length};
use khv_net::{Mac, Net, Sources, Switch, Wire};
use khv_transport::{Activation, Device, Handler};

const F_GUEST_CSUM: u64 = 1 << 1;
const F_MRG_RXBUF: u64 = 1 << 15;
const F_CTRL_VQ: u64 = 1 << 17;
const F_VERSION_1: u64 = 1 << 32;
const ADDRESSES: [[u8; 6]; 2] = [[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]];

#[derive(Arbitrary, Debug)]
struct Input {
    refused: u64,
    steps: Vec<Step>,
}

/// The first field is the port.
#[derive(Arbitrary, Debug)]
enum Step {
    /// A header, a frame, and bytes to put at places in that frame.
    Transmit(bool, [u8; 10], Kind, Length, Vec<(u8, u8)>, Cuts),
    Offer(bool, Length, Cuts),
    Plug(bool, bool),
    Run,
    Restart(u8),
    Succeed,
    Handover(Vec<u8>, u8),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Kind {
    vlan: bool,
    ipv6: bool,
    udp: bool,
}

impl Kind {
    /// What follows the addresses, up to the payload.
    fn headers(self) -> Vec<u8> {
        let (mut ip, protocol) = (vec![0; 60], if self.udp { 17 } else { 6 });
        let kind = if self.ipv6 {
            (ip[0], ip[6], ip[52]) = (0x60, protocol, 0x50);
            [0x86, 0xdd]
        } else {
            (ip[0], ip[9], ip[32]) = (0x45, protocol, 0x50);
            [8, 0]
        };
        [&[0x81, 0, 0, 1][..4 * usize::from(self.vlan)], &kind, &ip].concat()
    }
}

/// Two ports as one device, since the driver has one memory. Each has the pair with its number.
struct Both([Net; 2]);

impl Device for Both {
    fn id(&self) -> u32 {
        self.0[0].id()
    }

    fn features(&self) -> u64 {
        self.0[0].features() & !F_CTRL_VQ
    }

    fn queue_count(&self) -> u16 {
        4
    }

    fn queues_per_worker(&self) -> u16 {
        2
    }

    fn negotiated(&self, features: u64) {
        self.0.iter().for_each(|net| net.negotiated(features));
    }

    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
        self.0[activation.worker].handler(activation)
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let switch = Switch::new("fuzz");
    // The later to join sends to a receiver's second pair.
    let [second, first] = [1, 0].map(|port| {
        let mac = Mac::from(ADDRESSES[port]);
        let wire = Wire::switch(&switch, mac, Sources::Own, 1 + port as u16);
        Net::new(wire.unwrap(), mac, None).unwrap()
    });
    let both = Arc::new(Both([first, second]));
    let mut driver = Driver::new(both.clone(), input.refused);
    let features = driver.features;
    let has = |bits| features & bits != 0;
    let header_len = 10 + 2 * usize::from(has(F_VERSION_1 | F_MRG_RXBUF));

    for step in input
        .steps
        .into_iter()
        .take(64)
        .chain([Step::Run, Step::Run])
    {
        match step {
            Step::Transmit(port, header, kind, len, changes, cuts) => {
                let [from, to] = [port, !port].map(|it| ADDRESSES[usize::from(it)]);
                let mut frame = [&to[..], &from, &kind.headers(), &len.bytes()].concat();
                frame.truncate(len.get());
                for (place, byte) in changes {
                    frame
                        .get_mut(usize::from(place))
                        .into_iter()
                        .for_each(|it| *it = byte);
                }
                let bytes = [&header[..], &[0; 2][..header_len - 10], &frame].concat();
                driver.add(2 * u16::from(port) + 1, &bytes, 0, cuts);
            }
            Step::Offer(port, room, cuts) => {
                _ = driver.add(2 * u16::from(port), &[], room.get(), cuts)
            }
            Step::Plug(port, plugged) => both.0[usize::from(port)].set_plugged(plugged),
            Step::Restart(queue) => driver.restart(queue.into()),
            Step::Succeed => driver.succeed(),
            Step::Handover(line, descriptors) => _ = Handover::parse(&line, descriptors.into()),
            Step::Run => {
                let used = driver.run();
                let mut buffers = used.iter().filter(|used| used.queue % 2 == 0);
                while let Some(first) = buffers.next() {
                    let (mut bytes, mut count) = (first.reply[..first.len].to_vec(), 1);
                    while has(F_MRG_RXBUF) && (bytes.len() < header_len || count < bytes[10]) {
                        let next = buffers.next().expect("the rest of the frame");
                        bytes.extend(&next.reply[..next.len]);
                        count += 1;
                    }
                    let (header, frame) = bytes.split_at(header_len);
                    assert_eq!(frame[6..12], ADDRESSES[usize::from(first.queue == 0)]);
                    assert!(header[0] <= 1 && (has(F_GUEST_CSUM) || header[..2] == [0, 0]));
                    let field =
                        |at: usize| usize::from(header[at]) + 256 * usize::from(header[at + 1]);
                    assert!(field(6) + field(8) + 2 <= frame.len());
                }
                // No receiver holds a sender up.
                assert_eq!([1, 3].map(|queue| driver.in_flight(queue)), [0, 0]);
            }
        }
    }
});
