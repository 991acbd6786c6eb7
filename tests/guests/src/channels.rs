//! Members of the channel `link`, well-behaved and not.

use core::sync::atomic::Ordering::Relaxed;

use khv_guest::channel::{Channel, Doorbell, Members, Receiver, Rung, Sender};
use khv_guest::{POWER_BUTTON, Plic};

use crate::attempt::{EXTERNAL_INTERRUPT, await_interrupt, execute, load, store};
use crate::cost::marked;
use crate::start::Machine;

type Message = [u64; 8];

pub fn link(machine: &Machine) -> Channel {
    Channel::find(machine, "link").unwrap()
}

fn listen(machine: &Machine) -> Channel {
    let channel = link(machine);
    Plic::of_hart(0).enable(channel.source(), 1);
    Plic::of_hart(0).enable(POWER_BUTTON, 1);
    channel
}

/// Sleeps until the channel's interrupt. The power button ends the guest.
fn await_ring(channel: &Channel) -> Rung {
    await_interrupt(EXTERNAL_INTERRUPT);
    let rung = channel.take();
    if rung == Rung::default()
        && Plic::of_hart(0)
            .claim()
            .inspect(|&it| Plic::of_hart(0).complete(it))
            == Some(POWER_BUTTON)
    {
        khv_guest::power_off();
    }
    rung
}

fn receive(queue: &mut Receiver<Message>, mut idle: impl FnMut()) -> Message {
    loop {
        idle();
        if let Some(message) = queue.receive().unwrap() {
            return message;
        }
    }
}

/// Reports whether a read and a write succeed, or their causes. A jump must fail.
pub fn reach(address: usize) {
    say!("read {:?}, write {:?}", load(address), store(address, 7));
    assert!(execute(address).is_err());
}

/// Sends through the channel's first half, and expects each message back inverted in its second.
pub fn ping(machine: &Machine, count: usize) {
    let channel = listen(machine);
    let (there, back) = channel.region().halves();
    let (mut sender, mut answers) = (
        Sender::new(there, &channel).unwrap(),
        Receiver::new(back).unwrap(),
    );
    for turn in 0..count as u64 {
        let mut answer = [0; 8];
        marked(|| {
            sender.send(&[turn; 8]).unwrap();
            answer = receive(&mut answers, || _ = await_ring(&channel));
        });
        assert_eq!(answer, [!turn; 8]);
    }
    say!("{count} came back");
}

/// One that polls takes no interrupt. It still rings, as the other side sleeps.
pub fn pong(machine: &Machine, count: usize, polls: bool) {
    let channel = if polls {
        link(machine)
    } else {
        listen(machine)
    };
    let (there, back) = channel.region().halves();
    let (mut questions, mut sender) = (
        Receiver::new(there).unwrap(),
        Sender::new(back, &channel).unwrap(),
    );
    questions.set_polling(polls);
    say!("listening");
    for _ in 0..count {
        let question = receive(&mut questions, || {
            _ = (!polls).then(|| await_ring(&channel))
        });
        sender.send(&question.map(|it| !it)).unwrap();
    }
}

/// Logs each state of another member.
pub fn watch(machine: &Machine, member: u32) {
    let (channel, mut last) = (listen(machine), None);
    loop {
        let peer = channel.peer(member);
        if last.replace(peer) != Some(peer) {
            let state = [
                (peer.is_member, " member"),
                (peer.is_running, " running"),
                (peer.has_crashed, " crashed"),
            ];
            let [a, b, c] = state.map(|(is, word)| if is { word } else { "" });
            say!("start {}:{a}{b}{c}.", peer.starts);
        }
        while !await_ring(&channel).changed {}
    }
}

/// Overwrites all of the channel, and rings, for ever.
pub fn scribble(machine: &Machine) {
    let (channel, mut state) = (link(machine), 1u64);
    let words = channel.region().words();
    say!("scribbling");
    loop {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        words[(state >> 32) as usize % words.len()].store(state >> (state >> 20 & 63), Relaxed);
        channel.ring(Members::ALL);
    }
}

/// Uses both queues beside a scribbler, until it has met this many errors. Then it masks that peer,
/// and is rung by the root alone.
pub fn endure(machine: &Machine, errors: usize) {
    let channel = listen(machine);
    let (there, back) = channel.region().halves();
    let mut sender = Sender::new(there, &channel).unwrap();
    let mut receiver = Receiver::<Message>::new(back).unwrap();
    let (mut met, mut flooders) = (0, Members::NONE);
    while met < errors || flooders == Members::NONE {
        flooders.0 |= channel.take().members.0;
        met += usize::from(receiver.receive().is_err());
        let _ = sender.send(&[0u64; 8]);
    }
    channel.mask(flooders, false);
    // An interrupt from before the mask may still come.
    let mut interrupts = 1;
    say!("masked");
    while await_ring(&channel).members != Members::only(0) {
        interrupts += 1;
    }
    assert!(interrupts <= 3, "{interrupts} interrupts");
    say!("rung by the root");
}
