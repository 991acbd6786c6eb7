//! Follows the samples of khv-guest's example `sampler`, in the root or in a Linux guest.
//!
//! It prints a line for every thousandth sample, and when a member has crashed.

use std::error::Error;

use khv_channel::{Channel, Receiver};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Sample {
    sequence: u64,
    /// By the `time` register, which all members share.
    time: u64,
    speed: f64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let channel = Channel::open(&std::env::args().nth(1).ok_or("name a channel")?)?;
    let mut samples = Receiver::<Sample>::new(channel.region())?;
    let (mut expected, mut gaps) = (None, 0);
    loop {
        match samples.receive() {
            Ok(Some(Sample {
                sequence,
                time,
                speed,
            })) => {
                gaps += u64::from(expected.is_some_and(|it| it != sequence));
                expected = Some(sequence.wrapping_add(1));
                if sequence % 1000 == 0 {
                    println!("sample {sequence} at {time}: {speed:.0} rpm, {gaps} gaps");
                }
            }
            Ok(None) if channel.wait(None)?.is_some_and(|it| it.changed) => {
                for guest in 1..=16 {
                    if channel.peer(guest)?.has_crashed {
                        println!("guest {guest} has crashed");
                    }
                }
            }
            Ok(None) => {}
            Err(error) => println!("{error}"),
        }
    }
}
