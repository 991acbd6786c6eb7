//! A [`Connection`] between a model of Linux's socket and a model of a Unix socket, with packets
//! delayed at random in both directions and every counter about to wrap.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::packet::END_OF_MESSAGE;

#[derive(Clone, Copy, Debug)]
enum Step {
    GuestWrites(u32),
    GuestReads(u32),
    GuestShuts(u32),
    GuestAsksForCredit,
    HostWrites(u32),
    HostReads(u32),
    HostShuts(u32),
    PacketReachesDevice,
    PacketReachesGuest,
    /// The device has a receive buffer with room for this much.
    DeviceSends(u32),
    DeviceFlushes,
}

/// One end. It counts in 64 bits, so it does not wrap with the device.
#[derive(Debug, Default)]
struct End {
    /// Bytes that the application has written, and that have left for the device.
    written: u64,
    sent: u64,
    /// Bytes that have arrived, and that the application has read.
    arrived: u64,
    read: u64,
    shut: u32,
    /// What the other end is known to have shut.
    other_shut: u32,
}

#[derive(Debug)]
struct World {
    device: Connection,
    origin: u32,
    guest: End,
    host: End,
    guest_window: u32,
    host_capacity: u64,
    /// The guest's view: the device's window, and how much of it was returned.
    device_window: u32,
    device_returned: u64,
    established: bool,
    reset: bool,
    to_device: VecDeque<Header>,
    to_guest: VecDeque<Header>,
    backlog: u64,
    packets: u64,
}

impl World {
    fn new(guest_calls: bool, origin: u32, windows: (u32, u32), host_capacity: u64) -> Self {
        let mut device = Connection::from_host(Route::default(), Kind::Stream, windows.0);
        if guest_calls {
            let request = Header {
                buf_alloc: windows.1,
                fwd_cnt: origin,
                ..Header::default()
            };
            device = Connection::from_guest(&request, Kind::Stream, windows.0);
            device.host_accepted();
        }
        device.granted.start_at(origin);
        device.held.start_at(origin);
        Self {
            device,
            origin,
            guest: End::default(),
            host: End::default(),
            guest_window: windows.1,
            host_capacity,
            device_window: 0,
            device_returned: 0,
            established: false,
            reset: false,
            to_device: VecDeque::new(),
            to_guest: VecDeque::new(),
            backlog: 0,
            packets: 0,
        }
    }

    fn guest_sends(&mut self, op: u16, flags: u32, len: u32) {
        self.packets += 1;
        self.to_device.push_back(Header {
            route: Route::default(),
            len,
            kind: Kind::Stream as u16,
            op,
            flags,
            buf_alloc: self.guest_window,
            fwd_cnt: self.origin.wrapping_add(self.guest.read as u32),
        });
    }

    fn guest_may_send(&self) -> bool {
        self.established && !self.reset && self.guest.other_shut & SHUT_RECEIVE == 0
    }

    /// Like Linux, it uses no more of the device's window than its own, and never asks for more.
    fn guest_transmits(&mut self) {
        let window = u64::from(self.device_window.min(self.guest_window));
        let credit = window.saturating_sub(self.guest.sent - self.device_returned);
        let len = credit.min(self.guest.written - self.guest.sent);
        if len != 0 && self.guest_may_send() {
            self.guest.sent += len;
            self.guest_sends(op::RW, 0, len as u32);
        }
    }

    fn guest_receives(&mut self, packet: Header) {
        if packet.op == op::RST {
            self.reset = true;
            return;
        }
        assert!(!self.reset, "{packet:?} follows a reset");
        let greets = matches!(packet.op, op::REQUEST | op::RESPONSE);
        assert_ne!(greets, self.established, "{packet:?} is out of order");
        let known = self.origin.wrapping_add(self.device_returned as u32);
        self.device_returned += u64::from(packet.fwd_cnt.wrapping_sub(known));
        self.device_window = packet.buf_alloc;
        self.established = true;
        assert!(
            self.device_returned <= self.guest.sent,
            "credit for nothing"
        );
        match packet.op {
            op::REQUEST => self.guest_sends(op::RESPONSE, 0, 0),
            op::CREDIT_REQUEST => self.guest_sends(op::CREDIT_UPDATE, 0, 0),
            op::SHUTDOWN => self.guest.other_shut |= packet.flags,
            op::RW => {
                assert_eq!(self.guest.other_shut & SHUT_SEND, 0, "data after the end");
                self.guest.arrived += u64::from(packet.len);
                let unread = self.guest.arrived - self.guest.read;
                assert!(unread <= self.guest_window.into(), "the guest is overrun");
            }
            _ => {}
        }
    }

    fn device_emits(&mut self, packet: Option<Header>) {
        self.packets += u64::from(packet.is_some());
        self.to_guest.extend(packet);
    }

    fn device_sends(&mut self, room: u32) {
        let waiting = self.host.written - self.host.sent;
        if let Some(control) = self.device.take_control() {
            self.device_emits(Some(control));
        } else if !self.device.is_open() || !self.device.takes_data() || self.device.is_stalled() {
        } else if waiting == 0 {
            if self.host.shut & SHUT_SEND != 0 {
                self.device.host_stopped_writing();
            }
        } else if self.device.credit() == 0 {
            self.device.stall();
        } else {
            let len = self.device.credit().min(waiting.min(room.into()) as usize);
            self.host.sent += len as u64;
            let packet = self.device.data(len, 0);
            self.device_emits(Some(packet));
        }
    }

    fn device_flushes(&mut self) {
        if self.host.shut & SHUT_RECEIVE != 0 {
            self.backlog = 0;
            return self.device.host_stopped_reading();
        }
        let room = self.host_capacity - (self.host.arrived - self.host.read);
        let len = self.backlog.min(room);
        assert!(
            len == 0 || self.host.other_shut & SHUT_SEND == 0,
            "data after the end"
        );
        (self.backlog, self.host.arrived) = (self.backlog - len, self.host.arrived + len);
        self.device.delivered(len as usize);
        if self.device.is_credit_due() && room > len {
            self.device.renew_credit();
        }
    }

    fn step(&mut self, step: Step) {
        let connected = self.established && !self.reset;
        match step {
            Step::GuestWrites(len) if self.guest.shut & SHUT_SEND == 0 => {
                self.guest.written += u64::from(len);
            }
            Step::GuestReads(len) if self.guest.read < self.guest.arrived => {
                self.guest.read = self.guest.arrived.min(self.guest.read + u64::from(len));
                // Linux says nothing until it has read all, or nearly a whole window.
                if self.guest.read == self.guest.arrived && connected {
                    self.guest_sends(op::CREDIT_UPDATE, 0, 0);
                }
            }
            Step::GuestShuts(flags) if connected => {
                if flags & SHUT_SEND != 0 {
                    self.guest.written = self.guest.sent;
                }
                self.guest.shut |= flags;
                self.guest_sends(op::SHUTDOWN, flags, 0);
            }
            Step::GuestAsksForCredit if connected => self.guest_sends(op::CREDIT_REQUEST, 0, 0),
            Step::HostWrites(len) if self.host.shut & SHUT_SEND == 0 => {
                self.host.written += u64::from(len);
            }
            Step::HostReads(len) => {
                self.host.read = self.host.arrived.min(self.host.read + u64::from(len));
            }
            Step::HostShuts(flags) => self.host.shut |= flags,
            Step::PacketReachesDevice => match self.to_device.pop_front() {
                Some(packet) if self.device.is_over() => self.device_emits(packet.refusal()),
                Some(packet) if self.device.receive(&packet) == Verdict::Deliver => {
                    self.backlog += u64::from(packet.len);
                }
                _ => {}
            },
            Step::PacketReachesGuest => {
                if let Some(packet) = self.to_guest.pop_front() {
                    self.guest_receives(packet);
                }
            }
            Step::DeviceSends(room) => self.device_sends(room),
            Step::DeviceFlushes => self.device_flushes(),
            _ => {}
        }
        self.guest_transmits();
        let farewell = self.device.take_farewell();
        self.device_emits(farewell);
        if self.device.has_sent_all() {
            self.host.other_shut |= SHUT_SEND;
        }
        assert!(
            self.backlog <= self.device.window() as u64,
            "the backlog is unbounded"
        );
    }

    /// Lets everything proceed, with or without the applications reading, until nothing changes.
    fn run_out(&mut self, reading: bool) {
        let len = if reading { u32::MAX } else { 0 };
        for _ in 0..100_000 {
            let mark = |world: &Self| {
                let (guest, host) = (&world.guest, &world.host);
                let queued = world.to_device.len() + world.to_guest.len();
                [
                    world.packets,
                    guest.read,
                    host.read,
                    host.arrived,
                    queued as u64,
                ]
            };
            let before = mark(self);
            for step in [
                Step::PacketReachesDevice,
                Step::HostReads(len),
                Step::DeviceFlushes,
                Step::DeviceSends(u32::MAX),
                Step::DeviceSends(u32::MAX),
                Step::PacketReachesGuest,
                Step::GuestReads(len),
            ] {
                self.step(step);
            }
            if mark(self) == before && self.to_device.is_empty() && self.to_guest.is_empty() {
                return;
            }
        }
        panic!("the two sides never fall silent");
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let len = || 1..200u32;
    let step = prop_oneof![
        10 => len().prop_map(Step::GuestWrites),
        10 => len().prop_map(Step::GuestReads),
        10 => len().prop_map(Step::HostWrites),
        10 => len().prop_map(Step::HostReads),
        20 => len().prop_map(Step::DeviceSends),
        20 => Just(Step::PacketReachesDevice),
        20 => Just(Step::PacketReachesGuest),
        15 => Just(Step::DeviceFlushes),
        2 => Just(Step::GuestAsksForCredit),
        1 => (1..=SHUT_BOTH).prop_map(Step::GuestShuts),
        1 => (1..=SHUT_BOTH).prop_map(Step::HostShuts),
    ];
    prop::collection::vec(step, 0..200)
}

/// Mostly small numbers, as those are the valid ones.
fn field() -> impl Strategy<Value = u32> {
    prop_oneof![4 => 0..4u32, 4 => 0..200u32, 1 => any::<u32>()]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(19),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_byte_and_every_end_arrives_within_credit(
        guest_calls: bool,
        origin in u32::MAX - 500..,
        windows in (1..300u32, 1..300u32),
        host_capacity in 1..300u64,
        steps in steps(),
    ) {
        let mut world = World::new(guest_calls, origin, windows, host_capacity);
        steps.into_iter().for_each(|step| world.step(step));
        world.run_out(false);
        world.run_out(true);

        let World { guest, host, device, reset, .. } = &world;
        // A direction is over when either end has shut it.
        let to_host_over = guest.shut & SHUT_SEND != 0 || host.shut & SHUT_RECEIVE != 0;
        let to_guest_over = host.shut & SHUT_SEND != 0 || guest.shut & SHUT_RECEIVE != 0;
        prop_assert_eq!(device.is_over(), to_host_over && to_guest_over);
        prop_assert_eq!(device.is_over(), *reset || guest.other_shut == SHUT_BOTH);
        if host.shut & SHUT_RECEIVE == 0 {
            prop_assert_eq!(host.read, guest.written);
            prop_assert_eq!(host.other_shut & SHUT_SEND, guest.shut & SHUT_SEND);
        }
        if guest.shut & SHUT_RECEIVE == 0 {
            prop_assert_eq!(guest.read, host.written);
        }
        if !device.is_over() && guest.shut == 0 {
            prop_assert_eq!(guest.other_shut, host.shut);
        }
    }

    #[test]
    fn no_sequence_of_packets_gets_past_the_window(
        kind in prop_oneof![Just(Kind::Stream), Just(Kind::Seqpacket)],
        packets in prop::collection::vec((3..9u16, [field(), field(), field(), field(), field()]), 0..40),
    ) {
        let mut device = Connection::from_guest(&Header::default(), kind, 256);
        device.host_accepted();
        let mut backlog = 0;
        for (op, [len, flags, buf_alloc, fwd_cnt, taken]) in packets {
            while device.take_control().is_some() {}
            let (route, kind) = (Route::default(), kind as u16);
            let packet = Header { route, len, kind, op, flags, buf_alloc, fwd_cnt };
            if device.receive(&packet) == Verdict::Deliver {
                backlog += len as usize;
            }
            prop_assert!(backlog <= 256);
            prop_assert!(device.credit() <= buf_alloc as usize);
            let taken = backlog.min(taken as usize);
            backlog -= taken;
            device.delivered(taken);
            device.renew_credit();
            if device.credit() != 0 {
                device.data(device.credit().min(7), END_OF_MESSAGE);
            }
        }
    }
}
