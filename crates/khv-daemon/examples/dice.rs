//! A whole new device: an entropy source that rolls a die for each byte.
//!
//! ```text
//! dice --guest 1
//! dice --socket-path dice.sock --sides 20
//! ```

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use khv_daemon::{Daemon, Flags};
use khv_transport::{Activation, Device, Handler, Queue, Wake};
use rustix::rand::{GetRandomFlags, getrandom};

#[derive(clap::Parser)]
#[command(name = "dice")]
struct Arguments {
    /// How many sides the die has
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u8).range(1..))]
    sides: u8,
    #[command(flatten)]
    daemon: Flags,
}

#[derive(Clone)]
struct Dice {
    sides: u8,
}

impl Device for Dice {
    fn id(&self) -> u32 {
        4 // an entropy source
    }

    fn handler(&self, _: &Activation) -> io::Result<Box<dyn Handler>> {
        Ok(Box::new(self.clone()))
    }
}

impl Handler for Dice {
    fn process(&mut self, queues: &mut [Queue], _: &mut Wake) -> io::Result<()> {
        while let Some(chain) = queues[0].pop() {
            let mut random = [0; 64];
            getrandom(&mut random, GetRandomFlags::empty())?;
            let written = chain
                .writer()
                .write(&random.map(|byte| byte % self.sides + 1))?;
            queues[0].complete(chain, written as u32);
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    khv_daemon::main("rng", &[], |Arguments { sides, daemon }| {
        Daemon::new(daemon, "dice")?.serve(Arc::new(Dice { sides }))
    })
}
